#include <cmath>

#include "support/reference.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

ErrorMetrics RoundTrip(Format format, const TensorView& rows, const EncodeOptions& options = {}) {
  const Shape shape(rows.sizes().begin(), rows.sizes().end());
  const QuantizedTensor quantized = PoisonedPlanes({format}, shape, rows.device);
  const Tensor out = Poisoned(DType::kFp32, shape, rows.device);
  Must(Quantize(rows, quantized, {}, options));
  Must(Dequantize(quantized, out));
  return Must(MeasureError(rows, out));
}

BACKEND_TEST("Tensors of any leading shape quantize row by row", "[dense]") {
  const Shape shape =
      GENERATE(Shape{64}, Shape{0, 64}, Shape{7, 1, 576}, Shape{7, 8, 64}, Shape{2, 3, 4, 5, 32});
  Random random(1);
  const Floats values = Normal(TensorView(nullptr, DType::kFp32, shape).elements(), random);
  const QuantizedTensor quantized = PoisonedPlanes({Format::kNvfp4}, shape, device);
  const Tensor out = Poisoned(DType::kFp32, shape, device);
  Must(Quantize(UploadFloats(values, DType::kFp32, shape, device), quantized));
  Must(Dequantize(quantized, out));
  CHECK(Must(ShapeOf(quantized.view())) == shape);
  CHECK(Difference(DownloadFloats(out), Encode(Format::kNvfp4, values, shape.back()).decoded) ==
        "");
}

TEST_CASE("Tensors of millions of rows quantize to their last row", "[dense][gpu][large]") {
  const Device device = Gpu();
  const Shape shape = GENERATE(Shape{2868672, 1, 576}, Shape{2868672, 8, 64});
  constexpr int64_t kTokens = 4;
  Random random(2);
  const Floats values = RoundedTo(DType::kBf16, Normal(kTokens * shape[1] * shape[2], random));
  const Tensor rows = Must(Tensor::Zeros(DType::kBf16, shape, device));
  const TensorView last = rows.view().Slice(0, shape[0] - kTokens, kTokens);
  Must(Copy(last, UploadFloats(values, DType::kBf16, {std::ssize(values)}, device)));
  const QuantizedTensor quantized = Must(QuantizedTensor::Empty({Format::kKvfp4}, shape, device));
  Must(Quantize(rows, quantized));
  Must(Dequantize(quantized, rows));
  CHECK(Difference(DownloadFloats(last), Encode(Format::kKvfp4, values, shape[2]).decoded) == "");
}

BACKEND_TEST("Selective dequantization is bit-equal to the same rows of a full one", "[dense]") {
  const FormatInfo info = GENERATE(from_range(kFormats));
  Random random(3);
  const Shape shape{70, 3, DimFor(info.format, 96)};
  const int64_t token_values = shape[1] * shape[2];
  const bool tiled =
      info.traits.block_size != 0 && info.format != Format::kMlaFp8 && GENERATE(false, true);
  const Scale scale = ScaleFor(info.format, 0.02);
  const QuantizedTensor quantized = PoisonedPlanes(
      {info.format, {}, 0, tiled ? ScaleLayout::kTiled : ScaleLayout::kLinear}, shape, device);
  Must(Quantize(UploadFloats(Normal(70 * token_values, random), DType::kFp32, shape, device),
                quantized, {}, {scale}));
  const Tensor full = Poisoned(DType::kBf16, shape, device);
  Must(Dequantize(quantized, full, {}, {scale}));

  const Shape indices{69, 0, -1, 43, 43, 7};
  const Tensor some = Poisoned(DType::kBf16, {2, 3, shape[1], shape[2]}, device);
  Must(DequantizeRows(quantized, UploadIndices(indices, device, {2, 3}, DType::kInt32), some, {},
                      {scale}));
  Floats expected;
  for (const int64_t index : indices) {
    const Floats token =
        index < 0 ? Floats(token_values) : DownloadFloats(full.view().Select(0, index));
    expected.insert(expected.end(), token.begin(), token.end());
  }
  CHECK(Difference(DownloadFloats(some), expected) == "");
}

