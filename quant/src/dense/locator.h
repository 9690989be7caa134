#pragma once

// Find rows in the planes of a dense quantized tensor. rows/grid.h says what a locator does.

#include "dense/tiles.h"
#include "rows/grid.h"

namespace kvcache::internal {

// A row and its stored form have the same id.
struct DenseLocator {
  static constexpr int kMostJobs = 1;

  PerPlane<StridedRows> planes;
  // For tiled block scales, which go by a row's number. No tiles means linear scales.
  uint32_t tiles_across = 0;
  uint32_t inner_size = 0;
  uint32_t head_count = 0;

  KVCACHE_HD static void Prefetch(RowId /*id*/) {}
  KVCACHE_HD static Found Begin(RowId /*id*/) { return {0, true}; }
  KVCACHE_HD static Found Finish(Found found) { return found; }

  KVCACHE_HD codec::RowAddress Address(int64_t /*index*/, RowId id) const {
    codec::RowAddress row;
    KVCACHE_UNROLL
    for (int i = 0; i < kPlaneKinds; ++i) row.planes.items[i] = planes.items[i].At(id);
    if (tiles_across != 0) {
      const uint32_t number = (id.outer * inner_size + id.inner) * head_count + id.head;
      row.planes[PlaneKind::kBlockScales] += TiledRowOffset(number, tiles_across);
      row.tile_gap = kTileBytes - kTileColumns;
    }
    return row;
  }
};

// The same, or through indices if there are any.
struct IndexedLocator {
  DenseLocator dense;
  Indices indices;
  uint32_t index_limit = 0;

  template <bool kGuess = false>
  KVCACHE_HD Found Find(RowId id) const {
    if (indices.data == nullptr) return {0, true};
    return Found::Within(indices.At<kGuess>(id.outer, id.inner), index_limit);
  }
  KVCACHE_HD Found Guess(RowId id) const { return Find<true>(id); }

  KVCACHE_HD codec::RowAddress Address(int64_t index, RowId id) const {
    if (indices.data != nullptr) id = {0, static_cast<uint32_t>(index), id.head};
    return dense.Address(0, id);
  }
};

}  // namespace kvcache::internal
