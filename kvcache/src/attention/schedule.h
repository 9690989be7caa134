#pragma once

// How a GPU cuts up one source's attention, and what its three kernels hand one another.
//
//   prepare  scales the queries, and lays the batch's work along one line, from its lengths.
//   attend   each block takes an equal stretch of that line, and writes partial results.
//   finish   merges each query's partial results, from all sources, and undoes the values' coding.
//
// A span is the consecutive queries of one sequence that share a pass over its rows, and a step is
// `step_rows` of those rows, past any gap that none of them sees. A slice is the query heads that a
// block serves at once. The line has every span's steps for the first slice, then for the second,
// and so on:
//
//   spans   |- 0 -|------- 1 -------|- 2 -|- 0 -|------- 1 -------|- 2 -|
//   blocks  |--- 0 ---|--- 1 ---|--- 2 ---|--- 3 ---|--- 4 ---|--- 5 ---|
//
// So a block starts in the middle of at most one span, which bounds the workspace.

#include "attention/job.h"

namespace kvcache::internal::attention {

// More tokens than this take several rounds of the three kernels.
inline constexpr uint32_t kMostRoundTokens = 256;
// Scores saturate here, so that a difference of two is finite. kNoScore is below them all.
inline constexpr float kLargestScore = 0x1p126F;
inline constexpr float kNoScore = -0x1p127F;
inline constexpr float kFp16QueryScale = 0x1p15F / kPreparedQueryBound;
inline constexpr float kLog2E = 1.44269504F;

#if defined(__CUDACC__)
__device__ __forceinline__ float Exp2(float exponent) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}
#endif

// A warp attends one KV head for a tile of queries: tile_tokens x tile_heads columns.
struct Tiling {
  uint32_t blocks = 0;
  uint32_t block_heads = 1;  // KV heads that a block serves.
  uint32_t head_warps = 1;   // Warps that share the rows of each of them.
  uint32_t head_blocks = 1;  // KV heads over block_heads.
  uint32_t group = 1;        // Query heads to a KV head.
  uint32_t tile_tokens = 1;
  uint32_t tile_heads = 1;
  uint32_t slices = 1;
  uint32_t slice_blocks = 0;   // Blocks that each slice has to itself, or 0 if they share all.
  uint32_t step_rows = 1;      // A power of two.
  uint32_t span_steps = 1;     // Starting a span and writing its partials cost about as many steps.
  uint32_t row_alignment = 1;  // A span's first step starts at a multiple of this power of two.

  // Whole lines of the workspace are cheaper to move than scattered pieces. So the tuned kernel's
  // lanes, which each own a run of a row, take turns in it, 16 bytes at a time.
  bool tuned = false;
  bool fp16_queries = false;  // Times kFp16QueryScale, and in turns of 4 lanes. If not, plain fp32.

  // The same numbers, to divide by.
  codec::Divider by_block_heads{};
  codec::Divider by_head_blocks{};
  codec::Divider by_group{};
  codec::Divider by_tile_heads{};
  codec::Divider by_query_heads{};
  codec::Divider by_tile_tokens{};
  codec::Divider by_tokens_each{};

  KVCACHE_HD uint32_t warps() const { return block_heads * head_warps; }
  KVCACHE_HD uint32_t columns() const { return tile_tokens * tile_heads; }
};

struct alignas(16) Span {
  int64_t start;  // Of its first step, within a slice.
  uint32_t steps;
  uint32_t sequence;
  uint32_t first_token;  // Within the round.
  uint32_t tokens;
  RowsInUse rows;
  int32_t first_common_row;  // All its queries see these rows.
  int32_t end_common_row;

  KVCACHE_HD int32_t FirstStepRow(const Tiling& tiling) const {
    return rows.first & -static_cast<int32_t>(tiling.row_alignment);
  }
  // What its steps jump over, from the first that would start in the gap.
  KVCACHE_HD int32_t JumpedRows(const Tiling& tiling) const {
    if (rows.gap_end == 0) return 0;
    const int32_t start = FirstStepRow(tiling);
    const auto in_gap = static_cast<int32_t>(
        start + ((rows.gap_first - start + tiling.step_rows - 1) & -tiling.step_rows));
    return rows.PastGap(in_gap, tiling.row_alignment) - in_gap;
  }
};

// Places on the line are under 2^47.
struct alignas(16) Line {
  int64_t block_length;
  int64_t slice_length;
  double blocks_per_step;
  uint32_t first_token;  // The round's other tokens are padding.
  uint32_t end_token;
  uint32_t steps_started;  // By all blocks so far.

  KVCACHE_HD uint32_t BlockAt(int64_t place) const {
    return static_cast<uint32_t>((static_cast<double>(place) + 0.5) * blocks_per_step);
  }
};

// A block's even share of a line, or a little more if that makes it a whole number of mean spans.
// Sequences of one length are then not cut, which saves each block a segment.
KVCACHE_HD uint32_t InWholeSpans(uint32_t share, uint32_t length, uint32_t spans) {
  if (uint64_t{share} * spans < length || length == 0 || length % spans != 0) return share;
  const uint32_t whole = (share + length / spans - 1) / (length / spans) * (length / spans);
  return whole - share <= share / 32 ? whole : share;
}

// All that a block needs to start, in one load.
struct alignas(16) BlockStart {
  Span span;
  int64_t from;  // Its stretch, from the start of its first slice.
  int64_t to;
  uint32_t slice;
  uint32_t end_token;
};

// score = dot(prepared query, stored key) * factor + bias, in units of ln 2.
struct alignas(8) ScoreMap {
  float factor;
  float bias;
};

// A softmax's denominator is sum * 2^reference.
struct alignas(8) Denominator {
  float reference;
  float sum;
};

// One source's part of the workspace, for one round.
struct Round {
  Tiling tiling;
  uint32_t first_token = 0;
  uint32_t tokens = 0;
  uint32_t query_heads = 0;

  Line* line = nullptr;
  BlockStart* block_starts = nullptr;   // [blocks]
  Span* spans = nullptr;                // [tokens]: the span that each token is in.
  VisibleRows* visible = nullptr;       // [tokens]
  ScoreMap* score_maps = nullptr;       // [tokens, query_heads]
  char* queries = nullptr;              // [tokens, query_heads, the keys' width]
  Denominator* denominators = nullptr;  // [partials]
  float* partials = nullptr;            // [partials, the values' width], each normalised.

  // The block that starts a span writes to its queries' own partials,
  KVCACHE_HD uint32_t OwnPartial(uint32_t query, uint32_t head_warp) const {
    return query * tiling.head_warps + head_warp;
  }
  // and any block that continues one to the block's, which come after those.
  KVCACHE_HD uint32_t BlockPartial(uint32_t block, uint32_t warp, uint32_t column) const {
    return OwnPartial(tokens * query_heads, 0) +
           (block * tiling.warps() + warp) * tiling.columns() + column;
  }
};

}  // namespace kvcache::internal::attention
