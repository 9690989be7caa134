#pragma once

// The last stage of every store: neighbouring chunks of one row, from floats to their planes.

#include "rows/jobs.h"

namespace kvcache::internal {

// kChunks * 16 values of a row, and the maxima of the blocks and the row that they belong to.
template <int kChunks>
struct Lane {
  static constexpr int kValues = kChunks * codec::kChunkValues;

  float x[kValues];
  float block_max[kChunks];
  float row_max;
};

struct LaneTarget {
  codec::RowAddress row;
  uint32_t column;
  float static_scale;
  char* clip_mask;  // The row's, or null.
};

// Zeroes the chunks that share a scale with a non-finite value, or have an unusable scale.
template <class Spec, int kChunks>
KVCACHE_HD void DropUnusable(Lane<kChunks>& lane, bool usable_scale, const FaultSink& faults,
                             uint32_t chunk_values) {
  using Row = codec::Row<Spec>;
  KVCACHE_UNROLL
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const bool finite = codec::IsFinite(Row::kSpansRow ? lane.row_max : lane.block_max[chunk]);
    if (finite && usable_scale) continue;
    if (!finite) faults.NonFinite(chunk_values);
    KVCACHE_UNROLL
    for (int i = 0; i < codec::kChunkValues; ++i) lane.x[chunk * codec::kChunkValues + i] = 0;
    lane.block_max[chunk] = 0;
  }
  if (Row::kSpansRow && !codec::IsFinite(lane.row_max)) lane.row_max = 0;
}

// Values above this saturate: the largest E4M3 code, as the value itself or as its block scale,
// misses them by more than rounding.
template <class Spec>
KVCACHE_HD float ClipLimit(float scale) {
  constexpr float kE4m3RoundsUpFrom = 464;
  return scale * (kE4m3RoundsUpFrom * (codec::Row<Spec>::kCodeBits == 4 ? codec::kE2m1Max : 1));
}

template <class Spec, int kChunks>
KVCACHE_HD void CountClipped(const Lane<kChunks>& lane, float scale, const FaultSink& faults) {
  using Row = codec::Row<Spec>;
  const float limit = ClipLimit<Spec>(scale);
  const float largest =
      Row::kSpansRow ? lane.row_max : fmaxf(lane.block_max[0], lane.block_max[kChunks - 1]);
  if (largest <= limit) return;
  uint32_t count = 0;
  KVCACHE_UNROLL
  for (const float value : lane.x) count += fabsf(value) > limit ? 1 : 0;
  faults.Clipped(count);
}

template <class Spec, int kChunks>
KVCACHE_HD void StoreTail(const Lane<kChunks>& lane, const LaneTarget& target) {
  using Row = codec::Row<Spec>;
  char* tail = Row::Tail(target.row, target.column);
  // On a GPU, keeping a NaN's bits costs a branch for each pair.
  if (codec::IsFinite(codec::MaxMagnitude(lane.block_max[0], lane.block_max[kChunks - 1]))) {
    StoreVector<DType::kBf16, Lane<kChunks>::kValues, false>(tail, lane.x);
  } else {
    StoreVector<DType::kBf16, Lane<kChunks>::kValues, true>(tail, lane.x);
  }
  if constexpr (!Row::kInlineScales) {
    KVCACHE_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint32_t column = target.column + chunk * codec::kChunkValues;
      if (column % (1U << Row::kBlockShift) == 0) {
        codec::Store(Row::BlockScale(target.row, column >> Row::kBlockShift), uint8_t{0});
      }
    }
  }
}

