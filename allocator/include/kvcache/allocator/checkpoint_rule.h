#pragma once

// Which checkpoints a sequence leaves near the end of its prompt, and of its reply. Fit and the
// store tier share this with the allocator; it is not API.
//
//   blocks       |    |    |    |    |    |    |  end
//   checkpoints            s    s    s    *    *
//
// The last two (*) serve the next turn, a resent prompt, and a hit that must end one block early.
// The spare ones (s) serve a prompt that parts a little further back. They share most of their
// pages on the device and would share none elsewhere, so they stay there unless they are hit.

#include <algorithm>

#include "kvcache/allocator/page_allocator.h"

namespace kvcache::internal {

inline constexpr int64_t kMainCheckpoints = 2;
inline constexpr int64_t kMostEndCheckpoints = 5;

// How many an end has. Spare ones reach back half a window at most, and snapshots of recurrent
// state, which share nothing, have none.
inline int64_t EndCheckpoints(std::span<const PoolSpec> groups, int64_t block_tokens) {
  int64_t widest = 0;
  for (const PoolSpec& group : groups) {
    if (group.recurrence.has_value()) return kMainCheckpoints;
    widest = std::max(widest, group.window.value_or(Window{}).tokens);
  }
  return std::clamp(widest / 2 / block_tokens + 1, kMainCheckpoints, kMostEndCheckpoints);
}

}  // namespace kvcache::internal
