#pragma once

// A Hadamard rotation of 128 values or fewer, through shared memory. Shuffles would take three
// instructions a value, and this takes one. Eight lanes pass 256 values through three layouts:
//
//   layout   lane i holds                                      for
//   first    chunk i of two tokens                             butterflies 1 to 8
//   second   quad i / 2 of all eight chunks of token i % 2     butterflies 16 to 64
//   last     chunk i / 2 * 2 and the next, of token i % 2      the codec

#include "rows/encode_lane.h"
#include "rows/rotate.cuh"
#include "rows/walk.h"

namespace kvcache::internal {

__device__ __forceinline__ float4 QuadOf(const float* x, int quad) {
  return {x[4 * quad], x[4 * quad + 1], x[4 * quad + 2], x[4 * quad + 3]};
}

__device__ __forceinline__ void SetQuad(float* x, int quad, float4 values) {
  x[4 * quad] = values.x;
  x[4 * quad + 1] = values.y;
  x[4 * quad + 2] = values.z;
  x[4 * quad + 3] = values.w;
}

// Magnitudes order as their bits do, and from sm_90 an integer maximum takes three at a time.
__device__ __forceinline__ float MaxOfChunk(const float* x) {
  uint32_t pairs[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) pairs[i] = codec::BitsOf(codec::MaxMagnitude<2>(x + 2 * i));
  const auto of_three = [](uint32_t a, uint32_t b, uint32_t c) { return max(max(a, b), c); };
  return codec::FloatOf(of_three(of_three(pairs[0], pairs[1], pairs[2]),
                                 of_three(pairs[3], pairs[4], pairs[5]), max(pairs[6], pairs[7])));
}

// The warp must synchronise between the last read of one use and the first write of the next.
class Transposer {
 public:
  __device__ __forceinline__ Transposer() {
    __shared__ Tile tiles[kWalkThreads / 8];
    tile_ = &tiles[threadIdx.x / 8];
  }

  // The first layout, in the lane's own row of shared memory.
  __device__ __forceinline__ void PutOwn(const float* x) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) At(Member(), i % 4, i / 4) = QuadOf(x, i);
  }
  __device__ __forceinline__ void GetOwn(float* x) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) SetQuad(x, i, At(Member(), i % 4, i / 4));
  }
  __device__ __forceinline__ float* Own(uint32_t token, uint32_t value) const {
    return reinterpret_cast<float*>(&At(Member(), value / 4, token)) + value % 4;
  }

  // Takes the first layout, and does the butterflies of a rotation of `size`, which may be 0. The
  // whole warp calls this.
  __device__ __forceinline__ void Rotate(float* x, uint32_t size) const {
    if (size == 128) return RotateBy<7>(x);
    if (size == 64) return RotateBy<6>(x);
    if (size == 32) return RotateBy<5>(x);
    if (size == 16) return RotateBy<4>(x);
    RotateBy<0>(x);
  }

  // Chunks of the last layout from `first`, times the rotation's scale, with their maxima.
  template <int kChunks>
  __device__ __forceinline__ void Get(uint32_t first, float scale, Lane<kChunks>& lane) const {
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      SetQuad(lane.x, i, At(Member() / 2 * 2 + first + i / 4, i % 4, Member() % 2));
    }
#pragma unroll
    for (float& value : lane.x) value *= scale;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      lane.block_max[i] = MaxOfChunk(lane.x + i * codec::kChunkValues);
    }
  }

 private:
  // A row for each chunk. With a ninth column, no layout has a bank conflict.
  using Tile = float4[8][9];

  __device__ __forceinline__ static uint32_t Member() { return threadIdx.x % 8; }
  __device__ __forceinline__ float4& At(uint32_t chunk, uint32_t quad, uint32_t token) const {
    return (*tile_)[chunk][2 * quad + token];
  }

  template <int kStages>
  __device__ __forceinline__ void RotateBy(float* x) const {
    if constexpr (kStages != 0) {
#pragma unroll
      for (int distance = 1; distance < 16; distance *= 2) Butterflies<32>(x, distance);
    }
    PutOwn(x);
    __syncwarp();
    if constexpr (kStages > 4) {
#pragma unroll
      for (int i = 0; i < 8; ++i) SetQuad(x, i, (*tile_)[i][Member()]);
#pragma unroll
      for (int stage = 4; stage < kStages; ++stage) Butterflies<32>(x, 4 << (stage - 4));
#pragma unroll
      for (int i = 0; i < 8; ++i) (*tile_)[i][Member()] = QuadOf(x, i);
      __syncwarp();
    }
  }

  Tile* tile_;
};

}  // namespace kvcache::internal
