#include "paged/move.h"
#include "rows/tiling.cuh"

namespace kvcache::internal {
namespace {

struct MoveArguments {
  Tiling tiling;
  MoveJob job;
};

__device__ __forceinline__ uint4 LoadUnit(const char* address, uint32_t unit) {
  if (unit == 16) return codec::Load<uint4>(address);
  return {unit == 4 ? codec::Load<uint32_t>(address) : codec::Load<uint8_t>(address), 0, 0, 0};
}

__device__ __forceinline__ void StoreUnit(char* address, uint32_t unit, uint4 bits) {
  if (unit == 16) {
    codec::Store(address, bits);
  } else if (unit == 4) {
    codec::Store(address, bits.x);
  } else {
    codec::Store(address, static_cast<uint8_t>(bits.x));
  }
}

// A lane loads kCodeUnits units of codes and one of each other plane before it stores any. That is
// the whole row in the tuned shapes; a loop takes what is left in the others.
template <Direction kDirection, int kPlanes>
__global__ void __launch_bounds__(kMaxThreads)
    MoveKernel(const __grid_constant__ MoveArguments arguments, cuda::Release release) {
  constexpr bool kInto = kDirection == Direction::kIntoPages;
  const auto& [tiling, job] = arguments;
  const Seat seat(tiling, job.grid);
  cuda::AwaitPreviousKernel(release);
  if (!seat.has_row) return;
  const Found found = job.locator.Find(seat.id);
  if (found.is_bad() && seat.reports()) job.faults.BadIndex(found.index);
  if (job.Skips(found, kDirection)) return;

  const char* from[kPlanes];
  char* to[kPlanes];
  uint4 held[kPlanes][kCodeUnits]{};
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    const MovedPlane& plane = job.planes[p];
    char* inside = plane.Inside(job.locator.pages, found.index, seat.id);
    char* outside = plane.outside.At(seat.id);
    from[p] = kInto ? outside : inside;
    to[p] = kInto ? inside : outside;
#pragma unroll
    for (int i = 0; i < (p == 0 ? kCodeUnits : 1); ++i) {
      const uint32_t at = (seat.lane + i * seat.lanes) * plane.unit;
      if (found.is_row && at < plane.bytes) held[p][i] = LoadUnit(from[p] + at, plane.unit);
    }
  }
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    const MovedPlane& plane = job.planes[p];
    const uint32_t step = seat.lanes * plane.unit;
    uint32_t at = seat.lane * plane.unit;
#pragma unroll
    for (int i = 0; i < (p == 0 ? kCodeUnits : 1); ++i, at += step) {
      if (at < plane.bytes) StoreUnit(to[p] + at, plane.unit, held[p][i]);
    }
#pragma unroll 1
    for (; at < plane.bytes; at += step) {
      StoreUnit(to[p] + at, plane.unit,
                found.is_row ? LoadUnit(from[p] + at, plane.unit) : uint4{});
    }
  }
}

template <Direction kDirection>
int LaunchMoveKernel(const MoveJob& job, const MoveChoice& choice, cuda::Queue queue) {
  const cuda::Shape shape = choice.tiling.ShapeFor(job.grid.rows);
  const MoveArguments arguments{choice.tiling, job};
  return choice.two_planes
             ? cuda::Launch<MoveKernel<kDirection, 2>>(shape, queue, arguments)
             : cuda::Launch<MoveKernel<kDirection, kMaxPlanesInFormat>>(shape, queue, arguments);
}

}  // namespace

int LaunchMove(const MoveJob& job, Direction direction, const MoveChoice& choice,
               cuda::Queue queue) {
  return direction == Direction::kIntoPages
             ? LaunchMoveKernel<Direction::kIntoPages>(job, choice, queue)
             : LaunchMoveKernel<Direction::kOutOfPages>(job, choice, queue);
}

}  // namespace kvcache::internal
