#include "support/support.h"

namespace kvcache::test {
namespace {

BACKEND_TEST("Clipping is counted, and is no fault", "[faults]") {
  using enum Format;
  // The largest value of each, or 0 if its scales follow the data.
  const auto [format, largest] = GENERATE(table<Format, float>({{kFp8Static, 448},
                                                                {kNvfp4Static, 2688},
                                                                {kDsv4Nvfp4, 2688},
                                                                {kDsv41Fp4, 2688},
                                                                {kFp8, 0},
                                                                {kNvfp4, 0},
                                                                {kMxfp4, 0}}));
  const bool general_kernel = GENERATE(false, true);
  CAPTURE(format, general_kernel);
  constexpr int64_t kRows = 70;
  Floats values(kRows * 512, 1);
  const float top = largest != 0 ? largest : 1e6F;
  for (int64_t row = 0; row < kRows; ++row) {
    values[row * 512 + 1] = top * 1.02F;  // Within rounding.
    values[row * 512 + 2 + row] = top * (row % 2 == 0 ? 2.0F : -1.04F);
    values[row * 512 + 300] = top * 900;
  }
  const Tensor rows = UploadFloats(values, DType::kFp32, {kRows, 512}, device);
  const Tensor zeros = Must(Tensor::Zeros(DType::kFp32, {512}, device));
  EncodeOptions options{ScaleFor(format, 1)};
  if (general_kernel) options.channels.offset = zeros;
  FaultRecord faults = Must(FaultRecord::Create(device));
  Must(
      Quantize(rows, PoisonedPlanes({format}, {kRows, 512}, device), {.faults = &faults}, options));
  CHECK(Must(faults.Read()).clipped_values == (largest != 0 ? 2 * kRows : 0));
  CHECK(!Must(faults.Read()).any());
  Must(faults.Check());
  Must(faults.Reset());
  CHECK(Must(faults.Read()).clipped_values == 0);
}

BACKEND_TEST("900 under a static scale of 1 is counted in a cache, and padding is not",
             "[faults]") {
  const Cache cache = Must(Cache::Create(
      {.groups = {{.keys = {Format::kFp8Static, 16}, .num_pages = 1}}, .device = device}));
  const Tensor rows = UploadFloats(Floats(32, 900), DType::kBf16, {2, 16}, device);
  const Tensor slots = UploadIndices({5, -1}, device);
  Must(cache.Store({}, slots, rows, {}, {4.0}));
  CHECK(Must(cache.faults().Read()).clipped_values == 0);
  Must(cache.Store({}, slots, rows, {}, {1.0}));
  CHECK(Must(cache.faults().Read()).clipped_values == 16);
}

}  // namespace
}  // namespace kvcache::test
