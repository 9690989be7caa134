#pragma once

// Decodes rows for the CPU's attention as they are stored: the caller undoes their coding.

#include <Eigen/Core>
#include <array>
#include <span>

#include "attention/job.h"

namespace kvcache::internal::attention {

// What each byte stands for, as one E4M3 code or as two of E2M1.
struct ByteValues {
  std::array<float, 256> e4m3{};
  std::array<std::array<float, 2>, 256> e2m1{};

  static const ByteValues& Get() {
    static const ByteValues tables = [] {
      ByteValues made;
      for (uint32_t byte = 0; byte < 256; ++byte) {
        std::array<float, codec::kPieceValues> codes{};
        codec::FromE2m1x8(byte, codes.data());
        made.e2m1[byte] = {codes[0], codes[1]};
        made.e4m3[byte] = codec::FromE4m3(byte);
      }
      return made;
    }();
    return tables;
  }
};

// FP8 and NVFP4 go by table, which takes a third of the time of their codecs' arithmetic.
template <class Spec>
void DecodeStoredRow(const codec::RowAddress& row, float scale, const ByteValues& tables,
                     std::span<float> out) {
  using Row = codec::Row<Spec>;
  using Four = Eigen::Array4f;
  const auto* codes = reinterpret_cast<const uint8_t*>(Row::Codes(row, 0));
  if constexpr (Row::kCodeBits == 8 && !Row::kHasBlocks) {
    for (size_t i = 0; i < out.size(); i += 4) {
      Four::Map(&out[i]) = scale * Four(tables.e4m3[codes[i]], tables.e4m3[codes[i + 1]],
                                        tables.e4m3[codes[i + 2]], tables.e4m3[codes[i + 3]]);
    }
  } else if constexpr (Row::kSearchable && !Row::kRefined && !Row::kHasTail) {
    for (uint32_t block = 0; block < out.size() / codec::kChunkValues; ++block) {
      const float factor = scale * tables.e4m3[codec::Load<uint8_t>(Row::BlockScale(row, block))];
      for (uint32_t i = 0; i < codec::kChunkValues; i += 4, codes += 2) {
        const auto& [low, high] = std::tie(tables.e2m1[codes[0]], tables.e2m1[codes[1]]);
        Four::Map(&out[block * codec::kChunkValues + i]) =
            factor * Four(low[0], low[1], high[0], high[1]);
      }
    }
  } else {
    for (uint32_t column = 0; column < out.size(); column += codec::kPieceValues) {
      Row::Decode(Row::LoadPiece(row, column), column, scale, &out[column]);
    }
  }
}

// `out` has room for a row of each slot.
inline void DecodeStoredRows(const StoredRows& rows, std::span<const int64_t> slots, uint32_t head,
                             std::span<float> out) {
  const ByteValues& tables = ByteValues::Get();
  const size_t dim = rows.coding.dim;
  VisitFormat(rows.coding.format, [&]<class Spec>(Spec) {
    for (size_t i = 0; i < slots.size(); ++i) {
      const codec::RowAddress row = rows.pages.Address(slots[i], head);
      const float scale = codec::Row<Spec>::LoadOuterScale(row, rows.coding.scale.At(head));
      DecodeStoredRow<Spec>(row, scale, tables, out.subspan(i * dim, dim));
    }
  });
}

}  // namespace kvcache::internal::attention
