#pragma once

// Spreads rows over threads that walk. A thread keeps one head and 16 of its columns, and takes a
// run of tokens along the inner axis, so that it loads its channel tables once. Neighbouring
// threads cover a token's heads in order, and the threads after those take the next run.

#include <algorithm>

#include "cuda/launch.h"
#include "rows/grid.h"

namespace kvcache::internal {

inline constexpr uint32_t kWalkThreads = 128;

struct Walk {
  codec::Divider row_lanes;
  codec::Divider token_lanes;
  codec::Divider inner_runs;
  uint32_t runs = 0;
  uint32_t length = 0;  // Of each run, but for the last of an inner axis.

  // Whether a Divider can number the threads.
  static bool Fits(const RowGrid& grid, uint32_t dim) {
    return uint64_t{grid.rows} * (dim / codec::kChunkValues) < (uint64_t{1} << 31) - kWalkThreads;
  }

  // The length is a multiple of `stride`. Runs grow only while they still fill the device, since a
  // small launch waits on the length of one.
  static Walk For(const RowGrid& grid, uint32_t dim, uint32_t stride, uint32_t longest,
                  uint32_t resident_threads) {
    const uint32_t row_lanes = dim / codec::kChunkValues;
    const uint32_t inner = grid.inner.divisor();
    const uint32_t waves = grid.rows * row_lanes / std::max(resident_threads, 1U);
    const uint32_t inner_runs =
        cuda::CeilDiv(inner, std::clamp(waves / stride * stride, stride, longest));
    return {codec::Divider(row_lanes), codec::Divider(row_lanes * grid.heads.divisor()),
            codec::Divider(inner_runs), grid.tokens() / inner * inner_runs,
            cuda::RoundUp(cuda::CeilDiv(inner, inner_runs), stride)};
  }

  cuda::Shape Shape() const {
    return {{cuda::CeilDiv(runs * token_lanes.divisor(), kWalkThreads)}, kWalkThreads};
  }

  // One thread's run.
  struct Run {
    RowId first;
    uint32_t tokens;  // 0 for a spare thread, which still shuffles with the rest.
    uint32_t lane;    // In its row.

    KVCACHE_HD RowId RowAt(uint32_t step) const {
      return {first.outer, first.inner + step, first.head};
    }
  };

  KVCACHE_HD Run RunOf(const RowGrid& grid, uint32_t thread) const {
    const auto run = token_lanes.Divide(thread);
    const auto row = row_lanes.Divide(run.remainder);
    const auto axes = inner_runs.Divide(run.quotient);
    const uint32_t inner = axes.remainder * length;
    const uint32_t left = run.quotient < runs ? grid.inner.divisor() - inner : 0;
    return {{axes.quotient, inner, row.quotient}, left < length ? left : length, row.remainder};
  }
};

}  // namespace kvcache::internal
