#pragma once

// The steps of a store that cross lanes, for every kernel that ends in EncodeLane.

#include "rows/encode_lane.h"
#include "rows/rotate.cuh"
#include "rows/tiling.cuh"

namespace kvcache::internal {

// Norm and RoPE of the chunk at `column`, which may be past the end of the row. With a norm, the
// row's lanes are a power of two and the whole block calls this once.
__device__ __forceinline__ void ShapeChunk(float* x, uint32_t column, int64_t position,
                                           const RowLanes& seat, const Shaping& shaping,
                                           const Coding& coding) {
  const bool in_row = column < coding.dim;
  if (shaping.has_norm()) {
    const float squares = SumInRow(in_row ? Shaping::SumOfSquares(x) : 0, seat);
    if (in_row) shaping.Normalize(x, column, squares, coding.dim);
  }
  if (in_row && shaping.Covers(position)) shaping.ApplyRope(x, column, position);
}

// That, and then rotation.
template <bool kAnyMatrix = true>
__device__ __forceinline__ void TransformChunk(float* x, uint32_t column, int64_t position,
                                               const RowLanes& seat, const Shaping& shaping,
                                               const Coding& coding) {
  ShapeChunk(x, column, position, seat, shaping, coding);
  if constexpr (kAnyMatrix) {
    Rotate<codec::kChunkValues, false>(x, coding.rotator);
  } else if (coding.rotator.size != 0) {
    Hadamard<codec::kChunkValues>(x, coding.rotator);
  }
}

// Completes the block maxima from the lane's own, through the other lanes of each block.
template <class Spec, int kChunks>
__device__ __forceinline__ void ShareBlockMax(Lane<kChunks>& lane, uint32_t block_shift) {
  if (block_shift <= 4) return;
  const float own = kChunks == 1 ? lane.block_max[0] : codec::MaxMagnitude<2>(lane.block_max);
  const float shared = MaxInGroup(own, (1U << block_shift) / Lane<kChunks>::kValues);
#pragma unroll
  for (int i = 0; i < kChunks; ++i) lane.block_max[i] = shared;
}

}  // namespace kvcache::internal
