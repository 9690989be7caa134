#pragma once

// Spreads rows over threads. A row takes `lanes` neighbouring threads and a block holds as many
// whole rows as fit, so that odd widths waste few lanes. A row too wide for a block is cut into
// tiles along blockIdx.y.

#include <algorithm>

#include "cuda/launch.h"
#include "kvcache/codec/bits.h"

namespace kvcache::internal {

inline constexpr uint32_t kMaxThreads = 256;
inline constexpr uint32_t kSmallBlock = 128;

struct Tiling {
  codec::Divider lanes;
  uint32_t rows_per_block = 1;
  uint32_t tiles = 1;
  uint32_t wave = 1;           // The blocks that the device can hold at once.
  uint32_t rows_per_warp = 0;  // If no row crosses warps, which leaves their last lanes idle.
  uint32_t tokens_ahead = 0;   // How far a kernel that prefetches for later blocks looks.

  // Lanes that shuffle among themselves come in aligned groups of `lane_group`, a power of two.
  // `resident_threads` is the device's, and sets only the wave.
  static Tiling For(uint32_t lanes_needed, uint32_t lane_group = 1, uint32_t resident_threads = 0) {
    const uint32_t tiles = cuda::CeilDiv(lanes_needed, kMaxThreads);
    const uint32_t lanes = cuda::RoundUp(cuda::CeilDiv(lanes_needed, tiles),
                                         tiles > 1 ? std::max(lane_group, 32U) : lane_group);
    // Small blocks measure faster, until too few rows fit to fill one.
    const uint32_t threads =
        lanes <= kSmallBlock / 3 || kSmallBlock % lanes == 0 ? kSmallBlock : kMaxThreads;
    return {codec::Divider(lanes), threads / lanes, tiles,
            std::max(resident_threads / threads, 1U)};
  }

  // For up to 32 lanes, whose row's maximum then takes no barrier.
  static Tiling InWarps(uint32_t lanes, uint32_t resident_threads) {
    return {codec::Divider(lanes), kSmallBlock / 32 * (32 / lanes), 1,
            std::max(resident_threads / kSmallBlock, 1U), 32 / lanes};
  }

  cuda::Shape ShapeFor(uint32_t rows) const {
    return {{cuda::CeilDiv(rows, rows_per_block), tiles},
            rows_per_warp != 0 ? kSmallBlock : cuda::RoundUp(rows_per_block * lanes.divisor(), 32)};
  }
};

inline constexpr uint32_t kMatrixSize = 128;
inline constexpr uint32_t kMatrixThreads = 256;
inline constexpr uint32_t kMatrixBlockRuns = kMatrixThreads / 32 * 16;

// For a rotation on tensor cores, rows are cut into runs of kMatrixSize values. A block loads the
// matrix once, and takes kMatrixBlockRuns runs in each of its steps.
struct MatrixTiling {
  codec::Divider row_runs;
  uint32_t runs = 0;
  uint32_t steps = 1;

  static MatrixTiling For(uint32_t rows, uint32_t dim, uint32_t resident_threads) {
    constexpr uint32_t kMostSteps = 32;
    const uint32_t runs = rows * (dim / kMatrixSize);
    const uint32_t waves = runs / std::max(resident_threads / 4, 1U);
    return {codec::Divider(dim / kMatrixSize), runs, std::clamp(waves, 1U, kMostSteps)};
  }

  cuda::Shape Shape() const {
    return {{cuda::CeilDiv(runs, steps * kMatrixBlockRuns)}, kMatrixThreads};
  }
};

}  // namespace kvcache::internal
