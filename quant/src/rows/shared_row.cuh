#pragma once

#include "kvcache/codec/row.h"

namespace kvcache::internal {

// A row's address as one lane leaves it in shared memory for others: only the planes that the
// format has. Padding has no codes.
template <class Row>
struct alignas(Row::kHasBlocks != Row::kHasRowScale ? 16 : 8) SharedRow {
  static_assert(!Row::kHasTail && !Row::kRefined);
  static constexpr int kPlanes = 1 + (Row::kHasBlocks ? 1 : 0) + (Row::kHasRowScale ? 1 : 0);

  char* planes[kPlanes];

  __device__ __forceinline__ static SharedRow Of(const codec::RowAddress& row, bool is_row) {
    SharedRow shared{{is_row ? row.planes[PlaneKind::kCodes] : nullptr}};
    if constexpr (Row::kHasBlocks) shared.planes[1] = row.planes[PlaneKind::kBlockScales];
    if constexpr (Row::kHasRowScale) shared.planes[kPlanes - 1] = row.planes[PlaneKind::kRowScales];
    return shared;
  }

  __device__ __forceinline__ bool is_row() const { return planes[0] != nullptr; }

  // All of a job's rows have one `tile_gap`.
  __device__ __forceinline__ codec::RowAddress Address(uint32_t tile_gap) const {
    codec::RowAddress row{.tile_gap = tile_gap};
    row.planes[PlaneKind::kCodes] = planes[0];
    if constexpr (Row::kHasBlocks) row.planes[PlaneKind::kBlockScales] = planes[1];
    if constexpr (Row::kHasRowScale) row.planes[PlaneKind::kRowScales] = planes[kPlanes - 1];
    return row;
  }
};

}  // namespace kvcache::internal
