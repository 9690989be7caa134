#pragma once

// Rows whose width is no multiple of 16, on both back ends. Their last chunk is short, and their
// codes are aligned only as single values are. The codecs see a short chunk padded with zeros.
//
// Each function takes the chunks at `first`, `first + step` and so on: a GPU's lanes share a row,
// and the CPU takes all of it.

#include "rows/encode_lane.h"

namespace kvcache::internal {

KVCACHE_HD uint32_t ValuesInChunk(uint32_t column, uint32_t dim) {
  return dim - column < codec::kChunkValues ? dim - column : codec::kChunkValues;
}

template <bool kKeepNan>
KVCACHE_HD void LoadChunk(const ValueRows& source, const char* row, uint32_t column, uint32_t count,
                          float* x) {
  if (count == codec::kChunkValues) {
    return LoadValues<codec::kChunkValues, true, kKeepNan>(source, row, column, x);
  }
  KVCACHE_UNROLL
  for (uint32_t i = 0; i < codec::kChunkValues; ++i) {
    x[i] = i < count ? LoadValue(row + (column + i) * source.value_stride, source.dtype) : 0;
  }
}

template <bool kKeepNan>
KVCACHE_HD void StoreChunk(const ValueRows& target, char* row, uint32_t column, uint32_t count,
                           const float* x) {
  if (count == codec::kChunkValues) {
    return StoreValues<codec::kChunkValues, true, kKeepNan>(target, row, column, x);
  }
  KVCACHE_UNROLL
  for (uint32_t i = 0; i < codec::kChunkValues; ++i) {
    if (i < count) StoreValue(row + (column + i) * target.value_stride, target.dtype, x[i]);
  }
}

// Whether bytes [at, at + 4) of the `bytes` at `address` can move as one word.
KVCACHE_HD bool IsWholeWord(const char* address, uint32_t at, uint32_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % 4 == 0 && at + 4 <= bytes;
}

// Zeros take the place of what lies past `bytes`.
KVCACHE_HD uint32_t LoadWordAt(const char* address, uint32_t at, uint32_t bytes) {
  if (IsWholeWord(address, at, bytes)) return codec::Load<uint32_t>(address + at);
  uint32_t word = 0;
  KVCACHE_UNROLL
  for (uint32_t i = 0; i < 4; ++i) {
    if (at + i < bytes) word |= uint32_t{codec::Load<uint8_t>(address + at + i)} << (8 * i);
  }
  return word;
}

KVCACHE_HD void StoreWordAt(char* address, uint32_t at, uint32_t bytes, uint32_t word) {
  if (IsWholeWord(address, at, bytes)) return codec::Store(address + at, word);
  KVCACHE_UNROLL
  for (uint32_t i = 0; i < 4; ++i) {
    if (at + i < bytes) codec::Store(address + at + i, static_cast<uint8_t>(word >> (8 * i)));
  }
}

KVCACHE_HD float MaxOfChunks(const ValueRows& source, const char* row, uint32_t dim, uint32_t first,
                             uint32_t step) {
  float largest = 0;
  for (uint32_t column = first; column < dim; column += step) {
    float x[codec::kChunkValues];
    LoadChunk<false>(source, row, column, ValuesInChunk(column, dim), x);
    largest = codec::MaxMagnitude(largest, codec::MaxMagnitude<codec::kChunkValues>(x));
  }
  return largest;
}

// `target.column` is the first. Only a scaled format needs `row_max`.
template <class Spec>
KVCACHE_HD void EncodeChunks(const ValueRows& source, const char* row, float row_max,
                             const Coding& coding, LaneTarget target, uint32_t step) {
  using Row = codec::Row<Spec>;
  for (; target.column < coding.dim; target.column += step) {
    const uint32_t count = ValuesInChunk(target.column, coding.dim);
    Lane<1> lane{{}, {}, row_max};
    LoadChunk<Row::kKeepsNan>(source, row, target.column, count, lane.x);
    const float scale = SettleOuterScale<Spec>(lane, coding, {}, target, count);
    const auto chunk = Spec::Codec::Encode(lane.x, 0, scale, {});
    char* codes = Row::Codes(target.row, target.column);
    KVCACHE_UNROLL
    for (uint32_t i = 0; i < Row::kCodeBits / 2; ++i) {
      StoreWordAt(codes, 4 * i, count * Row::kCodeBits / 8, chunk.codes.word[i]);
    }
  }
}

// Unless the row is `readable`, it leaves `source` alone and writes zeros.
template <class Spec>
KVCACHE_HD void DecodeChunks(const codec::RowAddress& source, bool readable, float static_scale,
                             const ValueRows& target, char* row, uint32_t dim, uint32_t first,
                             uint32_t step) {
  using Row = codec::Row<Spec>;
  constexpr uint32_t kPieceWords = Row::kCodeBits / 4;
  const float scale = readable ? Row::LoadOuterScale(source, static_scale) : 0;
  for (uint32_t column = first; column < dim; column += step) {
    const uint32_t count = ValuesInChunk(column, dim);
    codec::Piece<Row::kCodeBits> pieces[2];
    if (readable) {
      KVCACHE_UNROLL
      for (uint32_t i = 0; i < 2 * kPieceWords; ++i) {
        pieces[i / kPieceWords].codes.word[i % kPieceWords] =
            LoadWordAt(Row::Codes(source, column), 4 * i, count * Row::kCodeBits / 8);
      }
    }
    float x[codec::kChunkValues];
    Spec::Codec::Decode(pieces[0], scale, x);
    Spec::Codec::Decode(pieces[1], scale, x + codec::kPieceValues);
    StoreChunk<Row::kKeepsNan>(target, row, column, count, x);
  }
}

}  // namespace kvcache::internal
