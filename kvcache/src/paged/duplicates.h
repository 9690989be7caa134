#pragma once

#include "cuda/launch.h"
#include "paged/locators.h"

namespace kvcache::internal {

struct DuplicateSearch {
  RowGrid grid;
  Indices slots;
  uint32_t slot_limit;
  FaultSink faults;

  KVCACHE_HD int64_t SlotOf(uint32_t token) const {
    const auto [outer, inner] = grid.inner.Divide(token);
    return slots.At(outer, inner);
  }
};

// Returns a cudaError_t.
int LaunchDuplicateSearch(const DuplicateSearch& search, cuda::Queue queue);

}  // namespace kvcache::internal
