#pragma once

// Moves stored rows between pages and the caller's planes, whatever their format.

#include "paged/locators.h"

namespace kvcache::internal {

inline constexpr int kMaxPlanesInFormat = 4;

struct MovedPlane {
  PlanePlace inside;
  StridedRows outside;
  uint32_t bytes = 0;  // Of a row. 0 if there is no plane.
  uint32_t unit = 1;   // The widest access that every row allows: 16, 4 or 1.

  KVCACHE_HD char* Inside(const PageView& pages, int64_t slot, RowId id) const {
    const auto [page, row] = pages.rows_per_page.Divide(static_cast<uint32_t>(slot));
    return pages.PageAt(page) + inside.OffsetOf(row, id.head);
  }
};

struct MoveJob {
  RowGrid grid;
  SelectionLocator locator;
  MovedPlane planes[kMaxPlanesInFormat];  // Codes first.
  FaultSink faults;
};

enum class Direction : uint8_t { kIntoPages, kOutOfPages };

// Returns a cudaError_t.
int LaunchMove(const MoveJob& job, Direction direction, Stream stream);

}  // namespace kvcache::internal
