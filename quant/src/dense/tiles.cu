#include "cuda/launch.cuh"
#include "dense/tiles.h"

namespace kvcache::internal {
namespace {

constexpr uint32_t kThreads = 256;

__global__ void RetileKernel(const __grid_constant__ RetileJob job, cuda::Release release) {
  cuda::AwaitPreviousKernel(release);
  const uint32_t run = blockIdx.x * kThreads + threadIdx.x;
  if (run < job.runs) job.MoveRun(run);
}

}  // namespace

int LaunchRetile(const RetileJob& job, cuda::Queue queue) {
  return cuda::Launch<RetileKernel>({{cuda::CeilDiv(job.runs, kThreads)}, kThreads}, queue, job);
}

}  // namespace kvcache::internal
