#pragma once

#include <vector>

#include "kvcache/cache.h"

namespace kvcache::internal {

// The keys or the values of a group.
struct Region {
  PageLayout layout;
  TensorView pages;  // uint8 [layers, num_pages, page_bytes]
};

// Where one tier's pages are. Regions lie end to end, a group's keys before its values.
struct MemoryMap {
  static absl::StatusOr<MemoryMap> Of(std::span<const CacheGroup> groups, Tier tier);

  // `whole` is uint8, contiguous and large enough.
  void PlaceIn(const TensorView& whole);

  // Enqueues, on the default stream, copies of all the pages of a map with the same layouts and no
  // more pages.
  absl::Status CopyFrom(const MemoryMap& smaller) const;

  // Of one page id, in all of a group's layers.
  int64_t PageBytes(size_t group) const;

  std::vector<std::vector<Region>> groups;
  // The same, with values as further layers of keys whose pages are as large. It saves launches.
  std::vector<std::vector<Region>> joined;
  int64_t bytes = 0;
  TensorView memory;
};

absl::Status CheckMemory(const TensorView& memory, Device device, int64_t bytes);

}  // namespace kvcache::internal
