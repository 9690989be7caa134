#pragma once

// What the kernels that take a row in pieces of 8 values share.

#include "attention/job.h"
#include "cuda/launch.cuh"

namespace kvcache::internal::attention {

inline constexpr int kPiece = codec::kPieceValues;

// Calls visit(codec::Row<Spec>{}).
template <class Visitor>
__device__ __forceinline__ void VisitRow(Format format, const Visitor& visit) {
  switch (format) {
#define KVCACHE_CASE(id, name, codec_type, packing) \
  case Format::id:                                  \
    return visit(codec::Row<FormatSpec<Format::id>>{});
    KVCACHE_FORMATS(KVCACHE_CASE)
#undef KVCACHE_CASE
  }
}

// Over aligned teams of 8, 16 or 32 lanes. The whole warp calls these.
template <class T>
__device__ __forceinline__ T TeamSum(T value, uint32_t lanes = 32) {
#pragma unroll
  for (uint32_t distance = 1; distance < 32; distance *= 2) {
    if (distance >= 8 && distance >= lanes) break;
    value += __shfl_xor_sync(cuda::kFullWarp, value, distance);
  }
  return value;
}

__device__ __forceinline__ float TeamMax(float value, uint32_t lanes = 32) {
#pragma unroll
  for (uint32_t distance = 1; distance < 32; distance *= 2) {
    if (distance >= 8 && distance >= lanes) break;
    value = fmaxf(value, __shfl_xor_sync(cuda::kFullWarp, value, distance));
  }
  return value;
}

// Over the four lanes that share a row of a tensor-core product.
__device__ __forceinline__ float QuadSum(float value) {
  value += __shfl_xor_sync(cuda::kFullWarp, value, 1);
  return value + __shfl_xor_sync(cuda::kFullWarp, value, 2);
}

__device__ __forceinline__ float QuadMax(float value) {
  value = fmaxf(value, __shfl_xor_sync(cuda::kFullWarp, value, 1));
  return fmaxf(value, __shfl_xor_sync(cuda::kFullWarp, value, 2));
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
