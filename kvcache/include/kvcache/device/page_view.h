#pragma once

// Reads pages in place from your own kernel, or from host code. This header needs only C++20, and
// the library need not be linked into the code that includes it.

#include <cstdint>

#include "kvcache/codec/row.h"

namespace kvcache {

// In bytes.
struct PlanePlace {
  uint32_t offset = 0;
  uint32_t row_stride = 0;
  int64_t head_stride = 0;

  KVCACHE_HD int64_t OffsetOf(uint32_t row, uint32_t head) const {
    return head * head_stride + (offset + row * row_stride);
  }
  bool AlignedTo(int64_t bytes) const { return (offset | row_stride | head_stride) % bytes == 0; }
};

// Trivially copyable, and owns nothing. PageLayout::ViewOf makes one; pass it by value.
struct PageView {
  char* data = nullptr;
  int64_t page_stride = 0;
  codec::Divider rows_per_page;
  uint32_t slots = 0;
  PerPlane<PlanePlace> planes;

  KVCACHE_HD bool Contains(int64_t slot) const { return static_cast<uint64_t>(slot) < slots; }
  KVCACHE_HD char* PageAt(uint32_t page) const { return data + page * page_stride; }

  // Where each plane of a row starts. The slot must be one that the view contains.
  KVCACHE_HD codec::RowAddress Address(int64_t slot, uint32_t head = 0) const {
    const auto [page, row] = rows_per_page.Divide(static_cast<uint32_t>(slot));
    codec::RowAddress address;
    KVCACHE_UNROLL
    for (int i = 0; i < kPlaneKinds; ++i) {
      address.planes.items[i] = PageAt(page) + planes.items[i].OffsetOf(row, head);
    }
    return address;
  }

  // Decodes values [column, column + 8) of a row, as Dequantize would. kFormat must be the
  // layout's, its width a multiple of 16, and `column` a multiple of 8. A slot that the view lacks
  // gives zeros.
  template <Format kFormat>
  KVCACHE_HD void Read8(int64_t slot, uint32_t head, uint32_t column, float* out,
                        float static_scale = 1) const {
    using Row = codec::Row<FormatSpec<kFormat>>;
    if (Contains(slot)) {
      const codec::RowAddress row = Address(slot, head);
      Row::Decode(Row::LoadPiece(row, column), column, Row::LoadOuterScale(row, static_scale), out);
    } else {
      KVCACHE_UNROLL
      for (int i = 0; i < codec::kPieceValues; ++i) out[i] = 0;
    }
  }
};

}  // namespace kvcache
