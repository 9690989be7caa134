#pragma once

// Which entry a block makes, from which rows, and to which slot.

#include "compress/job.h"
#include "compress/pool.h"
#include "cuda/launch.cuh"

namespace kvcache::internal {

// It lives in shared memory.
struct Assignment {
  Span span;
  uint32_t entry;
  uint32_t claims;
  int64_t slot;
  // A RowAddress, which has a constructor and so cannot be here itself.
  char* planes[kPlaneKinds];
  uint32_t tile_gap;

  __device__ __forceinline__ void SetAddress(const codec::RowAddress& address) {
    for (int i = 0; i < kPlaneKinds; ++i) planes[i] = address.planes.items[i];
    tile_gap = address.tile_gap;
  }
  __device__ __forceinline__ codec::RowAddress Address() const {
    codec::RowAddress address{.tile_gap = tile_gap};
    for (int i = 0; i < kPlaneKinds; ++i) address.planes.items[i] = planes[i];
    return address;
  }
};

// Sequence s owns the places from first_row / ratio + s, which are enough for its entries and never
// meet the next one's. So no prefix sum is needed: each thread tries a sequence.
template <bool kGuess>
__device__ __forceinline__ bool Claim(const CompressJob& job, uint32_t place, Assignment& work) {
  if (threadIdx.x == 0) work.claims = 0;
  __syncthreads();
  for (uint32_t sequence = threadIdx.x; sequence < job.sequences; sequence += blockDim.x) {
    const Span span = job.SpanOf<kGuess>(sequence);
    const uint32_t nth = place - (job.WindowOf(span.first_row) + sequence);
    // Only offsets that fall, which are a fault, can give a place two claims.
    if (nth < job.WindowOf(span.end) - job.WindowOf(span.start) &&
        atomicAdd(&work.claims, 1) == 0) {
      work.span = span;
      work.entry = job.WindowOf(span.start) + nth;
    }
  }
  __syncthreads();
  return work.claims == 1;
}

// Fills `work` and `items`, and says whether there is an entry to make. The whole block calls it.
template <bool kGuess>
__device__ __forceinline__ bool Assign(const CompressJob& job, uint32_t place, bool reports,
                                       Assignment& work, Item* items) {
  if (!Claim<kGuess>(job, place, work)) return false;
  const Span span = work.span;
  const uint32_t entry = work.entry;
  Found lost{0};
  for (uint32_t i = threadIdx.x; i < cuda::RoundUp(job.items(), kSegmentItems); i += blockDim.x) {
    if (const Found found = job.FindItem<kGuess>(span, entry, i, items[i]); found.is_bad()) {
      lost = found;
    }
  }
  // The last thread is the least likely to have waited for an item's page already.
  if (threadIdx.x == blockDim.x - 1) {
    Found target = job.FindEntry<kGuess>(span, entry);
    if (target.is_row && !job.shaping.Covers(job.RopePosition(entry))) {
      target = {job.RopePosition(entry), false, Problem::kPosition};
    }
    if (target.is_bad() && reports) job.coding.faults.BadIndex(target.index);
    work.slot = target.is_row ? target.index : -1;
    if (target.is_row) work.SetAddress(job.EntryAddress(target.index));
  }
  if (__syncthreads_or(lost.is_bad()) == 0) return work.slot >= 0;
  if (lost.is_bad() && work.slot >= 0 && reports) job.coding.faults.BadIndex(lost.index);
  return false;
}

// Whether the indices still give a guessed assignment of one segment. One warp calls it, and
// the answer is yes only if it is for every lane.
__device__ __forceinline__ bool StillHolds(const CompressJob& job, const Assignment& work,
                                           const Item* items) {
  const uint32_t index = min(threadIdx.x % 32, job.items() - 1);
  Item item{};
  const bool same_span = job.SpanOf(work.span.sequence).Equals(work.span);
  const Found target = job.FindEntry(work.span, work.entry);
  job.FindItem(work.span, work.entry, index, item);
  return same_span && target.is_row && target.index == work.slot && item.kv == items[index].kv;
}

}  // namespace kvcache::internal
