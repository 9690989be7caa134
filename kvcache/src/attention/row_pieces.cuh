#pragma once

// A warp that owns one query's row takes it in sweeps: 8 values for each lane.

#include "attention/job.h"
#include "cuda/launch.cuh"

namespace kvcache::internal::attention {

inline constexpr int kPiece = codec::kPieceValues;
inline constexpr uint32_t kSweep = 32 * kPiece;  // A multiple of every rotation's size.

template <class T>
__device__ __forceinline__ T WarpSum(T value) {
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    value += __shfl_xor_sync(cuda::kFullWarp, value, lanes);
  }
  return value;
}

__device__ __forceinline__ float WarpMax(float value) {
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    value = fmaxf(value, __shfl_xor_sync(cuda::kFullWarp, value, lanes));
  }
  return value;
}

// A channel whose offset or scale is unusable reads as zero, as in Dequantize.
struct ChannelPiece {
  float offsets[kPiece];
  float scales[kPiece];

  __device__ __forceinline__ ChannelPiece(const ChannelMap& channels, uint32_t head,
                                          uint32_t column, const FaultSink& faults) {
    channels.offset.Load<kPiece>(head, column, 0, offsets);
    channels.scale.Load<kPiece>(head, column, 1, scales);
    bool all_usable = true;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (IsUsableScale(scales[i]) && codec::IsFinite(offsets[i])) continue;
      offsets[i] = scales[i] = 0;
      all_usable = false;
    }
    if (!all_usable) faults.BadScale();
  }
};

}  // namespace kvcache::internal::attention
