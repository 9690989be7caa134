#pragma once

/// @file
/// Not API: which checkpoints a sequence leaves near the end of its prompt and of its reply. `Fit`
/// and the store tier share this rule with the allocator.

// At each of those two ends:
//
//   blocks       |    |    |    |    |    |    |  end
//   checkpoints            s    s    s    *    *
//
// The main checkpoints (*) serve the next turn, a resent prompt, and a hit that must end one block
// early. The spare ones (s) serve a prompt that diverges a little further back. Neighbouring
// checkpoints share most of their pages on the device, and would share none in the host tier or a
// store. So a spare one is copied there only if it has been hit.

#include <algorithm>

#include "kvcache/allocator/page_allocator.h"

namespace kvcache::internal {

// The checkpoints at an end that are not spare.
inline constexpr int64_t kMainCheckpoints = 2;
// The most checkpoints at an end, main and spare together.
inline constexpr int64_t kMostEndCheckpoints = 5;

// How many checkpoints a sequence leaves at each end. Spare ones reach back at most half the widest
// window. A model with recurrent state gets no spare ones, because snapshots share no pages.
inline int64_t EndCheckpoints(std::span<const PoolSpec> groups, int64_t block_tokens) {
  int64_t widest = 0;
  for (const PoolSpec& group : groups) {
    if (group.recurrence.has_value()) return kMainCheckpoints;
    widest = std::max(widest, group.window.value_or(Window{}).tokens);
  }
  return std::clamp(widest / 2 / block_tokens + 1, kMainCheckpoints, kMostEndCheckpoints);
}

}  // namespace kvcache::internal
