#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>

#include "kvcache/quant/tensor.h"

namespace kvcache::cuda {

inline constexpr unsigned kFullWarp = 0xFFFFFFFF;

// Every kernel calls this before any store, and any load but a guess. From sm_90 a kernel is
// launched while the one before it still runs, and waits here for its results. Releasing the next
// kernel only afterwards keeps that one from overlapping anything but this one.
__device__ __forceinline__ void AwaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// For a kernel that only its thread count limits. It steers speed alone, so an error is left for
// the launch to report.
inline uint32_t BlocksInWave(uint32_t threads) {
  int device = 0;
  int multiprocessors = 1;
  int resident_threads = 2048;
  if (cudaGetDevice(&device) == cudaSuccess) {
    cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
    cudaDeviceGetAttribute(&resident_threads, cudaDevAttrMaxThreadsPerMultiProcessor, device);
  }
  return multiprocessors * (resident_threads / threads);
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

struct Shape {
  dim3 blocks;
  unsigned threads;
  unsigned shared_bytes = 0;
  unsigned cluster_blocks = 1;  // Along x. More than 1 needs IsHopperCode.
};

// Returns a cudaError_t.
template <auto kKernel, class Arguments>
int Launch(const Shape& shape, Stream stream, const Arguments& arguments) {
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
  config.gridDim = shape.blocks;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = attributes.data();
  if (IsHopperCode<kKernel>()) config.numAttrs = shape.cluster_blocks > 1 ? 2 : 1;
  return cudaLaunchKernelEx(&config, kKernel, arguments);
}

__host__ __device__ constexpr uint32_t CeilDiv(uint32_t a, uint32_t b) { return (a + b - 1) / b; }
__host__ __device__ constexpr uint32_t RoundUp(uint32_t a, uint32_t b) { return CeilDiv(a, b) * b; }

}  // namespace kvcache::cuda
