#pragma once

/// @file
/// Not API: how far a prompt hits, wherever its entries are. The store tier shares this rule with
/// the allocator.

#include <algorithm>

#include "kvcache/allocator/prefix.h"

namespace kvcache::internal {

// The most tokens that a hit may cover. Unless the prompt sets `max_hit`, the last token counts
// only with `with_last`.
inline int64_t MostHitTokens(const Prompt& prompt, bool with_last = false) {
  const int64_t tokens = std::ssize(prompt.tokens);
  return std::clamp<int64_t>(prompt.max_hit.value_or(with_last ? tokens : tokens - 1), 0, tokens);
}

// How far a prompt's cached entries reach, in blocks.
struct Reach {
  // The blocks before the first missing one.
  int64_t unbroken = 0;
  // The blocks up to the last checkpoint within `unbroken`.
  int64_t hit = 0;
};

// Finds the reach within a prompt's first `blocks` blocks. `lacks(kind, block)` says whether that
// entry is missing, and must be false for a kind that the model does not have.
template <class Lacks>
Reach ReachOf(int64_t blocks, const Lacks& lacks) {
  Reach reach;
  while (reach.unbroken < blocks && !lacks(EntryKind::kBlock, reach.unbroken)) ++reach.unbroken;
  reach.hit = reach.unbroken;
  while (reach.hit > 0 && lacks(EntryKind::kCheckpoint, reach.hit - 1)) --reach.hit;
  return reach;
}

}  // namespace kvcache::internal
