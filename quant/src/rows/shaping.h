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
  uint32_t rope_start = 0;  // The first column of the adjacent pairs, which end with the row.
  uint32_t rope_half = 0;   // The width of each split half, or 0. They start with the row.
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

  KVCACHE_HD float InverseRms(float row_squares, uint32_t dim) const {
    return 1 / sqrtf(row_squares / static_cast<float>(dim) + epsilon);
  }

  template <int kCount = codec::kChunkValues>
  KVCACHE_HD void Normalize(float* x, uint32_t column, float inverse_rms) const {
    float weights[kCount];
    LoadVector<kCount>(weight, column, weight_dtype, weights);
    KVCACHE_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = x[i] * inverse_rms * weights[i];
  }

  // RoPE in adjacent pairs. The tables must cover `position`.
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

  KVCACHE_HD bool InHalves(uint32_t column) const { return column < 2 * rope_half; }
  KVCACHE_HD uint32_t PartnerOf(uint32_t column) const {
    return column < rope_half ? column + rope_half : column - rope_half;
  }

  // RoPE in split halves, on the 8 values at `column`. `partners` are those at PartnerOf(column),
  // before RoPE.
  KVCACHE_HD void ApplyRopeToHalf(float* piece, const float* partners, uint32_t column,
                                  int64_t position) const {
    const bool first_half = column < rope_half;
    const uint32_t pair = first_half ? column : column - rope_half;
    float c[codec::kPieceValues];
    float s[codec::kPieceValues];
    LoadVector<codec::kPieceValues>(cos + position * table_stride, pair, table_dtype, c);
    LoadVector<codec::kPieceValues>(sin + position * table_stride, pair, table_dtype, s);
    const float sign = first_half ? -1 : 1;
    KVCACHE_UNROLL
    for (int i = 0; i < codec::kPieceValues; ++i) {
      piece[i] = fmaf(partners[i] * s[i], sign, piece[i] * c[i]);
    }
  }
};

}  // namespace kvcache::internal
