#pragma once

// Spreads rows over threads. A row takes `lanes` neighbouring threads and a block holds as many
// whole rows as fit, so that odd widths waste few lanes. A row too wide for a block is cut into
// tiles along blockIdx.y.

#include <algorithm>

#include "cuda/launch.h"
#include "kvcache/codec/bits.h"

namespace kvcache::internal {

inline constexpr uint32_t kMaxThreads = 256;

struct Tiling {
  codec::Divider lanes;
  uint32_t rows_per_block = 1;
  uint32_t tiles = 1;
  uint32_t wave = 1;  // The blocks that the device can hold at once.

  // Lanes that shuffle among themselves come in aligned groups of `lane_group`, a power of two.
  // `resident_threads` is the device's, and sets only the wave.
  static Tiling For(uint32_t lanes_needed, uint32_t lane_group = 1, uint32_t resident_threads = 0) {
    const uint32_t tiles = cuda::CeilDiv(lanes_needed, kMaxThreads);
    const uint32_t lanes = cuda::RoundUp(cuda::CeilDiv(lanes_needed, tiles),
                                         tiles > 1 ? std::max(lane_group, 32U) : lane_group);
    // Small blocks measure faster, until too few rows fit to fill one.
    constexpr uint32_t kSmall = kMaxThreads / 2;
    const uint32_t threads = lanes <= kSmall / 3 || kSmall % lanes == 0 ? kSmall : kMaxThreads;
    return {codec::Divider(lanes), threads / lanes, tiles,
            std::max(resident_threads / threads, 1U)};
  }

  cuda::Shape ShapeFor(uint32_t rows) const {
    return {{cuda::CeilDiv(rows, rows_per_block), tiles},
            cuda::RoundUp(rows_per_block * lanes.divisor(), 32)};
  }
};

}  // namespace kvcache::internal
