#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>

#include "cuda/launch.h"

namespace kvcache::cuda {

inline constexpr unsigned kFullWarp = 0xFFFFFFFF;

__device__ __forceinline__ void ReleaseNextKernel([[maybe_unused]] Release release) {
#if __CUDA_ARCH__ >= 900
  if (release == Release::kEarly) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Every kernel takes a Release as its last parameter, and calls this with it before any store, and
// any load but a guess. From sm_90 our kernels are launched with PDL, so one may start while the
// kernel before it still runs, and waits here for its results. Releasing the next kernel only
// afterwards keeps that one from overlapping anything but this one.
__device__ __forceinline__ void AwaitPreviousKernel(Release release) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  ReleaseNextKernel(release);
}

// Whether this device's build of the kernel has the wait above, and clusters. A new card that runs
// older PTX does not, so its compute capability is not the answer.
template <auto kKernel>
bool IsHopperCode() {
  static std::array<std::atomic<int>, 64> ptx_versions{};
  int device = 0;
  if (cudaGetDevice(&device) != cudaSuccess || device >= static_cast<int>(ptx_versions.size())) {
    return false;
  }
  int version = ptx_versions[device].load(std::memory_order_relaxed);
  if (version == 0) {
    cudaFuncAttributes attributes{};
    if (cudaFuncGetAttributes(&attributes, kKernel) != cudaSuccess) return false;
    version = attributes.ptxVersion;
    ptx_versions[device].store(version, std::memory_order_relaxed);
  }
  return version >= 90;
}

// A multiprocessor must drain to move the line between its shared memory and L1. So a kernel that
// is to overlap one with much shared memory asks for the same. It steers speed alone.
template <auto kKernel>
void PreferSharedMemory(bool prefer) {
  cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                       prefer ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault);
}

// Returns a cudaError_t.
template <auto kKernel, class Arguments>
int Launch(const Shape& shape, Queue queue, const Arguments& arguments) {
  if (shape.shared_bytes > 48 * 1024) {
    const cudaError_t error = cudaFuncSetAttribute(
        kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shape.shared_bytes));
    if (error != cudaSuccess) return error;
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {shape.cluster_blocks, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(shape.blocks.x, shape.blocks.y, shape.blocks.z);
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = queue.stream;
  config.attrs = attributes.data();
  if (IsHopperCode<kKernel>()) config.numAttrs = shape.cluster_blocks > 1 ? 2 : 1;
  return cudaLaunchKernelEx(&config, kKernel, arguments, queue.release);
}

}  // namespace kvcache::cuda