BACKEND_TEST("A row index past the end is refused or recorded", "[dense]") {
  const QuantizedTensor quantized = PoisonedPlanes({Format::kFp8}, {4, 16}, device);
  const Tensor out = Poisoned(DType::kFp32, {1, 16}, device);
  FaultRecord faults = Must(FaultRecord::Create(device));
  const absl::Status status =
      DequantizeRows(quantized, UploadIndices({4}, device), out, {.faults = &faults});
  if (device.is_cuda()) {
    Refused(faults.Check(), "one was 4", Code::kDataLoss);
    CHECK(DownloadFloats(out) == Floats(16));
  } else {
    Refused(status, "indices: got 4 at index 0, needs one under 4", Code::kOutOfRange);
  }
}

BACKEND_TEST("Tiled scales follow Blackwell's layout", "[dense]") {
  const auto [rows, columns] =
      GENERATE(table<int64_t, int64_t>({{1, 1}, {128, 4}, {130, 6}, {256, 32}, {300, 9}}));
  Random random(4);
  const Shape shape{rows, 16 * columns};
  const Floats values = Normal(rows * 16 * columns, random);
  const Bytes linear = Encode(Format::kNvfp4, values, shape[1]).planes[PlaneKind::kBlockScales];
  const auto padded = TiledScaleShape(rows, columns);
  Bytes expected(padded[0] * padded[1]);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      expected.at(512 * (r / 128 * ((columns + 3) / 4) + c / 4) + 16 * (r % 32) +
                  4 * (r % 128 / 32) + c % 4) = linear[r * columns + c];
    }
  }
  const QuantizedTensor direct =
      PoisonedPlanes({Format::kNvfp4, {}, 0, ScaleLayout::kTiled}, shape, device);
  Must(Quantize(UploadFloats(values, DType::kFp32, shape, device), direct));
  CHECK(Difference(DownloadPlane(direct.planes(), PlaneKind::kBlockScales), expected) == "");

  const Tensor tiled = Poisoned(DType::kUint8, {padded[0] * padded[1]}, device);
  Must(TileScales(Upload(linear, DType::kUint8, {rows, columns}, device), tiled));
  CHECK(Difference(Download(tiled), expected) == "");
  const Tensor back = Poisoned(DType::kUint8, {rows, columns}, device);
  Must(UntileScales(tiled, back));
  CHECK(Difference(Download(back), linear) == "");
}

BACKEND_TEST("Four-bit formats reach their accuracy on normal data", "[dense]") {
  Random random(5);
  const Tensor rows =
      UploadFloats(Normal(int64_t{128} * 512, random), DType::kBf16, {128, 512}, device);
  CHECK(RoundTrip(Format::kKvfp4, rows).mse < 0.014);
  CHECK(RoundTrip(Format::kNvfp4, rows).cosine >= 0.995);
  CHECK(RoundTrip(Format::kNvfp4Refined, rows).cosine >= 0.999);
  for (const Format format : {Format::kNvfp4, Format::kNvfp4Refined}) {
    const double quick = RoundTrip(format, rows, {.search = ScaleSearch::kQuick}).mse;
    CHECK(quick < 0.97 * RoundTrip(format, rows).mse);
    CHECK(RoundTrip(format, rows, {.search = ScaleSearch::kThorough}).mse < 0.97 * quick);
  }
}

