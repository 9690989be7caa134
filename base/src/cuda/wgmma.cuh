#pragma once

// Hopper's warpgroup matrix products, with fp32 sums, and in bf16 unless stated. Only sm_90a code
// has them.
//
// Lane 4g + t of warp w has rows 16w + g and 16w + g + 8 of a product. Its sum 4n + 2y + x is in
// the y-th of those rows, and in column 8n + 2t + x. A left operand in registers has, for the same
// two rows in turn, columns 2t and 2t + 1, and then 2t + 8 and 2t + 9.

#include "cuda/launch.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define KVCACHE_HAS_WGMMA 1
#else
#define KVCACHE_HAS_WGMMA 0
#endif

namespace kvcache::cuda {

inline constexpr uint32_t kWarpgroup = 128;

// The launch bound of a kernel that is empty without wgmma. It tells the host which code a card
// has loaded: a Hopper card may run plain sm_90 code too.
constexpr uint32_t WgmmaBound(uint32_t threads) { return KVCACHE_HAS_WGMMA ? threads : 32; }

template <auto kKernel>
bool IsWgmmaCode() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, kKernel) == cudaSuccess &&
         attributes.maxThreadsPerBlock > 32;
}

// An operand in shared memory is panels of 64 rows by 64 values, each aligned to 1,024 bytes.
inline constexpr uint32_t kPanelBytes = 64 * 128;

// Where 16 bytes of a row are in its panel, under the 128-byte swizzle.
__device__ __forceinline__ uint32_t InPanel(uint32_t row, uint32_t chunk) {
  return row * 128 + (chunk ^ (row % 8)) * 16;
}

// wgmma's descriptor of panels that start at an address in shared memory.
struct Panels {
  uint64_t descriptor;

  __device__ __forceinline__ static Panels At(uint32_t address) {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kEightRows = uint64_t{8 * 128 / 16} << 32;
    return {kSwizzle128 | kEightRows | (kPanelBytes / 16) << 16 | address / 16};
  }
  // Columns [16i, 16i + 16), counted through the panels.
  __device__ __forceinline__ uint64_t Columns(uint32_t i) const {
    return descriptor + (i / 4 * kPanelBytes + i % 4 * 32) / 16;
  }
  // Rows [16i, 16i + 16) of the panels from that one on.
  __device__ __forceinline__ uint64_t Rows(uint32_t i, uint32_t panel) const {
    return descriptor + (panel * kPanelBytes + i * 16 * 128) / 16;
  }
};

// By each thread that wrote an operand to shared memory, before the barrier that hands it over.
__device__ __forceinline__ void PublishToWgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Keeps the compiler from moving a use of these registers across this point.
template <int kCount>
__device__ __forceinline__ void Pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}
template <int kCount>
__device__ __forceinline__ void Pin(uint32_t (&pairs)[kCount]) {
#pragma unroll
  for (uint32_t& pair : pairs) asm volatile("" : "+r"(pair)::"memory");
}

// All four warps call these two. In between they may do work that leaves the operands alone.
template <int kCount, class Issue>
__device__ __forceinline__ void StartWgmma(float (&sums)[kCount], const Issue& issue) {
  Pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kCount>
__device__ __forceinline__ void AwaitWgmma(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  Pin(sums);
}

template <int kCount, class Issue>
__device__ __forceinline__ void RunWgmma(float (&sums)[kCount], const Issue& issue) {
  StartWgmma(sums, issue);
  AwaitWgmma(sums);
}

#define KVCACHE_SUMS_4(as, i) as(sums[i]), as(sums[(i) + 1]), as(sums[(i) + 2]), as(sums[(i) + 3])
#define KVCACHE_SUMS_16(as, i)                                                     \
  KVCACHE_SUMS_4(as, i), KVCACHE_SUMS_4(as, (i) + 4), KVCACHE_SUMS_4(as, (i) + 8), \
      KVCACHE_SUMS_4(as, (i) + 12)
#define KVCACHE_SUMS_32(i) KVCACHE_SUMS_16("+f", i), KVCACHE_SUMS_16("+f", (i) + 16)
#define KVCACHE_FIRST_32                                                   \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

// sums[64, 64] = left[64, 16] @ right[64, 16].T, plus what they held if `add`.
__device__ __forceinline__ void DotRows(float (&sums)[32], uint64_t left, uint64_t right,
                                        bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %34, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" KVCACHE_FIRST_32
      "}, %32, %33, add, 1, 1, 0, 0; }"
      : KVCACHE_SUMS_32(0)
      : "l"(left), "l"(right), "r"(static_cast<int>(add)));
}

// The same in fp16, with `left` in four registers.
__device__ __forceinline__ void DotFp16Rows(float (&sums)[32], const uint32_t* left, uint64_t right,
                                            bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %37, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" KVCACHE_FIRST_32
      "}, {%32, %33, %34, %35}, %36, add, 1, 1, 0; }"
      : KVCACHE_SUMS_32(0)
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right),
        "r"(static_cast<int>(add)));
}

// sums[64, 128] += weights[64, 16] @ rows[16, 128].
__device__ __forceinline__ void AddWeightedRows(float* sums, const uint32_t* weights,
                                                uint64_t rows) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" KVCACHE_FIRST_32
               ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
               "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
               "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
               : KVCACHE_SUMS_32(0), KVCACHE_SUMS_32(32)
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(rows));
}

#undef KVCACHE_FIRST_32
#undef KVCACHE_SUMS_32
#undef KVCACHE_SUMS_16
#undef KVCACHE_SUMS_4

}  // namespace kvcache::cuda
