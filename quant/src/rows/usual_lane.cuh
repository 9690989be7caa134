#pragma once

// EncodeLane for the usual lane, whose values are finite and in range. It has almost no branches,
// which matters in a kernel with few warps.

#include "rows/encode_lane.h"
#include "rows/nvfp4_shortcut.cuh"

namespace kvcache::internal {

// Stores the lane as if it were usual, and returns a bit for each chunk that was not, which
// EncodeLane must store again. Padding, where `is_row` is false, stores nothing and returns 0.
template <class Spec, ScaleSearch kSearch = ScaleSearch::kNone, int kChunks>
__device__ __forceinline__ uint32_t StoreAsUsual(const Lane<kChunks>& lane, const Coding& coding,
                                                 const LaneTarget& target, bool is_row = true) {
  using Row = codec::Row<Spec>;
  using Codec = typename Spec::Codec;
  static_assert(Row::kScaled && !Row::kHasTail);
  const codec::Rules rules{coding.rules.ties, kSearch};
  float scale = target.static_scale;
  if constexpr (Row::kHasRowScale) scale = Codec::RowScale(lane.row_max, rules);
  const float largest = Row::kSpansRow
                            ? lane.row_max
                            : codec::MaxMagnitude(lane.block_max[0], lane.block_max[kChunks - 1]);
  const bool in_range = IsModerate(scale) & (Row::kClips ? largest <= ClipLimit<Spec>(scale)
                                                         : codec::IsFinite(largest));
  uint32_t unusual = in_range ? 0 : (1 << kChunks) - 1;

  codec::Chunk<Row::kCodeBits> chunks[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const float* x = lane.x + i * codec::kChunkValues;
    if constexpr (Row::kSearchable && !Row::kRefined) {
      Nvfp4Block block(x, lane.block_max[i], scale);
      if constexpr (kSearch == ScaleSearch::kQuick) block.SearchQuickly();
      if constexpr (kSearch == ScaleSearch::kThorough) block.SearchThoroughly();
      chunks[i] = block.Encode<kSearch == ScaleSearch::kThorough>();
      unusual |= block.exact() ? 0 : 1 << i;
    } else {
      chunks[i] = Codec::Encode(x, lane.block_max[i], scale, rules);
    }
  }
  if (!is_row) return 0;
  if (Row::kHasRowScale && target.column == 0) {
    codec::Store(target.row.planes[PlaneKind::kRowScales], scale);
  }
  StoreChunks<Spec, kChunks>(chunks, Row::BlockShift(coding.block_shift), target);
  return unusual;
}

}  // namespace kvcache::internal
