#pragma once

#include "cuda/launch.cuh"

namespace kvcache::internal::attention {

// Keeps a value in a register. The compiler would rather work it out again in the inner loop, from
// constant memory, and with so few warps to a scheduler nothing hides that latency.
__device__ __forceinline__ uint32_t Pinned(uint32_t value) {
  return __shfl_sync(cuda::kFullWarp, value, threadIdx.x % 32);
}
// The same for one that all lanes share, so that a branch on it is known not to diverge.
template <class T>
__device__ __forceinline__ T Uniform(T value) {
  return __shfl_sync(cuda::kFullWarp, value, 0);
}

}  // namespace kvcache::internal::attention