template <class Spec, int kChunks, class Chunk>
KVCACHE_HD void StoreChunks(const Chunk* chunks, uint32_t block_shift, const LaneTarget& target) {
  using Row = codec::Row<Spec>;
  constexpr int kWords = Row::kCodeBits / 2;
  codec::Words<kChunks * kWords> codes;
  codec::Words<kChunks> refinement;
  KVCACHE_UNROLL
  for (int i = 0; i < kChunks * kWords; ++i) {
    codes.word[i] = chunks[i / kWords].codes.word[i % kWords];
  }
  KVCACHE_UNROLL
  for (int i = 0; i < kChunks; ++i) refinement.word[i] = chunks[i].refinement;
  codec::Store(Row::Codes(target.row, target.column), codes);
  if constexpr (Row::kRefined) codec::Store(Row::Refinement(target.row, target.column), refinement);

  if constexpr (Row::kHasBlocks) {
    if (target.column % (1U << block_shift) != 0) return;
    char* address = Row::BlockScale(target.row, target.column >> block_shift);
    const uint32_t first = chunks[0].block_scale;
    if (Row::kScaleBytes == 4) {
      codec::Store(address, first);
    } else if (kChunks == 2 && block_shift == 4) {
      codec::Store(address, static_cast<uint16_t>(first | (chunks[kChunks - 1].block_scale << 8)));
    } else {
      codec::Store(address, static_cast<uint8_t>(first));
    }
  }
}

KVCACHE_HD void StoreClipMask(const float* x, float multiplier, char* address) {
  uint32_t bits = 0;
  KVCACHE_UNROLL
  for (int i = 0; i < codec::kChunkValues; ++i) {
    if (fabsf(x[i]) * multiplier < codec::kE2m1Max) bits |= 1U << i;
  }
  codec::Store(address, static_cast<uint8_t>(bits));
  codec::Store(address + 1, static_cast<uint8_t>(bits >> 8));
}

// Returns the scale to encode the lane under, and stores it if it is the row's own. It also counts
// the lane's faults, and zeroes what they spoil.
template <class Spec, int kChunks>
KVCACHE_HD float SettleOuterScale(Lane<kChunks>& lane, const Coding& coding, codec::Rules rules,
                                  const LaneTarget& target,
                                  uint32_t chunk_values = codec::kChunkValues) {
  using Row = codec::Row<Spec>;
  const bool usable_scale = !Row::kHasStaticScale || IsUsableScale(target.static_scale);
  if (!usable_scale && target.column == 0) coding.faults.BadScale();
  if constexpr (Row::kScaled) DropUnusable<Spec>(lane, usable_scale, coding.faults, chunk_values);

  float scale = Row::kHasStaticScale && usable_scale ? target.static_scale : 1;
  if constexpr (Row::kHasRowScale) {
    scale = Spec::Codec::RowScale(lane.row_max, rules);
    if (target.column == 0) codec::Store(target.row.planes[PlaneKind::kRowScales], scale);
  }
  if constexpr (Row::kClips) CountClipped<Spec>(lane, scale, coding.faults);
  return scale;
}

// Without kAllOptions there is no scale search and no clip mask.
template <class Spec, bool kAllOptions, int kChunks>
KVCACHE_HD void EncodeLane(Lane<kChunks>& lane, const Coding& coding, const LaneTarget& target) {
  using Row = codec::Row<Spec>;
  using Codec = typename Spec::Codec;
  if constexpr (Row::kHasTail) {
    if (Row::InTail(target.column)) return StoreTail<Spec>(lane, target);
  }
  const codec::Rules rules{coding.rules.ties,
                           kAllOptions ? coding.rules.search : ScaleSearch::kNone};
  const float scale = SettleOuterScale<Spec>(lane, coding, rules, target);
  codec::Chunk<Row::kCodeBits> chunks[kChunks];
  KVCACHE_UNROLL
  for (int i = 0; i < kChunks; ++i) {
    const float* x = lane.x + i * codec::kChunkValues;
    chunks[i] = Codec::Encode(x, lane.block_max[i], scale, rules);
    if (kAllOptions && Row::kCodeBits == 4 && target.clip_mask != nullptr) {
      StoreClipMask(x, chunks[i].multiplier, target.clip_mask + target.column / 8 + 2 * i);
    }
  }
  StoreChunks<Spec, kChunks>(chunks, Row::BlockShift(coding.block_shift), target);
}

}  // namespace kvcache::internal
