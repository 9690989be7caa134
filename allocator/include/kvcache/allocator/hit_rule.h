#pragma once

// How far a prompt hits, wherever its entries are. The store tier shares this with the allocator;
// it is not API.

#include <algorithm>

#include "kvcache/allocator/prefix.h"

namespace kvcache::internal {

inline int64_t MostHitTokens(const Prompt& prompt, bool with_last = false) {
  const int64_t tokens = std::ssize(prompt.tokens);
  return std::clamp<int64_t>(prompt.max_hit.value_or(with_last ? tokens : tokens - 1), 0, tokens);
}

// In blocks.
struct Reach {
  int64_t unbroken = 0;  // How far no block is missing.
  int64_t hit = 0;       // The last checkpoint within that.
};

// `lacks(kind, block)` is false for a kind that the model does not have.
template <class Lacks>
Reach ReachOf(int64_t blocks, const Lacks& lacks) {
  Reach reach;
  while (reach.unbroken < blocks && !lacks(EntryKind::kBlock, reach.unbroken)) ++reach.unbroken;
  reach.hit = reach.unbroken;
  while (reach.hit > 0 && lacks(EntryKind::kCheckpoint, reach.hit - 1)) --reach.hit;
  return reach;
}

}  // namespace kvcache::internal
