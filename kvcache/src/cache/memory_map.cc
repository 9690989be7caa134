#include "cache/memory_map.h"

#include "errors.h"
#include "paged/pages.h"
#include "tensor_checks.h"

namespace kvcache::internal {
namespace {

constexpr int kMaxLayers = 4096;
constexpr int64_t kMaxBytes = int64_t{1} << 50;

absl::Status AddRegion(const CacheGroup& group, const LayoutSpec& spec, Tier tier, MemoryMap& map) {
  KVCACHE_ASSIGN_OR_RETURN(PageLayout layout, PageLayout::Create(spec));
  if (spec.rows_per_page != group.keys.rows_per_page) {
    return Invalid("values: got ", spec.rows_per_page, " rows a page, needs the keys' ",
                   group.keys.rows_per_page);
  }
  const bool host = tier == Tier::kHost;
  const int64_t count = host ? group.host_pages : group.num_pages;
  const int64_t least = host ? 0 : 1;
  const int64_t most = std::min(kMaxRows / spec.rows_per_page,
                                (kMaxBytes - map.bytes) / layout.page_bytes() / group.layers);
  if (count < least || count > most) {
    return Invalid(host ? "host_pages" : "num_pages", ": got ", count, ", needs ", least, " to ",
                   most);
  }
  const TensorView pages(nullptr, DType::kUint8, {group.layers, count, layout.page_bytes()});
  map.groups.back().push_back({std::move(layout), pages});
  map.bytes += pages.elements();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<MemoryMap> MemoryMap::Of(std::span<const CacheGroup> groups, Tier tier) {
  MemoryMap map;
  for (const CacheGroup& group : groups) {
    if (group.layers < 1 || group.layers > kMaxLayers) {
      return Invalid("layers: got ", group.layers, ", needs 1 to ", kMaxLayers);
    }
    map.groups.emplace_back();
    KVCACHE_RETURN_IF_ERROR(AddRegion(group, group.keys, tier, map));
    if (group.values.has_value())
      KVCACHE_RETURN_IF_ERROR(AddRegion(group, *group.values, tier, map));
  }
  return map;
}

void MemoryMap::PlaceIn(const TensorView& whole) {
  memory = TensorView(whole.data, DType::kUint8, {bytes}, whole.device);
  char* next = static_cast<char*>(whole.data);
  for (std::vector<Region>& group : groups) {
    for (Region& region : group) {
      region.pages.data = next;
      region.pages.device = whole.device;
      next += region.pages.elements();
    }
    std::vector<Region>& parts = joined.emplace_back(group);
    if (parts.size() == 2 && parts[0].layout.page_bytes() == parts[1].layout.page_bytes()) {
      parts.pop_back();
      parts[0].pages.shape[0] *= 2;
    }
  }
}

absl::Status MemoryMap::CopyFrom(const MemoryMap& smaller) const {
  for (size_t group = 0; smaller.bytes > 0 && group < joined.size(); ++group) {
    for (size_t part = 0; part < joined[group].size(); ++part) {
      const TensorView& from = smaller.joined[group][part].pages;
      const TensorView to = joined[group][part].pages.Slice(1, 0, from.shape[1]);
      for (int64_t layer = 0; layer < from.shape[0]; ++layer) {
        KVCACHE_RETURN_IF_ERROR(Copy(to.Select(0, layer), from.Select(0, layer)));
      }
    }
  }
  return absl::OkStatus();
}

int64_t MemoryMap::PageBytes(size_t group) const {
  int64_t sum = 0;
  for (const Region& region : groups[group]) sum += region.pages.shape[0] * region.pages.shape[2];
  return sum;
}

absl::Status CheckMemory(const TensorView& memory, Device device, int64_t bytes) {
  KVCACHE_RETURN_IF_ERROR(CheckContiguous("memory", memory, device));
  if (memory.dtype != DType::kUint8 || memory.elements() < bytes) {
    return Invalid("memory: got ", memory, ", needs uint8 with at least ", bytes, " elements");
  }
  if (reinterpret_cast<uintptr_t>(memory.data) % kPageAlignment != 0) {
    return Invalid("memory: got a misaligned pointer, needs a multiple of ", kPageAlignment);
  }
  return absl::OkStatus();
}

}  // namespace kvcache::internal
