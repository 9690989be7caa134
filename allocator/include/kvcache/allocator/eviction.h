#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "kvcache/allocator/api.h"

namespace kvcache {

// Chooses which cached prefix goes next. Entries are numbered from 0 to the capacity, and a number
// is used again once its entry has left. No method may throw, and the same calls must give the
// same victims, or ranks disagree.
class EvictionPolicy {
 public:
  virtual ~EvictionPolicy() = default;

  // A new entry, in use. Equal keys have equal `hash`. `parent` is the entry before it in its
  // prefix, or -1.
  virtual void Add(int32_t entry, uint64_t hash, int32_t parent) = 0;

  // Nothing uses these entries of one prefix any more, so they may be victims. The tail is first.
  virtual void Idle(std::span<const int32_t> run) = 0;

  // An idle entry is in use again.
  virtual void Reuse(int32_t entry) = 0;

  // An idle entry leaves without having been chosen.
  virtual void Remove(int32_t entry) = 0;

  // Chooses an idle entry, which then leaves. There is at least one.
  virtual int32_t Evict() = 0;
};

using EvictionFactory = std::function<std::unique_ptr<EvictionPolicy>(int32_t capacity)>;

// The entry that has been idle longest.
KVCACHE_ALLOCATOR_API std::unique_ptr<EvictionPolicy> MakeLru(int32_t capacity);

// Learns how soon entries come back, by how often they were used before, and evicts the one that
// promises the fewest hits for the time that it would stay.
KVCACHE_ALLOCATOR_API std::unique_ptr<EvictionPolicy> MakeAdaptive(int32_t capacity);

// "adaptive" or "lru".
KVCACHE_ALLOCATOR_API absl::StatusOr<EvictionFactory> ParseEviction(std::string_view name);

}  // namespace kvcache
