#include <cmath>

#include "support/kernels.h"
#include "support/reference.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

struct Operand {
  QuantizedTensor quantized;
  Tensor decoded;

  // A static scale is left out of `decoded`, as it is from the product.
  Operand(const Quantized& like, const TensorView& rows, const EncodeOptions& options)
      : quantized(Must(QuantizedTensor::Empty(like, {rows.shape[0], rows.shape[1]}, rows.device))),
        decoded(Must(Tensor::Empty(DType::kFp32, {rows.shape[0], rows.shape[1]}, rows.device))) {
    Must(Quantize(rows, quantized, {}, options));
    Must(Dequantize(quantized, decoded, {}, {ScaleFor(like.format, 1)}));
  }
};

BACKEND_TEST("Matmul matches a float64 product at random shapes", "[matmul]") {
  Random random(GENERATE(range(0, 16)));
  const int64_t m = OneOf({1, 7, 16, 17, 96, 97, 130}, random);
  const int64_t n = OneOf({1, 31, 40, 264}, random);
  const int64_t k = OneOf({32, 128, 160, 1184}, random);
  const DType dtype = OneOf({DType::kBf16, DType::kFp16, DType::kFp32}, random);
  CAPTURE(m, n, k, Name(dtype));
  const auto operand = [&](int64_t rows) {
    const Format format = OneOf({Format::kNvfp4, Format::kNvfp4Static}, random);
    return Operand({format, {}, 0, OneOf({ScaleLayout::kLinear, ScaleLayout::kTiled}, random)},
                   UploadFloats(Normal(rows * k, random), DType::kFp32, {rows, k}, device),
                   {ScaleFor(format, 0.5)});
  };
  const Operand a = operand(m);
  const Operand b = operand(n);
  const Tensor alpha = UploadFloats({-0.25F}, DType::kFp32, {1}, device);
  // One more row and column than the product, which must stay as they are.
  const int64_t stride = n + OneOf({1, 8}, random);
  const Tensor out = Poisoned(dtype, {m + 1, stride}, device);
  Must(Matmul(a.quantized, b.quantized, out.view().Slice(0, 0, m).Slice(1, 0, n), {},
              OneOf({Scale(-0.25), Scale(alpha.view())}, random)));

  const Floats x = DownloadFloats(a.decoded);
  const Floats y = DownloadFloats(b.decoded);
  const Floats got = DownloadFloats(out);
  int wrong = 0;
  for (int64_t i = 0; i < std::ssize(got); ++i) {
    const bool inside = i / stride < m && i % stride < n;
    double sum = 0;
    for (int64_t j = 0; inside && j < k; ++j) {
      sum += -0.25 * x[i / stride * k + j] * y[i % stride * k + j];
    }
    const double tolerance = (dtype == DType::kFp32 ? 0 : std::abs(sum) / 256) + 1e-4;
    wrong += (inside ? std::abs(got[i] - sum) <= tolerance : std::isnan(got[i])) ? 0 : 1;
  }
  CHECK(wrong == 0);
}

BACKEND_TEST("Matmul rounds once", "[matmul]") {
  // 3 * alpha is just under a midpoint of two bf16 values. In float32 it is that midpoint, which
  // would then round up to the even one.
  Floats row(32);
  row[0] = 6;
  const Operand a({Format::kNvfp4Static}, UploadFloats(row, DType::kFp32, {1, 32}, device), {1.0});
  row[0] = 0.5F;
  row[1] = 6;
  const Operand b({Format::kNvfp4Static}, UploadFloats(row, DType::kFp32, {1, 32}, device), {1.0});
  const float alpha = 0x1.5eaaaap-2F;
  REQUIRE(3 * alpha == 1 + 7 * 0x1p-8F);
  const Tensor out = Poisoned(DType::kBf16, {1, 1}, device);
  Must(Matmul(a.quantized, b.quantized, out, {}, alpha));
  CHECK(DownloadFloats(out) == Floats{1 + 6 * 0x1p-8F});
}

#if KVCACHE_HAS_CUDA
TEST_CASE("Matmul equals the float64 product rounded to bf16 at Llama's shapes",
          "[matmul][gpu][large]") {
  const Device device = Gpu();
  std::vector<Shape> shapes{{504, 8192, 4096}};
  for (const auto& [hidden, inner] :
       {std::pair{4096, 10752}, {5120, 13568}, {6656, 17664}, {8192, 21760}}) {
    for (const int m : {1, 16}) {
      shapes.insert(shapes.end(), {{m, 3 * int64_t{hidden}, hidden},
                                   {m, hidden, hidden},
                                   {m, 2 * int64_t{inner}, hidden},
                                   {m, hidden, inner}});
    }
  }
  Random random(1);
  const Floats normal = Normal(1 << 23, random, 25);
  const Tensor pool = UploadFloats(normal, DType::kBf16, {std::ssize(normal)}, device);
  for (const Shape& shape : shapes) {
    for (const double global_scale : {1, 6}) {
      CAPTURE(shape, global_scale);
      // Rows are overlapping windows of the pool, and no two start at the same place.
      const EncodeOptions options{.scale = 1 / global_scale,
                                  .rotation = {OneOf({16, 32, 64, 128}, random)}};
      const auto operand = [&](int64_t rows) {
        TensorView windows(pool.data<uint16_t>() + 8 * Between(0, 99999, random), DType::kBf16,
                           {rows, shape[2]}, device);
        windows.strides[0] = 136;
        return Operand({Format::kNvfp4Static, {}, 0, ScaleLayout::kTiled}, windows, options);
      };
      const Operand a = operand(shape[0]);
      const Operand b = operand(shape[1]);
      const Tensor got = Poisoned(DType::kBf16, {shape[0], shape[1]}, device);
      const Tensor expected = Poisoned(DType::kBf16, {shape[0], shape[1]}, device);
      Must(Matmul(a.quantized, b.quantized, got));
      MultiplyInFloat64(a.decoded.data<float>(), b.decoded.data<float>(),
                        static_cast<int>(shape[0]), static_cast<int>(shape[1]),
                        static_cast<int>(shape[2]), expected.data<uint16_t>());
      CHECK(ShareDifferent(DownloadFloats(got), DownloadFloats(expected)) == 0);
    }
  }
}
#endif

TEST_CASE("Matmul says what is wrong with its arguments", "[matmul]") {
  const auto planes = [](Format format, const Shape& shape) {
    return PoisonedPlanes({format}, shape, {});
  };
  const QuantizedTensor good = planes(Format::kNvfp4, {2, 64});
  const Tensor out = Poisoned(DType::kBf16, {2, 2}, {});
  Refused(Matmul(planes(Format::kMxfp4, {2, 64}), good, out), "a: got mxfp4");
  Refused(Matmul(good, planes(Format::kNvfp4, {2, 32}), out), "b: got k = 32, needs a's 64");
  Refused(Matmul(planes(Format::kNvfp4, {2, 48}), good, out), "a multiple of 32");
  Refused(Matmul(good, planes(Format::kNvfp4, {3, 64}), out), "needs shape [2, 3]");
  for (const double alpha : {1e-50, 1e300, double{NAN}}) {
    Refused(Matmul(good, good, out, {}, alpha), "alpha: got");
  }
}

}  // namespace
}  // namespace kvcache::test
