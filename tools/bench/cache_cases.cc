// What a Cache costs the host in a step, and how fast it stores and its host tier moves pages.

#include <cuda_runtime_api.h>

#include "bench/decode_loop.h"
#include "bench/harness.h"
#include "workload.h"

namespace kvcache::tools {
namespace {

constexpr int kCacheRounds = 7;
constexpr int64_t kCacheContext = 8192;

absl::Status WaitForAllStreams() {
  return cudaDeviceSynchronize() == cudaSuccess ? absl::OkStatus()
                                                : absl::InternalError("CUDA failed");
}

// The rows are narrow, as their width costs the host nothing. Each step finds the device idle.
absl::StatusOr<double> HostTimeOfStep(Harness& harness, const char* preset, int64_t tokens,
                                      int64_t cached) {
  KVCACHE_ASSIGN_OR_RETURN(const Model model, Model::Preset(preset));
  CacheConfig config{.device = harness.device()};
  for (const ModelGroup& named : model.groups()) {
    CacheGroup& group = config.groups.emplace_back(named.group);
    group.keys = {Format::kFp8, 16, 1, group.keys.rows_per_page};
    if (group.values.has_value()) group.values = group.keys;
    group.layers = 2;
    group.num_pages =
        group.window.has_value() ? 8192 : tokens / (group.ratio * group.keys.rows_per_page);
  }
  KVCACHE_ASSIGN_OR_RETURN(Cache cache, Cache::Create(config));
  DecodeLoop<Cache> loop(std::move(cache));
  for (int64_t filled = 0; filled < cached; filled += config.max_batch_tokens) {
    KVCACHE_RETURN_IF_ERROR(loop.AddCached(config.max_batch_tokens));
  }
  KVCACHE_RETURN_IF_ERROR(loop.Start(kCacheContext));
  std::vector<double> samples(kCacheRounds);
  for (double& sample : samples) {
    KVCACHE_ASSIGN_OR_RETURN(sample, loop.Microseconds(WaitForAllStreams));
  }
  KVCACHE_RETURN_IF_ERROR(loop.pool().faults().Check());
  KVCACHE_RETURN_IF_ERROR(loop.pool().allocator().Audit());
  return Median(samples);
}

// One sequence, whose pages are scattered over both pools, goes to the host and back.
class RoundTrips {
 public:
  static absl::StatusOr<RoundTrips> Create(Harness& harness, CacheGroup group, int64_t pages) {
    group.num_pages = group.host_pages = pages;
    KVCACHE_ASSIGN_OR_RETURN(Cache cache,
                             Cache::Create({.groups = {group}, .device = harness.device()}));
    RoundTrips trips(std::move(cache));
    KVCACHE_RETURN_IF_ERROR(trips.Shuffle(pages, true));
    KVCACHE_RETURN_IF_ERROR(trips.Shuffle(pages, false));
    KVCACHE_ASSIGN_OR_RETURN(trips.sequence_, trips.Add(pages * 64));
    const TensorView memory = trips.cache_.memory();
    KVCACHE_ASSIGN_OR_RETURN(const Tensor noise,
                             harness.Normal(DType::kBf16, {memory.elements() / 2}));
    KVCACHE_RETURN_IF_ERROR(
        Copy(memory, TensorView(noise.view().data, DType::kUint8, memory.sizes(), memory.device)));
    return trips;
  }

