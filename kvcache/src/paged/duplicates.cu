#include "cuda/launch.cuh"
#include "paged/duplicates.h"

namespace kvcache::internal {
namespace {

constexpr uint32_t kThreads = 1024;
constexpr uint32_t kWords = 8192;
constexpr uint32_t kSlotsPerBlock = kWords * 32;

// Each block reads every slot, and marks those of its own range in shared memory: no workspace.
__global__ void DuplicateKernel(const __grid_constant__ DuplicateSearch search,
                                cuda::Release release) {
  __shared__ uint32_t seen[kWords];
  for (uint32_t i = threadIdx.x; i < kWords; i += kThreads) seen[i] = 0;
  __syncthreads();
  cuda::AwaitPreviousKernel(release);
  const uint32_t tokens = search.grid.rows / search.grid.heads.divisor();
  for (uint32_t token = threadIdx.x; token < tokens; token += kThreads) {
    const auto slot = static_cast<uint64_t>(search.SlotOf(token));
    if (slot >= search.slot_limit || slot / kSlotsPerBlock != blockIdx.x) continue;
    const uint32_t bit = 1U << (slot % 32);
    if ((atomicOr(&seen[slot / 32 % kWords], bit) & bit) != 0) search.faults.DuplicateSlot();
  }
}

}  // namespace

int LaunchDuplicateSearch(const DuplicateSearch& search, cuda::Queue queue) {
  return cuda::Launch<DuplicateKernel>({{search.slot_limit / kSlotsPerBlock + 1}, kThreads}, queue,
                                       search);
}

}  // namespace kvcache::internal
