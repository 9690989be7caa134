#pragma once

// Pools an entry's items into a row in shared memory. A thread takes kChannels channels at a time.

#include <cooperative_groups.h>

#include "compress/choice.h"
#include "cuda/launch.cuh"

namespace kvcache::internal {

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

// Inputs are read once, so they stay out of L1 and leave it to the bias.
template <int kWords>
__device__ __forceinline__ codec::Words<kWords> LoadOnce(const char* address) {
  codec::Words<kWords> words;
  uint32_t* w = words.word;
  if constexpr (kWords == 4) {
    asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(address));
  } else if constexpr (kWords == 2) {
    asm volatile("ld.global.L1::no_allocate.v2.b32 {%0, %1}, [%2];"
                 : "=r"(w[0]), "=r"(w[1])
                 : "l"(address));
  } else {
    asm volatile("ld.global.L1::no_allocate.b32 %0, [%1];" : "=r"(w[0]) : "l"(address));
  }
  return words;
}

template <DType kType, int kChannels>
struct PackedSegment {
  static constexpr int kWords = kChannels * SizeOf(kType) / 4;

  codec::Words<kWords> values[kSegmentItems];
  codec::Words<kWords> gates[kSegmentItems];

  template <bool kAllPresent>
  __device__ __forceinline__ void Load(const Item* items, uint32_t column) {
    constexpr uint32_t kMinusInfinity = kType == DType::kFp32   ? 0xFF800000
                                        : kType == DType::kBf16 ? 0xFF80FF80
                                                                : 0xFC00FC00;
#pragma unroll
    for (int i = 0; i < kSegmentItems; ++i) {
      const Item item = items[i];
      values[i] = {};
      for (uint32_t& word : gates[i].word) word = kMinusInfinity;
      if (!kAllPresent && item.kv == nullptr) continue;
      gates[i] = LoadOnce<kWords>(item.gate + column * SizeOf(kType));
      values[i] = LoadOnce<kWords>(item.kv + column * SizeOf(kType));
    }
  }
};

template <int kChannels>
struct PooledChannels {
  Pooled at[kChannels];
};

// All sixteen loads, and the bias's eight, are in flight before the first use.
template <DType kType, int kChannels>
__device__ __forceinline__ PooledChannels<kChannels> PoolSegment(const CompressJob& job,
                                                                 const Item* items,
                                                                 uint32_t column) {
  PackedSegment<kType, kChannels> packed;
  // Items are absent only at an entry's two ends.
  if (items[0].kv != nullptr && items[kSegmentItems - 1].kv != nullptr) {
    packed.template Load<true>(items, column);
  } else {
    packed.template Load<false>(items, column);
  }
  float gates[kSegmentItems][kChannels]{};
  if (job.bias.rows.data != nullptr) {
    VisitFloat(job.bias.dtype, [&]<DType kBias>() {
#pragma unroll
      for (int i = 0; i < kSegmentItems; ++i) {
        const char* address = items[i].bias + column * SizeOf(kBias);
        __builtin_assume(__isGlobal(address));
        LoadVector<kBias, kChannels, false>(address, gates[i]);
      }
    });
  }
  float values[kSegmentItems][kChannels];
#pragma unroll
  for (int i = 0; i < kSegmentItems; ++i) {
    float raw[kChannels];
    codec::Unpack<kType, kChannels, false>(packed.gates[i].word, raw);
    codec::Unpack<kType, kChannels, false>(packed.values[i].word, values[i]);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) gates[i][c] += raw[c];
  }
  PooledChannels<kChannels> pooled;
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    pooled.at[c] = Pooled::Of<kChannels>(&values[0][c], &gates[0][c]);
  }
  return pooled;
}

// The first `threads` of one block go through every segment. A barrier must follow.
template <DType kType, int kChannels, bool kOneSegment>
__device__ __forceinline__ void PoolInBlock(const CompressJob& job, const Item* items,
                                            uint32_t threads, float* row) {
#pragma unroll 1
  for (uint32_t column = threadIdx.x * kChannels; column < job.coding.dim;
       column += threads * kChannels) {
    PooledChannels<kChannels> total{};
#pragma unroll 1
    for (uint32_t first = 0; first < (kOneSegment ? 1 : job.items()); first += kSegmentItems) {
      const auto segment = PoolSegment<kType, kChannels>(job, items + first, column);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        total.at[c] = first == 0 ? segment.at[c] : total.at[c].MergedWith(segment.at[c]);
      }
    }
    float means[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) means[c] = total.at[c].Mean();
    StoreVector<DType::kFp32, kChannels, true>(reinterpret_cast<char*>(row + column), means);
  }
}

// One multiprocessor would take longer over a long window than all the rest of a decode step. So
// the blocks of a cluster share out the channels, and their threads the segments. The row ends up
// in the first block.
template <DType kType>
__device__ __forceinline__ void PoolInCluster([[maybe_unused]] const CompressJob& job,
                                              [[maybe_unused]] const Item* items,
                                              [[maybe_unused]] float* row,
                                              [[maybe_unused]] Pooled* segments) {
#if __CUDA_ARCH__ >= 900
  const cooperative_groups::cluster_group cluster = cooperative_groups::this_cluster();
  // A block's memory may be written only once it is known to have started.
  cluster.barrier_arrive();
  const uint32_t channels = job.coding.dim / kClusterBlocks;
  const uint32_t first_column = cluster.block_rank() * channels;
  const uint32_t count = cuda::CeilDiv(job.items(), kSegmentItems);
#pragma unroll 1
  for (uint32_t at = threadIdx.x * kQuad; at < count * channels; at += blockDim.x * kQuad) {
    const auto quad = PoolSegment<kType, kQuad>(job, items + at / channels * kSegmentItems,
                                                first_column + at % channels);
#pragma unroll
    for (int c = 0; c < kQuad; ++c) segments[at + c] = quad.at[c];
  }
  __syncthreads();
  cluster.barrier_wait();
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
