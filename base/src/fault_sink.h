#pragma once

#include <cstdint>

#include "kvcache/quant/fault_counts.h"
#include "kvcache/quant/macros.h"

namespace kvcache::internal {

// Adds to a fault record, if there is one, from any thread.
struct FaultSink {
  FaultCounts* counts = nullptr;

  KVCACHE_HD void BadIndex(int64_t index) const {
    if (counts == nullptr) return;
    Add(&counts->bad_indices, 1);
    counts->last_bad_index = index;
  }
  KVCACHE_HD void NonFinite(int64_t values) const {
    if (counts != nullptr) Add(&counts->non_finite_values, values);
  }
  KVCACHE_HD void BadScale() const {
    if (counts != nullptr) Add(&counts->bad_scales, 1);
  }
  KVCACHE_HD void DuplicateSlot() const {
    if (counts != nullptr) Add(&counts->duplicate_slots, 1);
  }
  KVCACHE_HD void Clipped(uint32_t values) const {
    if (counts == nullptr) return;
#if defined(__CUDA_ARCH__)
    // A scale that is far too small clips in every lane, so a warp adds to the counter once.
    const uint32_t lanes = __activemask();
    values = __reduce_add_sync(lanes, values);
    if (threadIdx.x % 32 != __ffs(lanes) - 1) return;
#endif
    Add(&counts->clipped_values, values);
  }

 private:
  KVCACHE_HD static void Add(int64_t* counter, int64_t amount) {
#if defined(__CUDA_ARCH__)
    atomicAdd(reinterpret_cast<unsigned long long*>(counter), amount);
#else
    __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
#endif
  }
};

}  // namespace kvcache::internal
