#include <bit>
#include <cstddef>

#include "kvcache/c_api.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

BACKEND_TEST("RoPE in halves pairs the first values of a row, after its norm", "[rope]") {
  // The last is wider than a block, so a value's partner is in another.
  const auto [dim, pairs] = GENERATE(table<int64_t, int64_t>(
      {{128, 64}, {128, 16}, {80, 40}, {64, 8}, {2048, 1024}, {8192, 4096}}));
  const bool with_norm = GENERATE(false, true) && dim <= 4096;
  const DType dtype = GENERATE(DType::kBf16, DType::kFp32);
  CAPTURE(dim, pairs, with_norm, dtype);
  Random random(dim);
  const Shape shape{3, 2, dim};
  const Shape positions{4, 0, 2};
  const Floats cos = RoundedTo(dtype, Normal(5 * pairs, random));
  const Floats sin = RoundedTo(dtype, Normal(5 * pairs, random));
  const Tensor rows = UploadFloats(Normal(6 * dim, random), dtype, shape, device);
  const Tensor weight = UploadFloats(Normal(dim, random), dtype, {dim}, device);
  const Tensor cos_table = UploadFloats(cos, dtype, {5, pairs}, device);
  const Tensor sin_table = UploadFloats(sin, dtype, {5, pairs}, device);
  const Tensor position_tensor = UploadIndices(positions, device);
  const Tensor out = Poisoned(DType::kFp32, shape, device);
  EncodeOptions options;
  if (with_norm) options.norm = RmsNorm{weight};
  Must(Quantize(rows, {Format::kFp32, {{out}}}, {}, options));
  Floats expected = DownloadFloats(out);
  for (int64_t row = 0; row < 6; ++row) {
    for (int64_t i = 0; i < pairs; ++i) {
      const float c = cos[positions[row / 2] * pairs + i];
      const float s = sin[positions[row / 2] * pairs + i];
      const float first = expected[row * dim + i];
      const float second = expected[row * dim + i + pairs];
      expected[row * dim + i] = first * c - second * s;
      expected[row * dim + i + pairs] = first * s + second * c;
    }
  }
  options.rope = Rope{cos_table, sin_table, position_tensor, RopePairing::kHalves};
  Must(Quantize(rows, {Format::kFp32, {{out}}}, {}, options));
  CHECK(Difference(DownloadFloats(out), expected) == "");
}

TEST_CASE("The compressor refuses RoPE in halves, and a store an unknown pairing", "[rope]") {
  const Tensor rows = Must(Tensor::Zeros(DType::kFp32, {4, 16}));
  const Tensor table = Must(Tensor::Zeros(DType::kFp32, {4, 8}));
  Rope rope{table, table, {}, RopePairing::kHalves};
  Refused(Compress(rows, rows, {4}, Poisoned(DType::kFp32, {1, 16}, {}), {}, {.rope = rope}),
          "the compressor takes adjacent pairs");
  rope.pairing = std::bit_cast<RopePairing>(uint8_t{2});
  Refused(Quantize(rows, PoisonedPlanes({Format::kFp8}, {4, 16}, {}), {}, {.rope = rope}),
          "rope_pairing: got 2");
}

TEST_CASE("The C API takes a RoPE pairing, which an older struct lacks", "[rope]") {
  const auto view = [](void* data, int32_t dtype, const Shape& shape) {
    return kvcache_tensor_view_of(data, dtype, KVCACHE_CPU, static_cast<int32_t>(shape.size()),
                                  shape.data());
  };
  Floats x(16);
  x[0] = 1;
  Floats zeros(8, 0);
  Floats ones(8, 1);
  Floats out(16);
  int64_t position = 0;
  const kvcache_tensor_view rows = view(x.data(), KVCACHE_FP32, {1, 16});
  const kvcache_tensor_view codes = view(out.data(), KVCACHE_FP32, {1, 16});
  const kvcache_tensor_view cos = view(zeros.data(), KVCACHE_FP32, {1, 8});
  const kvcache_tensor_view sin = view(ones.data(), KVCACHE_FP32, {1, 8});
  const kvcache_tensor_view positions = view(&position, KVCACHE_INT64, {1});
  const kvcache_planes planes{.size = sizeof(planes), .codes = &codes};
  const kvcache_quantized stored{.size = sizeof(stored), .format = "fp32", .planes = &planes};
  kvcache_encode_options options{.size = sizeof(options),
                                 .rope_cos = &cos,
                                 .rope_sin = &sin,
                                 .positions = &positions,
                                 .rope_pairing = "halves"};
  // A quarter turn moves value 0 to its partner.
  const auto partner = [&] {
    REQUIRE(kvcache_quantize(&rows, &stored, nullptr, &options) == KVCACHE_OK);
    return std::ranges::find(out, 1.0F) - out.begin();
  };
  CHECK(partner() == 8);
  options.rope_pairing = "neox";
  CHECK(kvcache_quantize(&rows, &stored, nullptr, &options) == KVCACHE_INVALID_ARGUMENT);
  options.size = offsetof(kvcache_encode_options, rope_pairing);
  CHECK(partner() == 1);
}

}  // namespace
}  // namespace kvcache::test
