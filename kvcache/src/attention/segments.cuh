#pragma once

// What both attend kernels do alike: walk a block's stretch of the line, and form scores.

#include "attention/schedule.h"

namespace kvcache::internal::attention {

// A block's part of one span.
struct Segment {
  Span span;
  uint32_t head_block;
  uint32_t first_in_group;  // The first query head of the tile, within its group.
  int32_t first_row;        // Of its first step.
  uint32_t steps;
  bool starts_span;
};

class SegmentWalk {
 public:
  __device__ __forceinline__ explicit SegmentWalk(const Round& round) {
    const Line line = *round.line;
    const BlockStart start = round.block_starts[blockIdx.x];
    slice_ = start.slice;
    token_ = start.token;
    end_token_ = line.end_token;
    from_ = blockIdx.x * line.block_length - slice_ * line.slice_length;
    to_ = from_ + line.block_length;
  }

  __device__ __forceinline__ bool Next(const Round& round, Segment& segment) {
    const Tiling& tiling = round.tiling;
    while (from_ < to_ && slice_ < tiling.slices) {
      if (token_ >= end_token_) {
        ++slice_;
        token_ = round.line->first_token;
        from_ = 0;
        to_ -= round.line->slice_length;
        continue;
      }
      const Span span = round.spans[token_];
      const int64_t first = max(from_, span.start);
      from_ = span.start + span.steps;
      token_ = span.first_token + span.tokens;
      const int64_t steps = min(from_, to_) - first;
      if (steps <= 0) continue;
      const auto skipped = static_cast<uint32_t>(first - span.start);
      segment = {span,
                 slice_ % tiling.head_blocks,
                 slice_ / tiling.head_blocks * tiling.tile_heads,
                 static_cast<int32_t>((span.first_row & ~(tiling.row_alignment - 1)) +
                                      skipped * tiling.step_rows),
                 static_cast<uint32_t>(steps),
                 skipped == 0};
      return true;
    }
    return false;
  }

 private:
  int64_t from_;  // What is left of the block's stretch, from the start of the current slice.
  int64_t to_;
  uint32_t slice_;
  uint32_t token_;
  uint32_t end_token_;
};

// One column of a warp's tile. One that is not live stands in for the tile's first.
struct Column {
  uint32_t token;  // Within the round.
  uint32_t query;  // token * query_heads + head
  uint32_t partial;
  bool live;

  __device__ __forceinline__ static Column Of(const Round& round, const Segment& segment,
                                              uint32_t warp, uint32_t column) {
    const Tiling& tiling = round.tiling;
    const uint32_t in_span = column / tiling.tile_heads;
    const uint32_t in_tile = column % tiling.tile_heads;
    const bool live =
        in_span < segment.span.tokens && segment.first_in_group + in_tile < tiling.group;
    const uint32_t token = segment.span.first_token + (live ? in_span : 0);
    const uint32_t head = segment.head_block * tiling.block_heads + warp % tiling.block_heads;
    const uint32_t query = token * round.query_heads + head * tiling.group +
                           segment.first_in_group + (live ? in_tile : 0);
    return {token, query,
            segment.starts_span ? round.OwnPartial(query, warp / tiling.block_heads)
                                : round.BlockPartial(blockIdx.x, warp, column),
            live};
  }
};

__device__ __forceinline__ float ScoreOf(float dot, ScoreMap map) {
  return Saturate(fmaf(dot, map.factor, map.bias), kLargestScore);
}

// `cap` is in the score's units.
__device__ __forceinline__ float SoftCapped(float score, float cap) {
  return cap * tanhf(__fdividef(score, cap));
}

// A static scale that only the device can see, and that is unusable, makes its rows read as zeros.
__device__ __forceinline__ float StaticScaleOrZero(const Coding& coding, uint32_t head) {
  const float scale = coding.scale.At(head);
  return IsUsableScale(scale) ? scale : 0;
}

}  // namespace kvcache::internal::attention
