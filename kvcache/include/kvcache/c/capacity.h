#ifndef KVCACHE_C_CAPACITY_H_
#define KVCACHE_C_CAPACITY_H_

/**
 * @file
 * Sizing a cache's pools of pages from a budget of memory.
 */

#include "kvcache/c/cache.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * The memory that a cache may take, and the load that it must serve. Windows, exact rows and
 * recurrent state take room for each running sequence, and for each cached conversation's
 * checkpoints.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The bytes for pages on the device. It has no default. */
  int64_t memory;
  /** The bytes for pages in the host tier. 0 for no host tier. */
  int64_t host_memory;
  /** The sequences that run at once. 0 for 64. */
  int64_t sequences;
  /** The new tokens in one step, over all its sequences. 0 for 8,192. */
  int64_t batch_tokens;
  /** The `checkpoint_tokens` of the cache's `kvcache_allocator_options`. 0 for 8,192. */
  int64_t checkpoint_tokens;
  /**
   * A typical conversation's length. Each conversation needs checkpoints of its own, so shorter
   * ones lose their hits before the cache holds its stated tokens. 0 for 2,048.
   */
  int64_t context_tokens;
  /** Each sequence's drafts in a step, up to 63. Each draft takes a slot of recurrent state. */
  int64_t drafts;
} kvcache_budget;

/** What fits in a budget, from `kvcache_fit` or `kvcache_model_fit`. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * The groups with their numbers of pages set, for a `kvcache_cache_config`. After `kvcache_fit`
   * this is your own array. After `kvcache_model_fit` the model owns it all, until that model is
   * fitted again or destroyed.
   */
  const kvcache_cache_group* const* groups;
  /** The number of items in `groups`. */
  size_t group_count;
  /** The tokens that the device holds. */
  int64_t tokens;
  /** The tokens that the host tier holds. */
  int64_t host_tokens;
  /** The bytes of a cached token: `live_bytes_per_token`, plus its share of `checkpoint_bytes`. */
  double bytes_per_token;
  /** The device's bytes for the windows and states of the budget's running sequences and batch. */
  int64_t fixed_bytes;
  /** The bytes of the rows that a token has for as long as it is cached. */
  double live_bytes_per_token;
  /** The bytes of the checkpoints of one conversation of `context_tokens`. */
  int64_t checkpoint_bytes;
  /** How many conversations of `context_tokens` can take turns on the device and all still hit. */
  int64_t conversations;
} kvcache_capacity;

/**
 * Shares a budget among your own `groups`, and fills `capacity`, which then points to them. It
 * overwrites each group's `num_pages`, `host_pages`, `keep_pages` and `keep_host_pages`. If not
 * even one block fits, it gives `KVCACHE_INVALID_ARGUMENT`, and the message says how much memory
 * would do.
 */
kvcache_status kvcache_fit(kvcache_cache_group* const* groups, size_t group_count,
                           const kvcache_budget* budget, kvcache_capacity* capacity);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_CAPACITY_H_ */
