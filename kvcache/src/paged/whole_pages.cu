#include "cuda/launch.cuh"
#include "paged/whole_pages.h"

namespace kvcache::internal {
namespace {

constexpr uint32_t kThreads = 192;
constexpr uint32_t kVectorsPerThread = 8;
constexpr uint32_t kVectorBytes = sizeof(uint4);
constexpr uint32_t kTileBytes = kThreads * kVectorsPerThread * kVectorBytes;

// These keep the bus full. More would only wait for it, on multiprocessors that the model needs.
constexpr uint32_t kBlocksForHost = 32;

__device__ __forceinline__ void CopyTile(const PageCopy& copy, uint32_t page, uint32_t layer,
                                         uint32_t tile) {
  const Found to = copy.to.Find(page);
  const Found from = copy.clear ? to : copy.from.Find(page);
  if (!to.is_row || !from.is_row) {
    if ((to.is_bad() || from.is_bad()) && threadIdx.x + layer + tile == 0) {
      copy.faults.BadIndex(to.is_bad() ? to.index : from.index);
    }
    return;
  }
  const uint32_t first = tile * kTileBytes + threadIdx.x * kVectorBytes;
  uint4 held[kVectorsPerThread]{};
#pragma unroll
  for (uint32_t i = 0; i < kVectorsPerThread; ++i) {
    const uint32_t at = first + i * kThreads * kVectorBytes;
    if (!copy.clear && at < copy.page_bytes) {
      held[i] = codec::Load<uint4>(copy.from.At(layer, from.index) + at);
    }
  }
#pragma unroll
  for (uint32_t i = 0; i < kVectorsPerThread; ++i) {
    const uint32_t at = first + i * kThreads * kVectorBytes;
    if (at < copy.page_bytes) codec::Store(copy.to.At(layer, to.index) + at, held[i]);
  }
}

// The grid is pages by layers by tiles of a page.
__global__ void __launch_bounds__(kThreads)
    PageCopyKernel(const __grid_constant__ PageCopy copy, cuda::Release release) {
  cuda::AwaitPreviousKernel(release);
  CopyTile(copy, blockIdx.x, blockIdx.y, blockIdx.z);
}

__global__ void __launch_bounds__(kThreads)
    HostCopyKernel(const __grid_constant__ PageCopy copy, cuda::Release release) {
  cuda::AwaitPreviousKernel(release);
  const uint32_t tiles = cuda::CeilDiv(copy.page_bytes, kTileBytes);
  const uint64_t per_page = uint64_t{tiles} * copy.layers;
  for (uint64_t item = blockIdx.x; item < per_page * copy.count; item += gridDim.x) {
    const auto in_page = static_cast<uint32_t>(item % per_page);
    CopyTile(copy, static_cast<uint32_t>(item / per_page), in_page / tiles, in_page % tiles);
  }
}

}  // namespace

int LaunchPageCopy(const PageCopy& copy, cuda::Queue queue) {
  if (copy.with_host)
    return cuda::Launch<HostCopyKernel>({{kBlocksForHost}, kThreads}, queue, copy);
  const cuda::Blocks blocks{copy.count, copy.layers, cuda::CeilDiv(copy.page_bytes, kTileBytes)};
  return cuda::Launch<PageCopyKernel>({blocks, kThreads}, queue, copy);
}

}  // namespace kvcache::internal
