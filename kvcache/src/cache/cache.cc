#include "kvcache/cache.h"

#include "cache/batch_tensors.h"
#include "errors.h"
#include "logger.h"
#include "paged/pages.h"
#include "rows/check.h"

namespace kvcache {
namespace {

using internal::Invalid;

constexpr int kMaxLayers = 4096;
constexpr int64_t kMaxBytes = int64_t{1} << 50;

// The keys or the values of a group.
struct Region {
  PageLayout layout;
  int64_t offset;
  TensorView pages;  // uint8 [layers, num_pages, page_bytes]
};

// Regions lie end to end, a group's keys before its values.
struct MemoryMap {
  std::vector<std::vector<Region>> groups;
  int64_t bytes = 0;
};

absl::Status AddRegion(const CacheGroup& group, const LayoutSpec& spec, MemoryMap& map) {
  KVCACHE_ASSIGN_OR_RETURN(PageLayout layout, PageLayout::Create(spec));
  if (spec.rows_per_page != group.keys.rows_per_page) {
    return Invalid("values: got ", spec.rows_per_page, " rows a page, needs the keys' ",
                   group.keys.rows_per_page);
  }
  const int64_t most_pages = std::min(internal::kMaxRows / spec.rows_per_page,
                                      (kMaxBytes - map.bytes) / layout.page_bytes() / group.layers);
  if (group.num_pages < 1 || group.num_pages > most_pages) {
    return Invalid("num_pages: got ", group.num_pages, ", needs 1 to ", most_pages);
  }
  const TensorView pages(nullptr, DType::kUint8,
                         {group.layers, group.num_pages, layout.page_bytes()});
  map.groups.back().push_back({std::move(layout), map.bytes, pages});
  map.bytes += pages.elements();
  return absl::OkStatus();
}

absl::StatusOr<MemoryMap> MapOf(std::span<const CacheGroup> groups) {
  MemoryMap map;
  for (const CacheGroup& group : groups) {
    if (group.layers < 1 || group.layers > kMaxLayers) {
      return Invalid("layers: got ", group.layers, ", needs 1 to ", kMaxLayers);
    }
    map.groups.emplace_back();
    KVCACHE_RETURN_IF_ERROR(AddRegion(group, group.keys, map));
    if (group.values.has_value()) KVCACHE_RETURN_IF_ERROR(AddRegion(group, *group.values, map));
  }
  return map;
}

absl::Status CheckMemory(const TensorView& memory, Device device, int64_t bytes) {
  KVCACHE_RETURN_IF_ERROR(internal::CheckContiguous("memory", memory, device));
  if (memory.dtype != DType::kUint8 || memory.elements() < bytes) {
    return Invalid("memory: got ", memory, ", needs uint8 with at least ", bytes, " elements");
  }
  if (reinterpret_cast<uintptr_t>(memory.data) % internal::kPageAlignment != 0) {
    return Invalid("memory: got a misaligned pointer, needs a multiple of ",
                   internal::kPageAlignment);
  }
  return absl::OkStatus();
}

}  // namespace

struct Cache::State {
  Device device;
  MemoryMap map;
  Tensor own_memory;
  PageAllocator allocator;
  internal::BatchTensors batch;
  FaultRecord faults;
  internal::Logger logger;

  Launch WithFaults(Launch launch) {
    if (launch.faults == nullptr) launch.faults = &faults;
    return launch;
  }

  absl::StatusOr<Batch> Publish(std::span<const Growth> growths, Stream stream) {
    KVCACHE_ASSIGN_OR_RETURN(Batch uploaded, batch.Upload(growths, allocator));
    for (size_t group = 0; group < map.groups.size(); ++group) {
      for (const Region& region : map.groups[group]) {
        KVCACHE_RETURN_IF_ERROR(
            ClearPages(region.layout, region.pages, batch.NewPages(group), {stream, &faults}));
      }
    }
    return uploaded;
  }

