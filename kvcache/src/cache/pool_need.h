#pragma once

#include "kvcache/capacity.h"

namespace kvcache::internal {

// The pages that one group needs in a tier, so that a budget's sequences run and its conversations
// hit.
struct PoolNeed {
  // `all` are the cache's groups, which together decide where checkpoints are.
  static PoolNeed Of(const PoolSpec& pool, std::span<const PoolSpec> all, int64_t block_tokens,
                     const Budget& budget, Tier tier);

  // For a cache of that many tokens.
  int64_t Pages(int64_t tokens) const;

  int64_t running = 0;  // For the budget's sequences and batch.
  // A step may need this many more, and can take them from checkpoints.
  int64_t borrowed = 0;
  int64_t tokens_per_page = 0;   // Of the rows that every cached token has. 0 for none.
  int64_t checkpoint_pages = 0;  // Of one conversation.
  int64_t context_tokens = 1;
};

}  // namespace kvcache::internal
