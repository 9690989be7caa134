#pragma once

// Rotates runs that lie across neighbouring lanes, kCount values in each. Whole warps call these.

#include "cuda/launch.cuh"
#include "rows/jobs.h"
#include "rows/mma.cuh"

namespace kvcache::internal {

// One stage of the transform, between values of one lane.
template <int kCount>
__device__ __forceinline__ void Butterflies(float* x, int distance) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if ((i & distance) != 0) continue;
    const float sum = x[i] + x[i + distance];
    x[i + distance] = x[i] - x[i + distance];
    x[i] = sum;
  }
}

// One stage, between lanes that are `distance` apart.
template <int kCount>
__device__ __forceinline__ void ButterfliesAcrossLanes(float* x, int distance) {
  const float sign = (threadIdx.x & distance) != 0 ? -1 : 1;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    x[i] = __fmaf_rn(x[i], sign, __shfl_xor_sync(cuda::kFullWarp, x[i], distance));
  }
}

// The 128-point transform of a quad's 16-bit values, still packed. Shuffles would make it slower
// than memory, so tensor cores do six of its seven stages: four in a product with a 16 x 16 matrix
// of signs, and two in a signed sum of four such products.
template <DType kType>
__device__ __forceinline__ void Hadamard128(const char* address, const Rotator& rotator, float* x) {
  constexpr uint32_t kOnes = kType == DType::kBf16 ? 0x3F803F80 : 0x3C003C00;
  constexpr uint32_t kBothSigns = 0x80008000;
  const uint32_t column = threadIdx.x % 32 / 4;
  const uint32_t signs =
      kOnes ^ (__popc(threadIdx.x & (column / 2)) % 2 * kBothSigns) ^ (column << 31);
  codec::Words<4> packed[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) packed[i] = codec::Load<codec::Words<4>>(address + 16 * i);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float* sums = x + 4 * i;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const uint32_t first = __popc(i / 2 & part) % 2 == 0 ? signs : signs ^ kBothSigns;
      cuda::Mma<kType>(sums, packed[part], first, i % 2 == 0 ? first : first ^ kBothSigns,
                       part == 0 ? float4{} : float4{sums[0], sums[1], sums[2], sums[3]});
    }
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if ((i & 2) != 0) continue;
    const float scaled = x[i] * rotator.hadamard_scale;
    x[i] = __fmaf_rn(x[i + 2], rotator.hadamard_scale, scaled);
    x[i + 2] = __fmaf_rn(x[i + 2], -rotator.hadamard_scale, scaled);
  }
}

// Hadamard's matrix is its own inverse.
template <int kCount>
__device__ __forceinline__ void Hadamard(float* x, const Rotator& rotator) {
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
    if (distance < 16 || distance < rotator.size) Butterflies<kCount>(x, distance);
  }
  for (int distance = 1; distance * kCount < rotator.size; distance *= 2) {
    ButterfliesAcrossLanes<kCount>(x, distance);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i] *= rotator.hadamard_scale;
}

template <int kCount>
struct Floats {
  float at[kCount];
};

// x @ matrix, or x @ matrix.T to undo it. One copy serves every format.
template <int kCount, bool kUndo>
__device__ __noinline__ Floats<kCount> MultiplyByMatrix(Floats<kCount> x, Rotator rotator) {
  const int lanes = static_cast<int>(rotator.size) / kCount;
  const uint32_t mine = threadIdx.x % lanes * kCount;
  Floats<kCount> y{};
  for (int lane = 0; lane < lanes; ++lane) {
    const uint32_t theirs = lane * kCount;
    Floats<kCount> input;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      input.at[i] = __shfl_sync(cuda::kFullWarp, x.at[i], lane, lanes);
    }
#pragma unroll
    for (int row = 0; row < kCount; ++row) {
      const uint32_t first =
          kUndo ? (mine + row) * rotator.size + theirs : (theirs + row) * rotator.size + mine;
      float weights[kCount];
      LoadVector<kCount>(rotator.matrix, first, rotator.dtype, weights);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float& sum = y.at[kUndo ? row : i];
        sum = __fmaf_rn(input.at[kUndo ? i : row], weights[i], sum);
      }
    }
  }
  return y;
}

template <int kCount, bool kUndo>
__device__ __forceinline__ void Rotate(float* x, const Rotator& rotator) {
  if (rotator.size == 0) return;
  if (rotator.matrix == nullptr) return Hadamard<kCount>(x, rotator);
  Floats<kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values.at[i] = x[i];
  values = MultiplyByMatrix<kCount, kUndo>(values, rotator);
#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i] = values.at[i];
}

}  // namespace kvcache::internal
