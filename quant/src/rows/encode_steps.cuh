#pragma once

// The steps of a store that cross lanes, for every kernel that ends in EncodeLane.

#include "rows/encode_lane.h"
#include "rows/rotate.cuh"
#include "rows/tiling.cuh"

namespace kvcache::internal {

// RMSNorm and RoPE in adjacent pairs, on the chunks from `column`, which may be past the end of the
// row. With a norm, the row's lanes are a power of two and the whole block calls this once. It
// returns the norm's factor.
template <int kChunks>
__device__ __forceinline__ float ShapeChunks(float* x, uint32_t column, int64_t position,
                                             const RowLanes& seat, const Shaping& shaping,
                                             uint32_t dim) {
  constexpr int kStep = codec::kChunkValues;
  const bool in_row = column < dim;
  float inverse_rms = 1;
  if (shaping.has_norm()) {
    float squares = Shaping::SumOfSquares(x);
    if constexpr (kChunks == 2) squares += Shaping::SumOfSquares(x + kStep);
    inverse_rms = shaping.InverseRms(SumInRow(in_row ? squares : 0, seat), dim);
#pragma unroll
    for (int i = 0; i < kChunks * kStep; i += kStep) {
      if (in_row) shaping.Normalize(x + i, column + i, inverse_rms);
    }
  }
  if (in_row && shaping.Covers(position)) {
#pragma unroll
    for (int i = 0; i < kChunks * kStep; i += kStep) shaping.ApplyRope(x + i, column + i, position);
  }
  return inverse_rms;
}

// Pulls the start of a position's cosines and sines into L1, a sector for each of 16 lanes. The
// copy is only a way to load without waiting, and nothing reads it. AwaitRopePrefetch must follow.
__device__ __forceinline__ void PrefetchRope(const Shaping& shaping, int64_t position,
                                             uint32_t dim) {
  __shared__ uint32_t unread[kMaxThreads];
  const uint32_t pairs = shaping.rope_half + (dim - shaping.rope_start) / 2;
  const uint32_t offset = threadIdx.x % 16 / 2 * 32;
  if (!shaping.has_rope() || !shaping.Covers(position) ||
      offset >= pairs * SizeOf(shaping.table_dtype))
    return;
  const char* table = threadIdx.x % 2 == 0 ? shaping.cos : shaping.sin;
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(unread + threadIdx.x))),
               "l"(table + position * shaping.table_stride + offset));
}

__device__ __forceinline__ void AwaitRopePrefetch() { asm volatile("cp.async.wait_all;"); }

// ShapeChunks, and RoPE in split halves. A value's partner can be in another warp or block, so the
// lane loads it again from `row`.
template <int kChunks, bool kAnyStride, class Job>
__device__ __forceinline__ void ShapeLane(float* x, const Job& job, const char* row,
                                          uint32_t column, int64_t position, const RowLanes& seat) {
  const Shaping& shaping = job.shaping;
  const float inverse_rms =
      ShapeChunks<kChunks>(x, column, position, seat, shaping, job.coding.dim);
  if (!shaping.InHalves(column) || !shaping.Covers(position)) return;
#pragma unroll
  for (int i = 0; i < kChunks * codec::kChunkValues; i += codec::kPieceValues) {
    if (!shaping.InHalves(column + i)) break;
    const uint32_t partner = shaping.PartnerOf(column + i);
    float partners[codec::kPieceValues];
    LoadValues<codec::kPieceValues, kAnyStride, false>(job.source, row, partner, partners);
    if (shaping.has_norm()) shaping.Normalize<codec::kPieceValues>(partners, partner, inverse_rms);
    shaping.ApplyRopeToHalf(x + i, partners, column + i, position);
  }
}

// ShapeChunks on one chunk, and then rotation.
template <bool kAnyMatrix = true>
__device__ __forceinline__ void TransformChunk(float* x, uint32_t column, int64_t position,
                                               const RowLanes& seat, const Shaping& shaping,
                                               const Coding& coding) {
  ShapeChunks<1>(x, column, position, seat, shaping, coding.dim);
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
