#pragma once

// Blackwell's block-scale layout: tiles of 128 rows by 4 columns, 512 bytes each, in row order.

#include "cuda/launch.h"
#include "kvcache/codec/bits.h"
#include "kvcache/quant/tensor.h"

namespace kvcache::internal {

inline constexpr uint32_t kTileRows = 128;
inline constexpr uint32_t kTileColumns = 4;
inline constexpr uint32_t kTileBytes = kTileRows * kTileColumns;

// The offset of a row's first scale. Each later run of four is kTileBytes on.
KVCACHE_HD int64_t TiledRowOffset(uint32_t row, uint32_t tiles_across) {
  return int64_t{row / kTileRows * tiles_across} * kTileBytes +
         (row % 32 * 16 + row % kTileRows / 32 * kTileColumns);
}

struct RetileJob {
  char* linear;
  char* tiled;
  int64_t row_stride;
  int64_t column_stride;
  uint32_t rows;
  uint32_t columns;
  codec::Divider tiles_across;
  uint32_t runs;  // Of four scales, padding included.
  bool to_tiled;

  KVCACHE_HD void MoveRun(uint32_t run) const {
    const auto [row, tile] = tiles_across.Divide(run);
    char* in_tile =
        tiled + TiledRowOffset(row, tiles_across.divisor()) + int64_t{tile} * kTileBytes;
    KVCACHE_UNROLL
    for (uint32_t i = 0; i < kTileColumns; ++i) {
      const uint32_t column = tile * kTileColumns + i;
      const bool padding = row >= rows || column >= columns;
      const int64_t offset = row * row_stride + column * column_stride;
      if (to_tiled) {
        in_tile[i] = padding ? char{0} : linear[offset];
      } else if (!padding) {
        linear[offset] = in_tile[i];
      }
    }
  }
};

// Returns a cudaError_t.
int LaunchRetile(const RetileJob& job, cuda::Queue queue);

}  // namespace kvcache::internal
