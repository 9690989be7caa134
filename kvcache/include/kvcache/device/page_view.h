#pragma once

/// @file
/// Reads pages in place from your own CUDA kernel, or from host code. This header needs only C++20,
/// and code that includes it need not link the library.

#include <cstdint>

#include "kvcache/codec/row.h"

namespace kvcache {

/// Where one plane, such as the codes or the block scales, lies within a page.
struct PlanePlace {
  uint32_t offset = 0;      ///< Bytes from the start of the page to the start of the plane.
  uint32_t row_stride = 0;  ///< Bytes from one token to the next, within a head.
  int64_t head_stride = 0;  ///< Bytes from one head to the next, within a token.

  /// Returns where a row's part of the plane starts, in bytes from the start of the page. `row` is
  /// the token's index within the page. The arguments are not checked.
  KVCACHE_HD int64_t OffsetOf(uint32_t row, uint32_t head) const {
    return head * head_stride + (offset + row * row_stride);
  }
  /// Returns whether the offset and both strides are multiples of `bytes`, a power of two. Only
  /// host code can call it.
  bool AlignedTo(int64_t bytes) const { return (offset | row_stride | head_stride) % bytes == 0; }
};

/// A view of an array of pages, for reading rows in place. `PageLayout::ViewOf` makes one. It owns
/// nothing and is trivially copyable, so pass it to a kernel by value.
struct PageView {
  char* data = nullptr;     ///< The start of the first page.
  int64_t page_stride = 0;  ///< Bytes from one page to the next. It is 0 if there is one page.
  /// The layout's rows per page, prepared for fast division of a slot into its page and row.
  codec::Divider rows_per_page;
  uint32_t slots = 0;           ///< The number of slots: pages times rows per page.
  PerPlane<PlanePlace> planes;  ///< Where each of the format's planes lies within a page.

  /// Returns whether `slot` is from 0 to `slots - 1`.
  KVCACHE_HD bool Contains(int64_t slot) const { return static_cast<uint64_t>(slot) < slots; }
  /// Returns the address of a page. `page` is not checked.
  KVCACHE_HD char* PageAt(uint32_t page) const { return data + page * page_stride; }

  /// Returns where each plane of one row starts, in the result's `planes`, indexed by `PlaneKind`.
  /// Only the format's own planes have a useful address. `slot` must be one that the view
  /// `Contains`, and `head` is not checked.
  KVCACHE_HD codec::RowAddress Address(int64_t slot, uint32_t head = 0) const {
    const auto [page, row] = rows_per_page.Divide(static_cast<uint32_t>(slot));
    codec::RowAddress address;
    KVCACHE_UNROLL
    for (int i = 0; i < kPlaneKinds; ++i) {
      address.planes.items[i] = PageAt(page) + planes.items[i].OffsetOf(row, head);
    }
    return address;
  }

  /// Decodes the values `[column, column + 8)` of one row into the eight floats at `out`, as
  /// `Dequantize` would with no rotation or channels. A slot outside the view gives zeros.
  ///
  /// `kFormat` must be the layout's format, the row's width a multiple of 16, and `column` a
  /// multiple of 8 within the row. Neither these nor `head` are checked. `static_scale` is the
  /// scale that `fp8_static` or `nvfp4_static` rows were stored with; other formats ignore it.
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
