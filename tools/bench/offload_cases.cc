// How fast an engine's own blocks reach the host, and come back.

#include "bench/harness.h"

namespace kvcache::tools {
namespace {

// Llama-3-8B in vLLM: 8,192 tokens in blocks of 16, with keys and values as 16 heads.
constexpr int64_t kEngineLayers = 32;
constexpr int64_t kEngineBlocks = 512;
constexpr LayoutSpec kEngineLayout{Format::kBf16, 128, 16, 16};
constexpr int64_t kEnginePageValues = int64_t{128} * 16 * 16;

// In times the speed of one pinned copy of the bf16 pages. Blocks and host pages are both shuffled.
absl::StatusOr<double> SpeedOfOffload(Harness& harness, std::optional<Format> compress,
                                      double most_error, bool inward) {
  KVCACHE_ASSIGN_OR_RETURN(
      const Tensor values,
      harness.Normal(DType::kBf16, {kEngineLayers, kEngineBlocks, kEnginePageValues}));
  const TensorView bytes(values.view().data, DType::kUint8,
                         {kEngineLayers, kEngineBlocks, 2 * kEnginePageValues}, harness.device());
  const TensorView last_layer = values.view().Select(0, kEngineLayers - 1);
  EngineGroup layers;
  for (int64_t i = 0; i < kEngineLayers; ++i) layers.push_back({bytes.Select(0, i), kEngineLayout});
  KVCACHE_ASSIGN_OR_RETURN(OffloadPool pool,
                           OffloadPool::Create({&layers, 1}, {bytes.elements(), compress}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor pinned,
                           Tensor::Pinned(DType::kUint8, {bytes.elements()}, harness.device()));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor before, Tensor::CopyOf(last_layer, {}));
  const std::vector<int32_t> blocks = Shuffled(kEngineBlocks, 1);
  std::vector<int32_t> pages = Shuffled(pool.num_pages(), 2);
  pages.resize(kEngineBlocks);

  Stream stream = harness.stream();
  KVCACHE_ASSIGN_OR_RETURN(const double out, harness.MedianSeconds([&] {
    return pool.Offload(0, blocks, pages, stream);
  }));
  KVCACHE_RETURN_IF_ERROR(FillZeros(bytes, stream));
  KVCACHE_ASSIGN_OR_RETURN(const double copy, harness.MedianSeconds([&] {
    return inward ? Copy(bytes, pinned, stream) : Copy(pinned, bytes, stream);
  }));
  KVCACHE_ASSIGN_OR_RETURN(const double in, harness.MedianSeconds([&] {
    return pool.Onload(0, blocks, pages, stream);
  }));

  KVCACHE_ASSIGN_OR_RETURN(const Tensor after, Tensor::CopyOf(last_layer, {}, stream));
  KVCACHE_ASSIGN_OR_RETURN(const ErrorMetrics error, MeasureError(before, after));
  KVCACHE_RETURN_IF_ERROR(ExpectRight(error.relative_error <= most_error));
  if (compress.has_value()) harness.set_error(error.relative_error);
  return copy / (inward ? in : out);
}

}  // namespace

void AddOffloadCases(std::vector<Case>& cases) {
  const auto add = [&](const std::string& suffix, std::optional<Format> compress, double most_error,
                       double target) {
    for (const bool inward : {false, true}) {
      cases.push_back({(inward ? "onload.host" : "offload.host") + suffix, Unit::kMemcpy, target,
                       [=](Harness& harness) {
                         return SpeedOfOffload(harness, compress, most_error, inward);
                       }});
    }
  };
  add(".engine", std::nullopt, 0, 0);
  add(".transcode", Format::kNvfp4, 0.1, 2.8);
  add(".transcode.nvfp4_refined", Format::kNvfp4Refined, 0.03, 0);
  add(".transcode.fp8", Format::kFp8, 0.03, 0);
}

}  // namespace kvcache::tools
