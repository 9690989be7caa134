#pragma once

// RMS norm and RoPE, a chunk at a time. A row's squares are summed chunk by chunk and then up a
// binary tree, on both back ends and in every launch shape, so that the bytes never vary.

#include "kvcache/codec/traits.h"
#include "rows/values.h"

namespace kvcache::internal {

inline constexpr int64_t kMaxNormDim = 4096;

struct Shaping {
  const char* weight = nullptr;
  const char* cos = nullptr;
  const char* sin = nullptr;
  int64_t table_stride = 0;  // In bytes.
  uint32_t table_rows = 0;
  uint32_t rope_start = 0;  // The first column that turns.
  float epsilon = 0;
  DType weight_dtype = DType::kFp32;
  DType table_dtype = DType::kFp32;

  KVCACHE_HD bool has_norm() const { return weight != nullptr; }
  KVCACHE_HD bool has_rope() const { return table_rows != 0; }
  KVCACHE_HD bool Covers(int64_t position) const {
    return !has_rope() || static_cast<uint64_t>(position) < table_rows;
  }

  KVCACHE_HD static float SumOfSquares(const float* chunk) {
    float sum = 0;
    KVCACHE_UNROLL
    for (int i = 0; i < codec::kChunkValues; ++i) sum += chunk[i] * chunk[i];
    return sum;
  }

  KVCACHE_HD void Normalize(float* chunk, uint32_t column, float row_squares, uint32_t dim) const {
    float weights[codec::kChunkValues];
    LoadVector<codec::kChunkValues>(weight, column, weight_dtype, weights);
    const float inverse = 1 / sqrtf(row_squares / static_cast<float>(dim) + epsilon);
    KVCACHE_UNROLL
    for (int i = 0; i < codec::kChunkValues; ++i) chunk[i] = chunk[i] * inverse * weights[i];
  }

  // The tables must cover `position`.
  KVCACHE_HD void ApplyRope(float* chunk, uint32_t column, int64_t position) const {
    constexpr int kPairs = codec::kChunkValues / 2;
    if (!has_rope() || column < rope_start) return;
    float c[kPairs];
    float s[kPairs];
    LoadVector<kPairs>(cos + position * table_stride, (column - rope_start) / 2, table_dtype, c);
    LoadVector<kPairs>(sin + position * table_stride, (column - rope_start) / 2, table_dtype, s);
    KVCACHE_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const float even = chunk[2 * i];
      const float odd = chunk[2 * i + 1];
      chunk[2 * i] = even * c[i] - odd * s[i];
      chunk[2 * i + 1] = even * s[i] + odd * c[i];
    }
  }
};

}  // namespace kvcache::internal
