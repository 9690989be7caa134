#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "key_words.h"
#include "kvcache/allocator/page_allocator.h"

namespace kvcache::internal {

// Remembers, for recently evicted keys, the group whose pool needed the room. It is a direct-mapped
// table, so a later key may overwrite an earlier one. Only the `hits_cut_short` metric uses it.
class EvictionLog {
 public:
  explicit EvictionLog(size_t places) : places_(places) {}

  void Add(const PrefixKey& key, int group) { places_[PlaceOf(key)] = TagOf(key) | group; }
  void Prefetch(const PrefixKey& key) const { __builtin_prefetch(&places_[PlaceOf(key)], 1); }
  void Clear() { std::ranges::fill(places_, 0); }

  std::optional<int> GroupThatEvicted(const PrefixKey& key) const {
    const uint32_t place = places_[PlaceOf(key)];
    if ((place & ~kGroupMask) != TagOf(key)) return std::nullopt;
    return static_cast<int>(place & kGroupMask);
  }

 private:
  static constexpr uint32_t kGroupMask = PageAllocator::kMaxGroups - 1;

  size_t PlaceOf(const PrefixKey& key) const {
    return (WordAt<uint32_t>(key, 16) * places_.size()) >> 32;
  }
  // The top bit is set, so that no tag matches an empty place. The low bits are left for the group.
  static uint32_t TagOf(const PrefixKey& key) {
    return (WordAt<uint32_t>(key, 20) | 1U << 31) & ~kGroupMask;
  }

  std::vector<uint32_t> places_;
};

}  // namespace kvcache::internal
