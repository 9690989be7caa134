#pragma once

// Pools an entry's items into a row in shared memory. A thread takes four channels at a time.

#include <cooperative_groups.h>

#include "compress/job.h"
#include "compress/pool.h"
#include "cuda/launch.cuh"

namespace kvcache::internal {

inline constexpr int kQuad = 4;

template <class Visitor>
__device__ __forceinline__ void VisitFloat(DType dtype, const Visitor& visit) {
  if (dtype == DType::kFp32) {
    visit.template operator()<DType::kFp32>();
  } else if (dtype == DType::kBf16) {
    visit.template operator()<DType::kBf16>();
  } else {
    visit.template operator()<DType::kFp16>();
  }
}

// Inputs are read once, so they stay out of L1 and leave it to the bias. `fill` is for no address.
template <DType kType>
__device__ __forceinline__ auto LoadOnce(const char* row, uint32_t column, uint32_t fill) {
  codec::Words<SizeOf(kType)> words;
  for (uint32_t& word : words.word) word = fill;
  if (row == nullptr) return words;
  uint32_t* w = words.word;
  const char* address = row + column * SizeOf(kType);
  if constexpr (kType == DType::kFp32) {
    asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(address));
  } else {
    asm volatile("ld.global.L1::no_allocate.v2.b32 {%0, %1}, [%2];"
                 : "=r"(w[0]), "=r"(w[1])
                 : "l"(address));
  }
  return words;
}

struct PooledQuad {
  Pooled at[kQuad];
};

// All sixteen loads, and the bias's eight, are in flight before the first use.
template <DType kType>
__device__ __forceinline__ PooledQuad PoolSegment(const CompressJob& job, const Item* items,
                                                  uint32_t first, uint32_t column) {
  constexpr uint32_t kMinusInfinity = kType == DType::kFp32   ? 0xFF800000
                                      : kType == DType::kBf16 ? 0xFF80FF80
                                                              : 0xFC00FC00;
  codec::Words<SizeOf(kType)> packed_values[kSegmentItems];
  codec::Words<SizeOf(kType)> packed_gates[kSegmentItems];
#pragma unroll
  for (int i = 0; i < kSegmentItems; ++i) {
    const Item item = items[first + i];
    packed_gates[i] = LoadOnce<kType>(item.gate, column, kMinusInfinity);
    packed_values[i] = LoadOnce<kType>(item.kv, column, 0);
  }
  float gates[kSegmentItems][kQuad]{};
  if (job.bias.rows.data != nullptr) {
    VisitFloat(job.bias.dtype, [&]<DType kBias>() {
#pragma unroll
      for (int i = 0; i < kSegmentItems; ++i) {
        LoadVector<kBias, kQuad, false>(items[first + i].bias + column * SizeOf(kBias), gates[i]);
      }
    });
  }
  float values[kSegmentItems][kQuad];
#pragma unroll
  for (int i = 0; i < kSegmentItems; ++i) {
    float raw[kQuad];
    codec::Unpack<kType, kQuad, false>(packed_gates[i].word, raw);
    codec::Unpack<kType, kQuad, false>(packed_values[i].word, values[i]);
#pragma unroll
    for (int c = 0; c < kQuad; ++c) gates[i][c] += raw[c];
  }
  PooledQuad quad;
#pragma unroll
  for (int c = 0; c < kQuad; ++c) quad.at[c] = Pooled::Of<kQuad>(&values[0][c], &gates[0][c]);
  return quad;
}

// The first `threads` of one block go through every segment. A barrier must follow.
template <DType kType>
__device__ __forceinline__ void PoolInBlock(const CompressJob& job, const Item* items,
                                            uint32_t threads, float* row) {
  for (uint32_t column = threadIdx.x * kQuad; column < job.coding.dim; column += threads * kQuad) {
    PooledQuad total{};
#pragma unroll 1
    for (uint32_t first = 0; first < job.items(); first += kSegmentItems) {
      const PooledQuad segment = PoolSegment<kType>(job, items, first, column);
#pragma unroll
      for (int c = 0; c < kQuad; ++c)
        total.at[c] = first == 0 ? segment.at[c] : total.at[c].MergedWith(segment.at[c]);
    }
    codec::Store(row + column, float4{total.at[0].Mean(), total.at[1].Mean(), total.at[2].Mean(),
                                      total.at[3].Mean()});
  }
}

// One multiprocessor would take longer over a long window than all the rest of a decode step. So
// the blocks of a cluster share out the channels, and their threads the segments. The row ends up
// in the first block.
inline constexpr uint32_t kClusterBlocks = 8;

template <DType kType>
__device__ __forceinline__ void PoolInCluster([[maybe_unused]] const CompressJob& job,
                                              [[maybe_unused]] const Item* items,
                                              [[maybe_unused]] float* row,
                                              [[maybe_unused]] Pooled* segments) {
#if __CUDA_ARCH__ >= 900
  const cooperative_groups::cluster_group cluster = cooperative_groups::this_cluster();
  // A block's memory may be written only once it is known to have started.
  auto started = cluster.barrier_arrive();
  const uint32_t channels = job.coding.dim / kClusterBlocks;
  const uint32_t first_column = cluster.block_rank() * channels;
  const uint32_t count = cuda::CeilDiv(job.items(), kSegmentItems);
#pragma unroll 1
  for (uint32_t at = threadIdx.x * kQuad; at < count * channels; at += blockDim.x * kQuad) {
    const PooledQuad quad =
        PoolSegment<kType>(job, items, at / channels * kSegmentItems, first_column + at % channels);
#pragma unroll
    for (int c = 0; c < kQuad; ++c) segments[at + c] = quad.at[c];
  }
  __syncthreads();
  cluster.barrier_wait(std::move(started));
  for (uint32_t channel = threadIdx.x; channel < channels; channel += blockDim.x) {
    Pooled total = segments[channel];
#pragma unroll 5
    for (uint32_t i = 1; i < count; ++i) total = total.MergedWith(segments[i * channels + channel]);
    cluster.map_shared_rank(row, 0)[first_column + channel] = total.Mean();
  }
  cluster.sync();
#endif
}

}  // namespace kvcache::internal
