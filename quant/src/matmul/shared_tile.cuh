#pragma once

// 128 decoded rows of a in shared memory, and their product with the rows of b in registers. Code
// for sm_90a uses Hopper's asynchronous warpgroup instruction, and the rest the m16n8k16 one.

#include "matmul/fragments.cuh"

namespace kvcache::internal {

inline constexpr int kTileGroups = 16;  // Of 8 rows.

// One word of every run. The last axis is an 8 x 8 matrix of fp16, as both instructions read it.
struct SharedTile {
  uint32_t matrices[4][kTileGroups][32];

  __device__ __forceinline__ void Put(uint32_t group, const codec::Words<4>& pairs) {
#pragma unroll
    for (int i = 0; i < 4; ++i) matrices[i][group][threadIdx.x % 32] = pairs.word[i];
  }
};

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// 64 rows of b, across four warps, by 128 of a by 16 values.
template <int kRow, int kPair>
__device__ __forceinline__ void WarpgroupMma(Sums (&sums)[kTileGroups], const QuadRows& b,
                                             const SharedTile& a) {
  // In 16-byte units: the address, the step along k, and the step to the next eight rows.
  const uint64_t descriptor = SharedAddress(a.matrices[kPair]) / 16 |
                              uint64_t{sizeof(a.matrices[0]) / 16} << 16 |
                              uint64_t{sizeof(a.matrices[0][0]) / 16} << 32;
  const codec::Words<4> fragment = b.Fragment(kRow, kPair);
#define KVCACHE_SUMS(group)                                           \
  "+f"(sums[group].at[2 * kRow]), "+f"(sums[group].at[2 * kRow + 1]), \
      "+f"(sums[group].at[2 * kRow + 2]), "+f"(sums[group].at[2 * kRow + 3])
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63 "
      "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
      : KVCACHE_SUMS(0), KVCACHE_SUMS(1), KVCACHE_SUMS(2), KVCACHE_SUMS(3), KVCACHE_SUMS(4),
        KVCACHE_SUMS(5), KVCACHE_SUMS(6), KVCACHE_SUMS(7), KVCACHE_SUMS(8), KVCACHE_SUMS(9),
        KVCACHE_SUMS(10), KVCACHE_SUMS(11), KVCACHE_SUMS(12), KVCACHE_SUMS(13), KVCACHE_SUMS(14),
        KVCACHE_SUMS(15)
      : "r"(fragment.word[0]), "r"(fragment.word[1]), "r"(fragment.word[2]), "r"(fragment.word[3]),
        "l"(descriptor));
#undef KVCACHE_SUMS
}

// Starts this product, and waits for the one before it.
__device__ __forceinline__ void AddProduct(Sums (&sums)[kTileGroups], QuadRows b,
                                           const SharedTile& a) {
  // Or the compiler would move the decoding of b past the fence.
#pragma unroll
  for (int i = 0; i < 4 * kRowsPerQuad; ++i) asm volatile("" : "+r"(b.rows[i / 4].word[i % 4]));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  WarpgroupMma<0, 0>(sums, b, a);
  WarpgroupMma<2, 0>(sums, b, a);
  WarpgroupMma<0, 2>(sums, b, a);
  WarpgroupMma<2, 2>(sums, b, a);
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
}

__device__ __forceinline__ void FinishProducts(Sums (&sums)[kTileGroups]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < kTileGroups * 8; ++i) asm volatile("" : "+f"(sums[i / 8].at[i % 8]));
}

// Makes every thread's Put visible to the products after it.
__device__ __forceinline__ void PublishTiles() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}

#else

__device__ __forceinline__ void AddProduct(Sums (&sums)[kTileGroups], const QuadRows& b,
                                           const SharedTile& a) {
#pragma unroll
  for (int group = 0; group < kTileGroups; ++group) {
    codec::Words<4> pairs;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs.word[0]), "=r"(pairs.word[1]), "=r"(pairs.word[2]),
                   "=r"(pairs.word[3])
                 : "r"(SharedAddress(&a.matrices[threadIdx.x % 32 / 8][group][threadIdx.x % 8 * 4]))
                 : "memory");
    sums[group].Add(b, pairs);
  }
}

__device__ __forceinline__ void FinishProducts(Sums (& /*sums*/)[kTileGroups]) {}
__device__ __forceinline__ void PublishTiles() { __syncthreads(); }

#endif

}  // namespace kvcache::internal