  // As a share of the speed of one copy between the two whole pools, by the wall clock.
  absl::StatusOr<double> Measure(bool inward) {
    const TensorView device = cache_.memory();
    KVCACHE_ASSIGN_OR_RETURN(const Tensor pinned,
                             Tensor::Pinned(DType::kUint8, {device.elements()}, device.device));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor before, LastLayer());
    std::vector<double> shares;
    for (int round = 0; round < kCacheRounds; ++round) {
      KVCACHE_ASSIGN_OR_RETURN(const double out,
                               Seconds([&] { return cache_.Suspend(sequence_); }));
      KVCACHE_RETURN_IF_ERROR(FillZeros(device));
      KVCACHE_ASSIGN_OR_RETURN(const double copy, Seconds([&] {
                                 return inward ? Copy(device, pinned) : Copy(pinned, device);
                               }));
      KVCACHE_ASSIGN_OR_RETURN(const double in, Seconds([&] { return cache_.Resume(sequence_); }));
      shares.push_back(copy / (inward ? in : out));
    }
    KVCACHE_ASSIGN_OR_RETURN(const Tensor after, LastLayer());
    KVCACHE_ASSIGN_OR_RETURN(const int64_t different, DifferentBytes(before, after));
    KVCACHE_RETURN_IF_ERROR(ExpectRight(different == 0));
    return Median(shares);
  }

 private:
  explicit RoundTrips(Cache cache) : cache_(std::move(cache)) {}

