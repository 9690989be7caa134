#pragma once

// From a budget of memory to the sizes of a cache's pools.

#include <span>
#include <vector>

#include "kvcache/cache.h"

namespace kvcache {

struct Budget {
  int64_t memory = 0;  // In bytes, for the pages on the device.
  int64_t host_memory = 0;
  // Windows, exact rows and state take room for each running sequence and each token of a step.
  int64_t sequences = 64;
  int64_t batch_tokens = 8192;
  int64_t checkpoint_tokens = AllocatorOptions().checkpoint_tokens;
  // A typical conversation's length. Each conversation needs checkpoints of its own, so shorter
  // ones than this lose hits before the cache holds its stated tokens.
  int64_t context_tokens = 2048;
  int64_t drafts = 0;  // For each sequence in a step. Each takes a slot of recurrent state.
};

struct Capacity {
  std::vector<CacheGroup> groups;
  int64_t tokens = 0;
  int64_t host_tokens = 0;
  double bytes_per_token = 0;  // With its share of the checkpoints.
  int64_t fixed_bytes = 0;     // For the budget's sequences and batch.
  // The two parts of `bytes_per_token`: rows that a token has as long as it is cached, and the
  // checkpoints of one conversation of `context_tokens`.
  double live_bytes_per_token = 0;
  int64_t checkpoint_bytes = 0;
  int64_t conversations = 0;  // Of `context_tokens`, that can take turns and still hit.
};

// Shares a budget among groups, whose own counts of pages do not matter. If not even one block
// fits, it gives kInvalidArgument, and says how much memory would do.
KVCACHE_API absl::StatusOr<Capacity> Fit(std::span<const CacheGroup> groups, const Budget& budget);

}  // namespace kvcache
