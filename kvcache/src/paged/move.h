#pragma once

// Moves stored rows between pages and the caller's planes, whatever their format.

#include "cuda/launch.h"
#include "paged/locators.h"
#include "rows/tiling.h"

namespace kvcache::internal {

inline constexpr int kMaxPlanesInFormat = 4;
inline constexpr int kCodeUnits = 2;  // That a lane has in flight.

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

enum class Direction : uint8_t { kIntoPages, kOutOfPages };

struct MoveJob {
  RowGrid grid;
  SelectionLocator locator;
  MovedPlane planes[kMaxPlanesInFormat];  // Codes first.
  FaultSink faults;
  bool skip_padding = false;

  // A gather writes zeros for any other row that it does not find.
  KVCACHE_HD bool Skips(Found found, Direction direction) const {
    return !found.is_row &&
           (direction == Direction::kIntoPages || (skip_padding && !found.is_bad()));
  }
};

struct MoveChoice {
  Tiling tiling;
  bool two_planes;  // As in fp8. That kernel has registers for more rows in flight.
};

inline MoveChoice ChooseMove(const MoveJob& job) {
  const MovedPlane& codes = job.planes[0];
  return {Tiling::For(std::min(cuda::CeilDiv(codes.bytes, kCodeUnits * codes.unit), kMaxThreads)),
          job.planes[2].bytes == 0};
}

// Returns a cudaError_t.
int LaunchMove(const MoveJob& job, Direction direction, const MoveChoice& choice,
               cuda::Queue queue);

}  // namespace kvcache::internal
