#pragma once

/// @file
/// Eviction policies for the prefix cache: the interface, and the two that are built in.

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "kvcache/allocator/api.h"

namespace kvcache {

/// Chooses which cached entry to evict next. Implement it to supply a policy of your own.
///
/// Entries are numbered from 0 to the capacity less one, and a number is reused once its entry has
/// left. An entry is either in use or idle, and only an idle one may be evicted. No method may
/// throw. The same calls must give the same victims, or tensor-parallel ranks will disagree.
class EvictionPolicy {
 public:
  /// Called when the allocator or index that owns the policy is destroyed. Entries are not removed
  /// first.
  virtual ~EvictionPolicy() = default;

  /// Reports a new entry, which starts in use. Equal keys have an equal `hash`, so a policy can
  /// recognise an entry that it once evicted. `parent` is the previous entry of the same prefix, or
  /// -1 if there is none or it is not known.
  virtual void Add(int32_t entry, uint64_t hash, int32_t parent) = 0;

  /// Reports that the entries in `run` have become idle, and may be evicted. They belong to one
  /// prefix, and are listed from its end towards its start. `run` is valid only during the call.
  virtual void Idle(std::span<const int32_t> run) = 0;

  /// Reports that an idle entry is in use again, and must not be evicted until the next `Idle`.
  virtual void Reuse(int32_t entry) = 0;

  /// Reports that an idle entry has left the cache without being chosen by `Evict`.
  virtual void Remove(int32_t entry) = 0;

  /// Chooses an idle entry, forgets it and returns it. No `Remove` follows. It is called only when
  /// at least one entry is idle.
  virtual int32_t Evict() = 0;
};

/// Makes a policy for the entries numbered 0 to `capacity - 1`. The allocator or index that calls
/// the factory owns the result, and refuses a null one.
using EvictionFactory = std::function<std::unique_ptr<EvictionPolicy>(int32_t capacity)>;

/// Makes a least-recently-used policy for `capacity` entries, which evicts the entry that has been
/// idle longest.
KVCACHE_ALLOCATOR_API std::unique_ptr<EvictionPolicy> MakeLru(int32_t capacity);

/// Makes the default policy, for `capacity` entries. It learns how soon entries are reused, by how
/// often they were used before, and evicts the one with the fewest expected hits for the time that
/// it would stay. Without clear evidence it evicts as LRU does.
KVCACHE_ALLOCATOR_API std::unique_ptr<EvictionPolicy> MakeAdaptive(int32_t capacity);

/// Returns `MakeAdaptive` for "adaptive", `MakeLru` for "lru", and `kInvalidArgument` for any other
/// name.
KVCACHE_ALLOCATOR_API absl::StatusOr<EvictionFactory> ParseEviction(std::string_view name);

}  // namespace kvcache
