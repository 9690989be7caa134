#include "attention/merge.h"
#include "cuda/launch.cuh"

namespace kvcache::internal::attention {
namespace {

constexpr uint32_t kThreads = 256;

// A thread for each 8 values.
__global__ void __launch_bounds__(kThreads)
    MergeKernel(const __grid_constant__ MergeJob job, cuda::Release release) {
  const uint32_t pieces = job.out.dim / codec::kPieceValues;
  const uint32_t rows = kThreads / pieces;
  const uint32_t row = blockIdx.x * rows + threadIdx.x / pieces;
  cuda::AwaitPreviousKernel(release);
  if (threadIdx.x < rows * pieces && row < job.grid.rows) {
    job.MergePiece(row, threadIdx.x % pieces * codec::kPieceValues);
  }
}

}  // namespace

int LaunchMerge(const MergeJob& job, cuda::Queue queue) {
  const uint32_t rows = kThreads / (job.out.dim / codec::kPieceValues);
  return cuda::Launch<MergeKernel>({{cuda::CeilDiv(job.grid.rows, rows)}, kThreads}, queue, job);
}

}  // namespace kvcache::internal::attention