TEST_CASE("A scale search gives the same bytes on both back ends", "[dense][gpu]") {
  const Device gpu = Gpu();
  const Format format =
      GENERATE(Format::kNvfp4, Format::kNvfp4Static, Format::kNvfp4Refined, Format::kDsv4Nvfp4);
  const EncodeOptions options{.scale = ScaleFor(format, 0.004),
                              .search = GENERATE(ScaleSearch::kQuick, ScaleSearch::kThorough)};
  Random random(6);
  Floats values = Normal(int64_t{64} * 512, random);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = std::ldexp(values[i], -static_cast<int>(i / 16 % 23));
  }
  const auto quantize = [&](Device device) {
    QuantizedTensor quantized = PoisonedPlanes({format}, {64, 512}, device);
    Must(Quantize(UploadFloats(values, DType::kFp32, {64, 512}, device), quantized, {}, options));
    return quantized;
  };
  const QuantizedTensor a = quantize(gpu);
  const QuantizedTensor b = quantize(Device::Cpu());
  for (int i = 0; i < kPlaneKinds; ++i) {
    const auto kind = static_cast<PlaneKind>(i);
    CHECK(Difference(DownloadPlane(a.planes(), kind), DownloadPlane(b.planes(), kind)) == "");
  }
}

BACKEND_TEST("Error metrics match a worked example", "[dense]") {
  const Tensor x = UploadFloats({3, 4, 0, 0}, DType::kBf16, {4}, device);
  const ErrorMetrics error =
      Must(MeasureError(x, UploadFloats({4, 3, 0, 0}, DType::kFp32, {4}, device)));
  CHECK(error.mse == 0.5);
  CHECK(error.mae == 0.5);
  CHECK(std::abs(error.psnr - 15.0515) < 1e-4);
  CHECK(std::abs(error.relative_error - std::sqrt(2) / 5) < 1e-12);
  CHECK(error.cosine == 24.0 / 25);
  CHECK(Must(MeasureError(x, x)).psnr == INFINITY);
  Refused(MeasureError(x, x.view().Slice(0, 0, 2)), "needs shape [4]");
}

TEST_CASE("Dense calls say what is wrong with their arguments", "[dense]") {
  const Tensor rows = Must(Tensor::Zeros(DType::kBf16, {2, 48}));
  const QuantizedTensor fp8 = Must(QuantizedTensor::Empty({Format::kFp8}, {2, 48}));
  Refused(Quantize(rows, {Format::kMxfp4}), "dim: got 48, but mxfp4 needs a multiple of 32");
  Refused(Quantize(rows, {Format::kKvfp4, {}, 64}), "needs a multiple of 64");
  Refused(Quantize(rows, {Format::kKvfp4, {}, 48}), "block_size: got 48");
  Refused(Quantize(rows, {Format::kNvfp4, {}, 32}), "only mxfp4 and kvfp4");
  Refused(Quantize(rows, {Format::kFp8}), "codes: got no tensor");
  Refused(Quantize(rows, {Format::kFp8Static, fp8.planes()}), "row_scales: got a tensor");
  Refused(Quantize(rows, {Format::kFp8, fp8.planes(), 0, ScaleLayout::kTiled}),
          "no one-byte block scales");
  Refused(Quantize(rows, fp8, {}, {.ties = Ties::kEven}), "ties:");
  Refused(Quantize(rows, fp8, {}, {.search = ScaleSearch::kQuick}), "search:");
  Refused(Quantize(rows, fp8, {}, {.rotation = {32}}), "divides the width 48");
  Refused(Quantize(rows, fp8, {}, {.rotation = {8}}), "needs 16, 32, 64 or 128");
  Refused(Quantize(rows, fp8, {}, {.rotation = {16, rows}}), "needs shape [16, 16]");
  Refused(Quantize(rows, fp8, {}, {.clip_mask = rows}), "needs a plain FP4 format");
  Refused(Dequantize(fp8, rows.view().Slice(0, 0, 1)),
          "out: got bfloat16[1, 48], needs shape [2, 48]");
  Refused(TileScales(Poisoned(DType::kUint8, {2, 3}, {}), Poisoned(DType::kUint8, {6}, {})),
          "needs 128 x 4");
}

}  // namespace
}  // namespace kvcache::test
