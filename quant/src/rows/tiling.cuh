#pragma once

// A thread's place in a Tiling, and reductions over the lanes of its row.

#include "cuda/launch.cuh"
#include "rows/grid.h"
#include "rows/tiling.h"

namespace kvcache::internal {

// Whether this block may start while the previous kernel runs, and has time for a prefetch.
__device__ __forceinline__ bool StartsEarly([[maybe_unused]] const Tiling& tiling) {
#if __CUDA_ARCH__ >= 900
  return blockIdx.x < tiling.wave;
#else
  return false;
#endif
}

// A thread's place among the lanes of its row.
struct RowLanes {
  uint32_t lanes;
  uint32_t lane;
  uint32_t row_in_block;
};

// One thread's place. A thread with no row is given the last one, so that it can load and shuffle
// with the rest; it must not store.
struct Seat : RowLanes {
  bool has_row;
  RowId id;

  // `in_warps` says at compile time that the tiling is Tiling::InWarps.
  __device__ __forceinline__ Seat(const Tiling& tiling, const RowGrid& grid,
                                  bool in_warps = false) {
    lanes = tiling.lanes.divisor();
    const auto place = tiling.lanes.Divide(in_warps ? threadIdx.x % 32 : threadIdx.x);
    lane = place.remainder;
    row_in_block = place.quotient + (in_warps ? threadIdx.x / 32 * tiling.rows_per_warp : 0);
    const uint32_t row = blockIdx.x * tiling.rows_per_block + row_in_block;
    has_row = place.quotient < (in_warps ? tiling.rows_per_warp : tiling.rows_per_block) &&
              row < grid.rows;
    id = grid.Split(min(row, grid.rows - 1));
  }

  // One thread for each token reports its faults.
  __device__ __forceinline__ bool reports() const {
    return has_row && lane == 0 && id.head == 0 && blockIdx.y == 0;
  }
};

// The largest magnitude in each aligned group of `lanes` lanes, a power of two up to 32.
__device__ __forceinline__ float MaxInGroup(float magnitude, uint32_t lanes) {
  if (lanes == 32) {
    return codec::FloatOf(__reduce_max_sync(cuda::kFullWarp, codec::BitsOf(magnitude)));
  }
#pragma unroll
  for (int distance = 1; distance < 16; distance *= 2) {
    if (distance >= lanes) break;
    magnitude =
        codec::MaxMagnitude(magnitude, __shfl_xor_sync(cuda::kFullWarp, magnitude, distance));
  }
  return magnitude;
}

// The largest magnitude in a row that lies inside a warp, whose lanes form a ring.
__device__ __forceinline__ float MaxInWarpRow(float magnitude, const RowLanes& seat) {
#pragma unroll
  for (uint32_t distance = 1; distance < 32; distance *= 2) {
    if (distance >= seat.lanes) break;
    const uint32_t other =
        threadIdx.x + distance - (seat.lane + distance >= seat.lanes ? seat.lanes : 0);
    magnitude = codec::MaxMagnitude(magnitude, __shfl_sync(cuda::kFullWarp, magnitude, other));
  }
  return magnitude;
}

// The largest magnitude in the thread's row. The whole block calls it, at most once.
__device__ __forceinline__ float MaxInRow(float magnitude, const RowLanes& seat) {
  if (seat.lanes <= 32 && (seat.lanes & (seat.lanes - 1)) == 0) {
    return MaxInGroup(magnitude, seat.lanes);
  }
  // Rows cross warps. The first lane of each row's share of a warp folds it into shared memory.
  __shared__ uint32_t row_max[kMaxThreads];
  if (seat.lane == 0) row_max[seat.row_in_block] = 0;
  __syncthreads();
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float other = __shfl_down_sync(cuda::kFullWarp, magnitude, distance);
    if (seat.lane + distance < seat.lanes) magnitude = codec::MaxMagnitude(magnitude, other);
  }
  if (seat.lane == 0 || threadIdx.x % 32 == 0) {
    atomicMax(&row_max[seat.row_in_block], codec::BitsOf(magnitude));
  }
  __syncthreads();
  return codec::FloatOf(row_max[seat.row_in_block]);
}

// The sum over the thread's row, whose lanes are a power of two. The whole block calls it, at most
// once.
__device__ __forceinline__ float SumInRow(float value, const RowLanes& seat) {
  for (uint32_t distance = 1; distance < min(seat.lanes, 32U); distance *= 2) {
    value += __shfl_xor_sync(cuda::kFullWarp, value, distance);
  }
  const uint32_t warps = seat.lanes / 32;
  if (warps <= 1) return value;
  __shared__ float warp_sums[kMaxThreads / 32];
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  value = warp_sums[seat.row_in_block * warps + threadIdx.x % warps];
  for (uint32_t distance = 1; distance < warps; distance *= 2) {
    value += __shfl_xor_sync(cuda::kFullWarp, value, distance);
  }
  return value;
}

}  // namespace kvcache::internal
