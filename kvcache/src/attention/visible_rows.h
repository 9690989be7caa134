#pragma once

#include <cstdint>

#include "kvcache/quant/macros.h"

namespace kvcache::internal::attention {

// The rows of its sequence that one query sees in one source: [first, end), less those that a tree
// of drafts hides.
struct VisibleRows {
  static constexpr uint32_t kMostTreeTokens = 64;

  int32_t first = 0;
  int32_t end = 0;
  int32_t tree_start = 0;  // The row of bit 0 of `hidden`. It may be negative.
  uint64_t hidden = 0;

  KVCACHE_HD static VisibleRows All(int64_t length) { return {0, Clamped(length)}; }

  // For query `index` of the sequence's `count`. A `window` of 0 is none, and so is a `tree_mask`
  // of -1, which it must be past kMostTreeTokens queries.
  KVCACHE_HD static VisibleRows Causal(int64_t length, uint32_t count, uint32_t index,
                                       uint32_t window, int64_t tree_mask) {
    const int64_t start = int64_t{Clamped(length)} - count;
    const int64_t end = start + index + 1;
    const uint64_t own_and_earlier = ~uint64_t{0} >> (index < 63 ? 63 - index : 0);
    const uint64_t hidden = ~static_cast<uint64_t>(tree_mask) & own_and_earlier;
    int64_t first = window != 0 ? end - window : 0;
    // Each hidden row inside the window makes it reach one row further back.
    for (int64_t row = end - 1; window != 0 && hidden != 0 && row >= first && row >= start; --row) {
      first -= static_cast<int64_t>((hidden >> (row - start)) & 1);
    }
    return {Clamped(first), Clamped(end), static_cast<int32_t>(start), hidden};
  }

  KVCACHE_HD bool Sees(int32_t row) const {
    const uint32_t bit = static_cast<uint32_t>(row) - static_cast<uint32_t>(tree_start);
    return row >= first && row < end && (bit >= kMostTreeTokens || ((hidden >> bit) & 1) == 0);
  }

 private:
  KVCACHE_HD static int32_t Clamped(int64_t row) {
    return static_cast<int32_t>(row < 0 ? 0 : row < INT32_MAX ? row : INT32_MAX);
  }
};

}  // namespace kvcache::internal::attention
