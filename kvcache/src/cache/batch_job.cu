#include "cache/batch_job.h"
#include "cuda/launch.cuh"

namespace kvcache::internal {
namespace {

constexpr int kThreads = 128;

// The grid is places of the batch by groups.
__global__ void __launch_bounds__(kThreads) BatchKernel(const __grid_constant__ BatchJob job) {
  cuda::AwaitPreviousKernel();
  const BatchPlace place(job, blockIdx.x, blockIdx.y, threadIdx.x, kThreads);
  place.Update();
  __syncthreads();
  place.Emit();
}

}  // namespace

int LaunchBatchJob(const BatchJob& job, Stream stream) {
  return cuda::Launch<BatchKernel>({dim3(job.touched, job.group_count), kThreads}, stream, job);
}

}  // namespace kvcache::internal
