#include <algorithm>

#include "cache/branch_job.h"
#include "cuda/launch.cuh"

namespace kvcache::internal {
namespace {

constexpr int kThreads = 256;
// Each block reads its moves from the host, so there are no more than fill the device.
constexpr uint32_t kWantedBlocks = 2048;

// The grid is branches by planes by shares of a plane's items.
__global__ void __launch_bounds__(kThreads)
    BranchKernel(const __grid_constant__ BranchJob job, cuda::Release release) {
  cuda::AwaitPreviousKernel(release);
  const BranchPlane plane = job.planes[blockIdx.y];
  if (int64_t{blockIdx.z} * kThreads >= plane.items) return;
  __shared__ int32_t ends[2];
  __shared__ PlacedMove moves[kMaxBranchMoves];
  if (threadIdx.x < 2) ends[threadIdx.x] = job.offsets[blockIdx.x + threadIdx.x];
  __syncthreads();
  const int32_t count = ends[1] - ends[0];
  if (const auto move = static_cast<int32_t>(threadIdx.x); move < count)
    moves[move] = PlaceMove(job, plane, ends[0] + move);
  __syncthreads();
  for (int64_t item = blockIdx.z * kThreads + threadIdx.x; item < plane.items;
       item += gridDim.z * kThreads) {
    MoveItem(plane, item, moves, count);
  }
}

}  // namespace

int LaunchBranchJob(const BranchJob& job, cuda::Queue queue) {
  const auto shares = static_cast<uint32_t>(
      std::min<int64_t>((job.most_items + kThreads - 1) / kThreads,
                        cuda::CeilDiv(kWantedBlocks, job.branches * job.plane_count)));
  const cuda::Blocks blocks{static_cast<uint32_t>(job.branches),
                            static_cast<uint32_t>(job.plane_count), shares};
  return cuda::Launch<BranchKernel>({blocks, kThreads}, queue, job);
}

}  // namespace kvcache::internal
