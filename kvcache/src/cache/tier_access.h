#pragma once

#include "kvcache/cache.h"

namespace kvcache::internal {

// What a store tier needs of a cache beyond its API.
class TierAccess {
 public:
  // The most blocks that a hit can have, in a cache with every page free. Unbounded by pages if the
  // model has only checkpoints.
  static int64_t LongestHit(const Cache& cache);

  // Cache::Export, of entries that are all in `tier`. They stay there.
  static absl::Status Export(Cache& cache, Tier tier, std::span<const Entry> entries,
                             const TensorView& payloads, Stream stream);

  // Cache::Import of a part of a prefix: `payloads` are those of the entries from `first` on. All
  // other entries must be on the device, and are not evicted to make room.
  static absl::Status ImportPart(Cache& cache, std::span<const Entry> entries, int64_t first,
                                 const TensorView& payloads, Stream stream);
};

}  // namespace kvcache::internal
