#pragma once

/// @file
/// Attributes that the other headers use. These macros are not API.

/// Exports a declaration from the shared library.
#define KVCACHE_API __attribute__((visibility("default")))

#if defined(__CUDACC__)
/// Marks an inline function that both host code and CUDA kernels call.
#define KVCACHE_HD __host__ __device__ __forceinline__
#else
/// Marks an inline function that both host code and CUDA kernels call.
#define KVCACHE_HD inline
#endif

#if defined(__CUDA_ARCH__)
/// Unrolls the next loop in device code, and does nothing in host code.
#define KVCACHE_UNROLL _Pragma("unroll")
#else
/// Unrolls the next loop in device code, and does nothing in host code.
#define KVCACHE_UNROLL
#endif