  template <class Call>
  static absl::StatusOr<double> Seconds(const Call& call) {
    KVCACHE_RETURN_IF_ERROR(WaitForAllStreams());
    const auto start = std::chrono::steady_clock::now();
    KVCACHE_RETURN_IF_ERROR(call());
    KVCACHE_RETURN_IF_ERROR(WaitForAllStreams());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  absl::StatusOr<SequenceId> Add(int64_t tokens) {
    KVCACHE_ASSIGN_OR_RETURN(const SequenceId sequence, cache_.AddSequence());
    KVCACHE_ASSIGN_OR_RETURN(const Batch batch, cache_.Reserve({{sequence, tokens}}));
    KVCACHE_RETURN_IF_ERROR(cache_.Commit(batch.step));
    return sequence;
  }

  // Takes every page of a pool, and gives them back in a random order.
  absl::Status Shuffle(int64_t pages, bool on_host) {
    std::vector<SequenceId> holders(pages);
    for (SequenceId& holder : holders) {
      KVCACHE_ASSIGN_OR_RETURN(holder, Add(1));
      if (on_host) KVCACHE_RETURN_IF_ERROR(cache_.Suspend(holder));
    }
    for (const int32_t i : Shuffled(pages, on_host ? 1 : 2))
      KVCACHE_RETURN_IF_ERROR(cache_.Release(holders[i]));
    return absl::OkStatus();
  }

  // The sequence's pages there, in its own order.
  absl::StatusOr<Tensor> LastLayer() {
    Site site;
    while (cache_.LayerAt({site.layer + 1}).ok()) ++site.layer;
    KVCACHE_ASSIGN_OR_RETURN(const Cache::Layer layer, cache_.LayerAt(site));
    KVCACHE_ASSIGN_OR_RETURN(const std::span<const PageId> pages,
                             cache_.allocator().PageTable(sequence_));
    KVCACHE_ASSIGN_OR_RETURN(
        Tensor copy, Tensor::Empty(DType::kUint8, {std::ssize(pages), layer.layout->page_bytes()},
                                   cache_.device()));
    for (int64_t i = 0; i < std::ssize(pages); ++i) {
      KVCACHE_RETURN_IF_ERROR(Copy(copy.view().Select(0, i), layer.pages.Select(0, pages[i])));
    }
    return copy;
  }

  Cache cache_;
  SequenceId sequence_{};
};

// Cache::StoreKv in the recommended setting. It writes both copies, and must read its rows once.
absl::StatusOr<double> RecommendedStore(Harness& harness) {
  constexpr int64_t kTokens = 131072;
  const LayoutSpec spec{Format::kNvfp4Static, 128, 8};
  std::vector<float> table(spec.heads * spec.dim);
  for (size_t i = 0; i < table.size(); ++i) table[i] = 0.5F + static_cast<float>(i % 13) / 12;
  const TensorView tables(table.data(), DType::kFp32, {1, spec.heads, spec.dim});
  KVCACHE_ASSIGN_OR_RETURN(const Calibration calibration,
                           Calibration::Create({tables, tables, tables, tables}));
  KVCACHE_ASSIGN_OR_RETURN(const CacheGroup group,
                           calibration.Apply({.keys = spec,
                                              .values = spec,
                                              .num_pages = kTokens / spec.rows_per_page,
                                              .keep_first = 4,
                                              .keep_recent = 128,
                                              .keep_pages = kTokens / 16}));
  KVCACHE_ASSIGN_OR_RETURN(
      Cache cache,
      Cache::Create({.groups = {group}, .device = harness.device(), .max_batch_tokens = kTokens}));
  KVCACHE_ASSIGN_OR_RETURN(const SequenceId sequence, cache.AddSequence());
  KVCACHE_ASSIGN_OR_RETURN(const Batch batch, cache.Reserve({{sequence, kTokens}}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor rows,
                           harness.Normal(DType::kBf16, {2, kTokens, spec.heads, spec.dim}));
  KVCACHE_RETURN_IF_ERROR(WaitForAllStreams());

  const EncodeOptions quick{.search = ScaleSearch::kQuick};
  const int64_t bytes = 2 * rows.view().elements() + cache.memory().elements() + 2 * kTokens * 8;
  KVCACHE_ASSIGN_OR_RETURN(const double share,
                           harness.ShareOfCopy(bytes, 2, [&](int, const Launch& on) {
                             return cache.StoreKv({}, batch.slots(), rows.view().Select(0, 0),
                                                  rows.view().Select(0, 1), on, quick, quick);
                           }));

  constexpr int64_t kChecked = 4096;
  KVCACHE_ASSIGN_OR_RETURN(
      const Tensor read,
      Tensor::Empty(DType::kBf16, {kChecked, spec.heads, spec.dim}, harness.device()));
  for (const Site site : {Site{}, {0, Part::kValues}, {0, Part::kKeys, 1}, {0, Part::kValues, 1}}) {
    KVCACHE_RETURN_IF_ERROR(cache.Dequantize(
        site, batch.slots(site.group).Slice(0, kTokens - kChecked, kChecked), read));
    const TensorView given = rows.view().Select(0, static_cast<int>(site.part));
    KVCACHE_ASSIGN_OR_RETURN(const ErrorMetrics error,
                             MeasureError(given.Slice(0, kTokens - kChecked, kChecked), read));
    KVCACHE_RETURN_IF_ERROR(ExpectRight(site.group == 1 ? error.mse == 0 : error.cosine > 0.98));
  }
  return share;
}

}  // namespace

void AddCacheCases(std::vector<Case>& cases) {
  cases.push_back({"store_kv.nvfp4_static.recommended", Unit::kCopy, 0, RecommendedStore});
  const auto add = [&](const std::string& suffix, const CacheGroup& group, int64_t pages,
                       double target) {
    for (const bool inward : {false, true}) {
      cases.push_back({(inward ? "onload.host" : "offload.host") + suffix, Unit::kMemcpy, target,
                       [=](Harness& harness) -> absl::StatusOr<double> {
                         KVCACHE_ASSIGN_OR_RETURN(RoundTrips trips,
                                                  RoundTrips::Create(harness, group, pages));
                         return trips.Measure(inward);
                       }});
    }
  };
  const LayoutSpec heads{Format::kFp8, 128, 8};
  add("", {heads, heads, 32}, 256, 0.9);
  add(".d128", {{Format::kFp8, 128}, {}, 61}, 1024, 0);
  cases.push_back({"cache.step.decode256", Unit::kMicroseconds, 24, [](Harness& harness) {
                     return HostTimeOfStep(harness, "gqa", 64000000, 64000000);
                   }});
  cases.push_back({"cache.step.v4.decode256", Unit::kMicroseconds, 0, [](Harness& harness) {
                     return HostTimeOfStep(harness, "v4-flash", 16000000, 16000000);
                   }});
}

}  // namespace kvcache::tools
