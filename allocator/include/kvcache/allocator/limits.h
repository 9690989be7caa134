#pragma once

/// @file
/// Not API: the checks of `PageAllocator::Create`, for the rest of the library.

#include "kvcache/allocator/page_allocator.h"

namespace kvcache::internal {

// Checks the groups and options as PageAllocator::Create does, without allocating the pools.
// Returns the tokens in a block.
absl::StatusOr<int64_t> CheckPools(std::span<const PoolSpec> groups,
                                   const AllocatorOptions& options);

}  // namespace kvcache::internal
