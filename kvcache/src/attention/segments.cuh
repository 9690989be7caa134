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

// Calls visit(segment) for each of this block's segments. Without kGaps, no span has a gap.
template <bool kGaps, class Visitor>
__device__ __forceinline__ void ForEachSegment(const Round& round, const Visitor& visit) {
  const Tiling& tiling = round.tiling;
  BlockStart at = round.block_starts[blockIdx.x];
  while (at.from < at.to) {
    const Span& span = at.span;
    const int64_t first = max(at.from, span.start);
    at.from = span.start + span.steps;
    uint32_t next_token = span.first_token + span.tokens;
    if (const int64_t steps = min(at.from, at.to) - first; steps > 0) {
      const auto skipped = static_cast<uint32_t>(first - span.start);
      const auto [head_tile, head_block] = tiling.by_head_blocks.Divide(at.slice);
      auto row = static_cast<int32_t>(span.FirstStepRow(tiling) + skipped * tiling.step_rows);
      if (kGaps && row >= span.rows.gap_first) row += span.JumpedRows(tiling);
      visit(Segment{span, head_block, head_tile * tiling.tile_heads, row,
                    static_cast<uint32_t>(steps), skipped == 0});
    }
    if (at.from >= at.to) return;
    if (next_token >= at.end_token) {
      if (++at.slice == tiling.slices) return;
      next_token = round.line->first_token;
      at.from = 0;
      at.to -= round.line->slice_length;
    }
    at.span = round.spans[next_token];
  }
}

// One column of a warp's tile. One that is not live stands in for the tile's first.
struct Column {
  uint32_t token;  // Within the round.
  uint32_t query;  // token * query_heads + head
  uint32_t partial;
  bool live;

  __device__ __forceinline__ static Column Of(const Round& round, const Segment& segment,
                                              uint32_t warp, uint32_t column) {
    const Tiling& tiling = round.tiling;
    const auto [in_span, in_tile] = tiling.by_tile_heads.Divide(column);
    const auto [head_warp, head_in_block] = tiling.by_block_heads.Divide(warp);
    const bool live =
        in_span < segment.span.tokens && segment.first_in_group + in_tile < tiling.group;
    const uint32_t token = segment.span.first_token + (live ? in_span : 0);
    const uint32_t head = segment.head_block * tiling.block_heads + head_in_block;
    const uint32_t query = token * round.query_heads + head * tiling.group +
                           segment.first_in_group + (live ? in_tile : 0);
    return {token, query,
            segment.starts_span ? round.OwnPartial(query, head_warp)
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
