#pragma once

// Finds and loads a query's partials, for the finish kernel.

#include "attention/denominators.cuh"
#include "attention/kernels.h"
#include "attention/row_pieces.cuh"

namespace kvcache::internal::attention {

// For a load before the wait for the previous kernel, which is what clears stale lines from L1.
template <class T>
__device__ __forceinline__ T LoadPastL1(const T* address) {
  uint4 words[sizeof(T) / sizeof(uint4)];
#pragma unroll
  for (size_t i = 0; i < sizeof(T) / sizeof(uint4); ++i) {
    words[i] = __ldcg(reinterpret_cast<const uint4*>(address) + i);
  }
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

// Where one query's partials are, in one source.
class PartialList {
 public:
  __device__ __forceinline__ PartialList(const Round& round, uint32_t token, uint32_t query_head) {
    const Tiling& tiling = round.tiling;
    const Span span = LoadPastL1(round.spans + token);
    const Line line = LoadPastL1(round.line);
    const auto [kv_head, in_group] = tiling.by_group.Divide(query_head);
    const auto [head_tile, in_tile] = tiling.by_tile_heads.Divide(in_group);
    const auto [head_block, head_in_block] = tiling.by_block_heads.Divide(kv_head);
    const int64_t start =
        (head_tile * tiling.head_blocks + head_block) * line.slice_length + span.start;
    const uint32_t first_block = line.BlockAt(start);
    const uint32_t blocks = line.BlockAt(start + span.steps - 1) - first_block + 1;
    head = kv_head;
    count = span.steps != 0 ? blocks * tiling.head_warps : 0;
    has_sequence = span.tokens != 0;
    own_count_ = tiling.head_warps;
    own_ = round.OwnPartial(token * round.query_heads + query_head, 0);
    continued_ = round.BlockPartial(first_block, head_in_block,
                                    (token - span.first_token) * tiling.tile_heads + in_tile);
    // A head's warps lie evenly, within a block and from one block to the next.
    stride_ = tiling.block_heads * tiling.columns();
  }

  __device__ __forceinline__ uint32_t operator[](uint32_t i) const {
    return i < own_count_ ? own_ + i : continued_ + i * stride_;
  }

  uint32_t head;
  uint32_t count;
  bool has_sequence;

 private:
  uint32_t own_count_;
  uint32_t own_;
  uint32_t continued_;
  uint32_t stride_;
};

// A lane's 8 values of a partial are two runs of 4.
struct PiecePlace {
  uint32_t first;
  uint32_t apart;

  __device__ __forceinline__ static PiecePlace Of(const Tiling& tiling, uint32_t dim,
                                                  uint32_t column) {
    if (!tiling.tuned) return {column, 4};
    const uint32_t eighth = column >> LaneShiftFor(dim);
    return {8 * column - eighth * (dim - 4), 32};
  }
};

// A lane's pieces of some of its team's partials, whose loads are in flight together.
class PartialBatch {
 public:
  static constexpr int kSize = 3;

  // Those from list[first], one in every `teams`.
  __device__ __forceinline__ PartialBatch(const Round& round, const PartialList& list, uint32_t dim,
                                          uint32_t column, uint32_t first, uint32_t teams) {
    const PiecePlace place = PiecePlace::Of(round.tiling, dim, column);
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      denominators_[j] = {kNoScore, 0};
      if (first + j * teams >= list.count || column >= dim) continue;
      const uint32_t partial = list[first + j * teams];
      const auto* row = reinterpret_cast<const char*>(round.partials + partial * dim);
      denominators_[j] = round.denominators[partial];
      LoadVector<4>(row, place.first, DType::kFp32, values_[j]);
      LoadVector<4>(row, place.first + place.apart, DType::kFp32, values_[j] + 4);
    }
  }

  __device__ __forceinline__ Denominator JoinedWith(Denominator other) const {
    return Joined(other, denominators_);
  }

  // Returns the sum of their weights.
  __device__ __forceinline__ float AddTo(float* sums, float reference, float inverse_total) const {
    float weights = 0;
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const float weight = SumAt(denominators_[j], reference) * inverse_total;
      weights += weight;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) sums[i] = fmaf(weight, values_[j][i], sums[i]);
    }
    return weights;
  }

 private:
  Denominator denominators_[kSize];
  float values_[kSize][kPiece] = {};
};

}  // namespace kvcache::internal::attention
