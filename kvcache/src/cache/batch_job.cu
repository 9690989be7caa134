#include <algorithm>

#include "cache/batch_job.h"
#include "cuda/launch.cuh"

namespace kvcache::internal {
namespace {

constexpr int kThreads = 128;

// A clear is shared by enough blocks to fill the device, and no more: each reads its description
// from the host.
constexpr uint32_t kClearingBlocks = 2048;
constexpr uint32_t kMostShares = 64;
constexpr uint32_t kTileBytes = kThreads * 8 * sizeof(uint4);

struct BatchArguments {
  BatchJob job;
  codec::Divider groups;
  codec::Divider shares;
};

__device__ __forceinline__ void ClearShare(const StagedClear clear, uint32_t share,
                                           uint32_t shares) {
  const uint32_t tiles = cuda::CeilDiv(clear.page_bytes, kTileBytes);
  for (uint32_t item = share; item < tiles * clear.layers; item += shares) {
    char* page = clear.page + item / tiles * clear.layer_stride;
    const uint32_t first = item % tiles * kTileBytes;
    const uint32_t end = min(first + kTileBytes, clear.page_bytes);
    for (uint32_t at = first + threadIdx.x * sizeof(uint4); at < end;
         at += kThreads * sizeof(uint4)) {
      codec::Store(page + at, uint4{});
    }
  }
}

// A block for each place of the batch in each group, and then the clears' shares.
__global__ void __launch_bounds__(kThreads)
    BatchKernel(const __grid_constant__ BatchArguments arguments, cuda::Release release) {
  const auto& [job, groups, shares] = arguments;
  cuda::AwaitPreviousKernel(release);
  const uint32_t places = job.touched * job.group_count;
  if (blockIdx.x >= places) {
    const auto [clear, share] = shares.Divide(blockIdx.x - places);
    __shared__ StagedClear staged;  // Or every warp would cross PCIe for it.
    if (threadIdx.x == 0) staged = job.clears[clear];
    __syncthreads();
    return ClearShare(staged, share, shares.divisor());
  }
  const auto [i, group] = groups.Divide(blockIdx.x);
  const BatchPlace place(job, i, group, threadIdx.x, kThreads);
  place.Update();
  __syncthreads();
  place.Emit();
}

}  // namespace

int LaunchBatchJob(const BatchJob& job, cuda::Queue queue) {
  uint32_t most_tiles = 1;
  for (int32_t i = 0; i < job.clear_count; ++i) {
    const StagedClear& clear = job.clears[i];
    most_tiles = std::max(most_tiles, cuda::CeilDiv(clear.page_bytes, kTileBytes) * clear.layers);
  }
  const uint32_t shares = std::min(
      {most_tiles, kMostShares, cuda::CeilDiv(kClearingBlocks, std::max(job.clear_count, 1))});
  const uint32_t blocks = job.touched * job.group_count + job.clear_count * shares;
  return cuda::Launch<BatchKernel>(
      {{blocks}, kThreads}, queue,
      BatchArguments{job, codec::Divider(job.group_count), codec::Divider(shares)});
}

}  // namespace kvcache::internal
