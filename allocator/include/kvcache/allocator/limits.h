#pragma once

// The library shares this with the allocator; it is not API.

#include "kvcache/allocator/page_allocator.h"

namespace kvcache::internal {

// Refuses what PageAllocator::Create would, without allocating the pools. Returns the block's
// tokens.
absl::StatusOr<int64_t> CheckPools(std::span<const PoolSpec> groups,
                                   const AllocatorOptions& options);

}  // namespace kvcache::internal
