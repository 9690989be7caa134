#pragma once

#define KVCACHE_API __attribute__((visibility("default")))

// Marks code that the CPU back end and the kernels share.
#if defined(__CUDACC__)
#define KVCACHE_HD __host__ __device__ __forceinline__
#else
#define KVCACHE_HD inline
#endif

#if defined(__CUDA_ARCH__)
#define KVCACHE_UNROLL _Pragma("unroll")
#else
#define KVCACHE_UNROLL
#endif
