#pragma once

/// @file
/// Sizes a cache's page pools to fit a memory budget.

#include <span>
#include <vector>

#include "kvcache/cache.h"

namespace kvcache {

/// The memory that `Fit` may use, and the workload that the cache must serve.
///
/// The workload matters to groups with a window, exact rows or recurrent state. They need pages for
/// each running sequence, and for checkpoints: the cached copies from which a prefix hit resumes.
struct Budget {
  int64_t memory = 0;       ///< Bytes for pages on the device, from 1 to 2^50.
  int64_t host_memory = 0;  ///< Bytes for the host tier, up to 2^50, or 0 for no host tier.
  /// The most sequences that run at once, from 1 to 65,536. Each takes room in every group with a
  /// window, exact rows or recurrent state.
  int64_t sequences = 64;
  /// The most new tokens in a step, from 1 to 2^26. They take room in windows and exact rows.
  int64_t batch_tokens = 8192;
  /// The `AllocatorOptions::checkpoint_tokens` that the cache will have, from 1 to 2^30.
  int64_t checkpoint_tokens = AllocatorOptions().checkpoint_tokens;
  /// The length of a typical conversation, from 1 to 2^26. Each conversation needs checkpoints of
  /// its own, so shorter conversations start to lose hits before the cache holds
  /// `Capacity::tokens`.
  int64_t context_tokens = 2048;
  /// The most speculative drafts of one sequence in a step, from 0 to 63. Each takes a slot of
  /// recurrent state.
  int64_t drafts = 0;
};

/// What `Fit` makes of a `Budget`: groups with their pools sized, and what those pools hold.
struct Capacity {
  /// The given groups with their page counts filled in, ready for `CacheConfig::groups`.
  std::vector<CacheGroup> groups;
  int64_t tokens = 0;       ///< The tokens that the device holds, a whole number of blocks.
  int64_t host_tokens = 0;  ///< The tokens that the host tier holds, or 0 if there is none.
  /// Device bytes for each token, with its share of the checkpoints:
  /// `live_bytes_per_token + checkpoint_bytes / Budget::context_tokens`.
  double bytes_per_token = 0;
  /// Device bytes set aside for the budget's running sequences and batch, whatever is cached.
  int64_t fixed_bytes = 0;
  /// Bytes of the rows that a token keeps for as long as it is cached, without any checkpoints.
  double live_bytes_per_token = 0;
  /// Device bytes of the checkpoints of one conversation of `Budget::context_tokens`.
  int64_t checkpoint_bytes = 0;
  /// How many conversations of `Budget::context_tokens` can take turns and still hit the cache.
  int64_t conversations = 0;
};

/// Divides a budget among `groups` so that they hold as many tokens as possible. The groups' own
/// page counts are ignored, and no pages are allocated.
///
/// Fails with `kInvalidArgument` for an invalid group or budget, or if not even one block fits. In
/// the last case, the message says how much memory would be enough.
KVCACHE_API absl::StatusOr<Capacity> Fit(std::span<const CacheGroup> groups, const Budget& budget);

}  // namespace kvcache
