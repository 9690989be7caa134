#pragma once

// Moves the rows of accepted drafts together, in every plane of every layer. A row's place may be
// the source of the move before it, so one worker makes all of a sequence's moves, in order, for
// its few bytes of a row. Both back ends run this code.

#include "cuda/launch.h"
#include "kvcache/device/page_view.h"

namespace kvcache::internal {

inline constexpr int kMaxBranchMoves = 64;

// One plane of a group's keys or values. It never changes, and stays on the device.
struct BranchPlane {
  char* pages;  // Of the first layer.
  int64_t layer_stride;
  int64_t page_stride;
  PlanePlace place;
  codec::Divider rows_per_page;
  uint32_t heads;
  uint32_t unit;   // The widest access that every row allows: 16, 4 or 1.
  uint32_t units;  // In one head's row.
  int64_t items;   // Units, over all layers and heads.
  int32_t group;

  // Of a slot's row in the first layer and head.
  KVCACHE_HD int64_t OffsetOf(int32_t slot) const {
    const auto [page, row] = rows_per_page.Divide(slot);
    return page * page_stride + place.OffsetOf(row, 0);
  }
};

// The host writes these in pinned memory, which the kernel reads in place.
struct StagedMove {
  int32_t from;
  int32_t to;
};

struct BranchJob {
  const BranchPlane* planes;
  const int32_t* offsets;   // [branches + 1], among a group's moves.
  const StagedMove* moves;  // [groups, move_count]
  int32_t plane_count;
  int32_t branches;
  int32_t move_count;
  int64_t most_items;  // In any plane.
};

// A move in one plane, as offsets in bytes.
struct PlacedMove {
  int64_t from;
  int64_t to;
};

KVCACHE_HD PlacedMove PlaceMove(const BranchJob& job, const BranchPlane& plane, int32_t index) {
  const StagedMove move = job.moves[int64_t{plane.group} * job.move_count + index];
  return {plane.OffsetOf(move.from), plane.OffsetOf(move.to)};
}

struct alignas(16) WideUnit {
  uint32_t words[4];
};

template <class Unit>
KVCACHE_HD void MoveUnits(char* first, const PlacedMove* moves, int32_t count) {
  for (int32_t i = 0; i < count; ++i)
    codec::Store(first + moves[i].to, codec::Load<Unit>(first + moves[i].from));
}

KVCACHE_HD void MoveItem(const BranchPlane& plane, int64_t item, const PlacedMove* moves,
                         int32_t count) {
  const int64_t row = item / plane.units;
  char* first = plane.pages + row / plane.heads * plane.layer_stride +
                row % plane.heads * plane.place.head_stride + item % plane.units * plane.unit;
  if (plane.unit == sizeof(WideUnit)) {
    MoveUnits<WideUnit>(first, moves, count);
  } else if (plane.unit == sizeof(uint32_t)) {
    MoveUnits<uint32_t>(first, moves, count);
  } else {
    MoveUnits<uint8_t>(first, moves, count);
  }
}

// Returns a cudaError_t.
int LaunchBranchJob(const BranchJob& job, cuda::Queue queue);

}  // namespace kvcache::internal
