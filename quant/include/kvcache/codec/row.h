#pragma once

// Reads one stored row, wherever its planes are.

#include "kvcache/quant/format.h"

namespace kvcache::codec {

// Where each plane of one row starts.
struct RowAddress {
  PerPlane<char*> planes;
  // Bytes from one run of four block scales to the next, beyond their own size. Only Blackwell's
  // tiled layout has any.
  uint32_t tile_gap = 0;
};

KVCACHE_HD constexpr uint32_t Log2(uint32_t power_of_two) {
  uint32_t log = 0;
  while ((power_of_two >> log) > 1) ++log;
  return log;
}

// Compile-time facts about a FormatSpec, and the addresses that follow from them.
template <class Spec>
struct Row {
  using Codec = typename Spec::Codec;
  static constexpr int kCodeBits = Spec::kTraits.code_bits;
  static constexpr bool kScaled = Spec::kTraits.scaled();
  static constexpr bool kSpansRow = Spec::kTraits.spans_row();
  static constexpr bool kHasRowScale = Spec::kTraits.outer_scale == OuterScale::kPerRow;
  static constexpr bool kHasStaticScale = Spec::kTraits.outer_scale == OuterScale::kStatic;
  static constexpr bool kHasBlocks = Spec::kTraits.block_size != 0;
  // Its range is fixed: by the caller's scale, or by E4M3 block scales with none above them.
  static constexpr bool kClips =
      kHasStaticScale || (!kHasRowScale && Spec::kTraits.block_scale_dtype == DType::kE4m3);
  static constexpr bool kRefined = Spec::kTraits.refined;
  static constexpr bool kMicroscaled = Spec::kTraits.microscaled;
  static constexpr bool kSearchable = Spec::kTraits.searchable;
  static constexpr uint32_t kBlockShift = Log2(Spec::kTraits.block_size);
  static constexpr uint32_t kScaleBytes = SizeOf(Spec::kTraits.block_scale_dtype);
  static constexpr bool kHasTail = Spec::kPacking.tail != 0;
  static constexpr bool kKeepsNan = !kScaled || kHasTail;
  static constexpr bool kInlineScales = Spec::kPacking.inline_scales;
  static constexpr uint32_t kTailStart = Spec::kPacking.dim - Spec::kPacking.tail;

  KVCACHE_HD static bool InTail(uint32_t column) {
    if constexpr (kHasTail) return column >= kTailStart;
    return false;
  }

  KVCACHE_HD static uint32_t BlockShift(uint32_t chosen) {
    return kMicroscaled ? chosen : kBlockShift;
  }

  KVCACHE_HD static char* Codes(const RowAddress& row, uint32_t column) {
    return row.planes[PlaneKind::kCodes] + column / 8 * kCodeBits;
  }
  KVCACHE_HD static char* BlockScale(const RowAddress& row, uint32_t block) {
    return row.planes[PlaneKind::kBlockScales] + (block * kScaleBytes + block / 4 * row.tile_gap);
  }
  KVCACHE_HD static char* Refinement(const RowAddress& row, uint32_t column) {
    return row.planes[PlaneKind::kRefinement] + column / 4;
  }
  KVCACHE_HD static char* Tail(const RowAddress& row, uint32_t column) {
    return row.planes[PlaneKind::kTail] + 2 * (column - kTailStart);
  }

  KVCACHE_HD static float LoadOuterScale(const RowAddress& row, float static_scale) {
    if constexpr (kHasRowScale) return Load<float>(row.planes[PlaneKind::kRowScales]);
    return kHasStaticScale ? static_scale : 1;
  }

  // Loading is apart from decoding so that a kernel can have several loads in flight.
  struct Loaded {
    Piece<kCodeBits> piece;
    Piece<16> tail;
  };

  // `column` is a multiple of 8.
  KVCACHE_HD static Loaded LoadPiece(const RowAddress& row, uint32_t column,
                                     uint32_t block_shift = kBlockShift) {
    Loaded loaded;
    if (InTail(column)) {
      loaded.tail.codes = Load<Words<4>>(Tail(row, column));
      return loaded;
    }
    loaded.piece.codes = Load<decltype(loaded.piece.codes)>(Codes(row, column));
    if constexpr (kHasBlocks) {
      const char* scale = BlockScale(row, column >> BlockShift(block_shift));
      loaded.piece.block_scale = kScaleBytes == 1 ? Load<uint8_t>(scale) : Load<uint32_t>(scale);
    }
    if constexpr (kRefined) loaded.piece.refinement = Load<uint16_t>(Refinement(row, column));
    return loaded;
  }

  KVCACHE_HD static void Decode(const Loaded& loaded, uint32_t column, float outer_scale,
                                float* out) {
    if (InTail(column)) {
      Bf16::Decode(loaded.tail, 1, out);
    } else {
      Codec::Decode(loaded.piece, outer_scale, out);
    }
  }
};

}  // namespace kvcache::codec
