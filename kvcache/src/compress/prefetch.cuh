#pragma once

// Loads that start early, so that no later stage waits for memory.

#include "compress/choice.h"

namespace kvcache::internal {

// 16 bytes to shared memory, past L1.
__device__ __forceinline__ void CopyAsync(void* to, const char* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(to))),
               "l"(from)
               : "memory");
}

// The thread's own. A barrier then shows them to the rest.
__device__ __forceinline__ void AwaitAsyncCopies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// The norm's weights and one position's cosines and sines, copied while the block pools.
class SharedTables {
 public:
  __device__ __forceinline__ SharedTables(float* memory, uint32_t dim)
      : memory_(reinterpret_cast<char*>(memory)), dim_(dim) {}

  // The block's first `threads` call this.
  __device__ __forceinline__ void Start(const Shaping& shaping, int64_t position,
                                        uint32_t threads) const {
    const auto copy = [threads](char* to, const char* from, uint32_t bytes) {
#pragma unroll 1
      for (uint32_t at = threadIdx.x * 16; at < bytes; at += threads * 16) {
        CopyAsync(to + at, from + at);
      }
    };
    if (shaping.has_norm()) copy(weight(), shaping.weight, dim_ * SizeOf(shaping.weight_dtype));
    if (!shaping.has_rope()) return;
    const uint32_t bytes = (dim_ - shaping.rope_start) / 2 * SizeOf(shaping.table_dtype);
    copy(cos(), shaping.cos + position * shaping.table_stride, bytes);
    copy(sin(), shaping.sin + position * shaping.table_stride, bytes);
  }

  // `shaping` on the copies, where the position is 0.
  __device__ __forceinline__ Shaping Of(Shaping shaping) const {
    if (shaping.has_norm()) shaping.weight = weight();
    shaping.cos = cos();
    shaping.sin = sin();
    return shaping;
  }

 private:
  __device__ __forceinline__ char* weight() const { return memory_; }
  __device__ __forceinline__ char* cos() const { return memory_ + 4 * dim_; }
  __device__ __forceinline__ char* sin() const { return memory_ + 6 * dim_; }

  char* memory_;
  uint32_t dim_;
};

// Pulls a guessed entry's rows into L2. The copies are only a way to load without waiting, and
// nothing reads them.
__device__ __forceinline__ void PrefetchEntry(const CompressJob& job, uint32_t entry,
                                              const Item* items) {
  __shared__ uint4 unread[kSegmentItems][kMaxGuessedDim * sizeof(float) / 16];
  if (job.shaping.has_rope() && threadIdx.x < 2) {
    PrefetchToL2((threadIdx.x == 0 ? job.shaping.cos : job.shaping.sin) +
                 job.RopePosition(entry) * job.shaping.table_stride);
  }
  const uint32_t at = threadIdx.x / 2 * 32;
  for (uint32_t i = 0; i < job.items() && at < job.half_bytes(); ++i) {
    if (items[i].kv != nullptr) {
      CopyAsync(&unread[i][threadIdx.x], (threadIdx.x % 2 == 0 ? items[i].kv : items[i].gate) + at);
    }
  }
}

}  // namespace kvcache::internal
