#include <cuda_bf16.h>

#include "support/kernels.h"

namespace kvcache::test {
namespace {

template <Format kFormat>
__global__ void ReadKernel(PageView pages, float static_scale, float* out) {
  const size_t row = size_t{blockIdx.x} * gridDim.y + blockIdx.y;
  pages.Read8<kFormat>(int64_t{blockIdx.x} - 1, blockIdx.y, 8 * threadIdx.x,
                       out + 8 * (row * blockDim.x + threadIdx.x), static_scale);
}

// A warp for each result.
__global__ void MultiplyKernel(const float* a, const float* b, int k, uint16_t* out) {
  double sum = 0;
  for (size_t i = threadIdx.x; i < k; i += 32) {
    sum += double{a[size_t{blockIdx.x} * k + i]} * b[size_t{blockIdx.y} * k + i];
  }
  for (int distance = 1; distance < 32; distance *= 2) {
    sum += __shfl_xor_sync(0xFFFFFFFF, sum, distance);
  }
  if (threadIdx.x == 0) {
    out[size_t{blockIdx.x} * gridDim.y + blockIdx.y] = __bfloat16_as_ushort(__double2bfloat16(sum));
  }
}

__device__ void Dawdle() {
  const int64_t start = clock64();
  while (clock64() - start < 100000) {
  }
}

__global__ void SpinKernel() { Dawdle(); }

__global__ void CopyLateKernel(char* to, const char* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  Dawdle();
  for (int i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
}

__global__ void CountStaleKernel(const volatile uint32_t* words, int count, int64_t stride,
                                 uint32_t expected, int* stale) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count && words[i * stride] != expected) atomicAdd(stale, 1);
}

}  // namespace

void CountStale(const void* words, int count, int64_t stride, uint32_t expected, int* stale,
                Stream stream) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3((count + 127) / 128), dim3(128), 0, stream, &early, 1};
  cudaLaunchKernelEx(&config, CountStaleKernel, static_cast<const volatile uint32_t*>(words), count,
                     stride, expected, stale);
}

void CopyLate(void* to, const void* from, int bytes, Stream stream) {
  CopyLateKernel<<<1, 256, 0, stream>>>(static_cast<char*>(to), static_cast<const char*>(from),
                                        bytes);
}

void Spin(Stream stream) { SpinKernel<<<1, 1, 0, stream>>>(); }

void ReadInPlace(Format format, PageView pages, int heads, int dim, float static_scale,
                 float* out) {
  VisitFormat(format, [&]<Format kFormat>(FormatSpec<kFormat>) {
    ReadKernel<kFormat><<<dim3(pages.slots + 2, heads), dim / 8>>>(pages, static_scale, out);
  });
}

void MultiplyInFloat64(const float* a, const float* b, int m, int n, int k, uint16_t* out) {
  MultiplyKernel<<<dim3(m, n), 32>>>(a, b, k, out);
}

}  // namespace kvcache::test