  void Undo(std::span<const Growth> growths) {
    for (size_t i = growths.size(); i-- > 0;) {
      const int64_t length = allocator.Length(growths[i].sequence).value_or(0);
      allocator.Truncate(growths[i].sequence, length - growths[i].tokens).IgnoreError();
    }
  }
};

Cache::Cache(std::unique_ptr<State> state) : state_(std::move(state)) {}
Cache::Cache(Cache&&) noexcept = default;
Cache& Cache::operator=(Cache&&) noexcept = default;
Cache::~Cache() = default;

absl::StatusOr<int64_t> Cache::BytesNeeded(std::span<const CacheGroup> groups) {
  KVCACHE_ASSIGN_OR_RETURN(const MemoryMap map, MapOf(groups));
  return map.bytes;
}

absl::StatusOr<Cache> Cache::Create(const CacheConfig& config) {
  KVCACHE_ASSIGN_OR_RETURN(MemoryMap map, MapOf(config.groups));
  std::vector<PoolSpec> pools;
  pools.reserve(config.groups.size());
  for (const CacheGroup& group : config.groups) {
    pools.push_back({group.num_pages, group.keys.rows_per_page});
  }
  KVCACHE_ASSIGN_OR_RETURN(PageAllocator allocator, PageAllocator::Create(pools));
  KVCACHE_ASSIGN_OR_RETURN(internal::BatchTensors batch, internal::BatchTensors::Create(config));
  KVCACHE_ASSIGN_OR_RETURN(FaultRecord faults, FaultRecord::Create(config.device));

  Tensor own_memory;
  if (config.memory.has_value()) {
    KVCACHE_RETURN_IF_ERROR(CheckMemory(*config.memory, config.device, map.bytes));
  } else {
    KVCACHE_ASSIGN_OR_RETURN(own_memory, Tensor::Zeros(DType::kUint8, {map.bytes}, config.device));
  }
  char* memory = static_cast<char*>(config.memory.value_or(own_memory.view()).data);
  for (std::vector<Region>& group : map.groups) {
    for (Region& region : group) {
      region.pages.data = memory + region.offset;
      region.pages.device = config.device;
    }
  }

  internal::Logger logger(config.log);
  logger.Log(LogLevel::kInfo, absl::StrCat("cache on ", Name(config.device), ": ", map.bytes,
                                           " bytes of pages in ", pools.size(), " group(s)"));
  return Cache(std::make_unique<State>(State{config.device, std::move(map), std::move(own_memory),
                                             std::move(allocator), std::move(batch),
                                             std::move(faults), std::move(logger)}));
}

absl::StatusOr<SequenceId> Cache::AddSequence() { return state_->allocator.AddSequence(); }

absl::StatusOr<Batch> Cache::Reserve(std::span<const Growth> batch, Stream stream) {
  KVCACHE_RETURN_IF_ERROR(state_->batch.Prepare(batch, state_->allocator, stream));
  if (absl::Status status = state_->allocator.Reserve(batch); !status.ok()) {
    state_->logger.Log(LogLevel::kDebug, std::string(status.message()));
    return status;
  }
  absl::StatusOr<Batch> published = state_->Publish(batch, stream);
  if (!published.ok()) {
    state_->Undo(batch);
    state_->logger.Log(LogLevel::kError, std::string(published.status().message()));
  }
  return published;
}

absl::Status Cache::Release(SequenceId sequence) { return state_->allocator.Release(sequence); }

absl::StatusOr<Batch> Cache::PaddedBatch(int64_t sequences, int64_t tokens) const {
  return state_->batch.View(sequences, tokens);
}

absl::Status Cache::Store(Site site, const TensorView& slots, const TensorView& rows,
                          const Launch& launch, const EncodeOptions& options) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, LayerAt(site));
  return kvcache::Store(*layer.layout, layer.pages, slots, rows, state_->WithFaults(launch),
                        options);
}

absl::Status Cache::StoreKv(Site site, const TensorView& slots, const TensorView& keys,
                            const TensorView& values, const Launch& launch,
                            const EncodeOptions& key_options,
                            const EncodeOptions& value_options) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer key_layer, LayerAt({site.layer, Part::kKeys, site.group}));
  KVCACHE_ASSIGN_OR_RETURN(const Layer value_layer,
                           LayerAt({site.layer, Part::kValues, site.group}));
  return kvcache::StoreKv({*key_layer.layout, key_layer.pages, keys, key_options},
                          {*value_layer.layout, value_layer.pages, values, value_options}, slots,
                          state_->WithFaults(launch));
}

absl::Status Cache::Gather(Site site, const Selection& selection, const Planes& out,
                           const Launch& launch) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, LayerAt(site));
  return kvcache::Gather(*layer.layout, layer.pages, selection, out, state_->WithFaults(launch));
}

absl::Status Cache::Dequantize(Site site, const Selection& selection, const TensorView& out,
                               const Launch& launch, const DecodeOptions& options) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, LayerAt(site));
  return kvcache::Dequantize(*layer.layout, layer.pages, selection, out, state_->WithFaults(launch),
                             options);
}

absl::StatusOr<Cache::Layer> Cache::LayerAt(Site site) const {
  const auto& groups = state_->map.groups;
  if (static_cast<size_t>(site.group) >= groups.size()) {
    return Invalid("group: got ", site.group, ", needs one under ", groups.size());
  }
  if (static_cast<size_t>(site.part) >= groups[site.group].size()) {
    return Invalid("part: got values, but group ", site.group, " has only keys");
  }
  const Region& region = groups[site.group][static_cast<size_t>(site.part)];
  if (site.layer < 0 || site.layer >= region.pages.shape[0]) {
    return Invalid("layer: got ", site.layer, ", needs 0 to ", region.pages.shape[0] - 1);
  }
  return Layer{&region.layout, region.pages.Select(0, site.layer)};
}

const PageAllocator& Cache::allocator() const { return state_->allocator; }
FaultRecord& Cache::faults() const { return state_->faults; }
Device Cache::device() const { return state_->device; }

}  // namespace kvcache
