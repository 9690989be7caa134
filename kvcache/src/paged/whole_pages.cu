#include "cuda/launch.cuh"
#include "paged/whole_pages.h"

namespace kvcache::internal {
namespace {

constexpr uint32_t kThreads = 192;
constexpr uint32_t kVectorsPerThread = 8;
constexpr uint32_t kVectorBytes = sizeof(uint4);
constexpr uint32_t kTileBytes = kThreads * kVectorsPerThread * kVectorBytes;

// The grid is pages by layers by tiles of a page.
__global__ void __launch_bounds__(kThreads) PageCopyKernel(const __grid_constant__ PageCopy copy) {
  cuda::AwaitPreviousKernel();
  const Found to = copy.to.Find(blockIdx.x);
  const Found from = copy.clear ? to : copy.from.Find(blockIdx.x);
  if (!to.is_row || !from.is_row) {
    if ((to.is_bad() || from.is_bad()) && threadIdx.x + blockIdx.y + blockIdx.z == 0) {
      copy.faults.BadIndex(to.is_bad() ? to.index : from.index);
    }
    return;
  }
  const uint32_t first = blockIdx.z * kTileBytes + threadIdx.x * kVectorBytes;
  uint4 held[kVectorsPerThread]{};
#pragma unroll
  for (uint32_t i = 0; i < kVectorsPerThread; ++i) {
    const uint32_t at = first + i * kThreads * kVectorBytes;
    if (!copy.clear && at < copy.page_bytes) {
      held[i] = codec::Load<uint4>(copy.from.At(blockIdx.y, from.index) + at);
    }
  }
#pragma unroll
  for (uint32_t i = 0; i < kVectorsPerThread; ++i) {
    const uint32_t at = first + i * kThreads * kVectorBytes;
    if (at < copy.page_bytes) codec::Store(copy.to.At(blockIdx.y, to.index) + at, held[i]);
  }
}

}  // namespace

int LaunchPageCopy(const PageCopy& copy, Stream stream) {
  const dim3 blocks(copy.count, copy.layers, cuda::CeilDiv(copy.page_bytes, kTileBytes));
  return cuda::Launch<PageCopyKernel>({blocks, kThreads}, stream, copy);
}

}  // namespace kvcache::internal
