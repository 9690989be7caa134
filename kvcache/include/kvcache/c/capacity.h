#ifndef KVCACHE_C_CAPACITY_H_
#define KVCACHE_C_CAPACITY_H_

/* From a budget of memory to the sizes of a cache's pools. */

#include "kvcache/c/cache.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct {
  size_t size;
  int64_t memory;
  int64_t host_memory;
  int64_t sequences; /* 0 for the default, as are the next three. */
  int64_t batch_tokens;
  int64_t checkpoint_tokens;
  int64_t context_tokens;
  int64_t drafts;
} kvcache_budget;

/* `groups` is for a kvcache_cache_config. A model's are valid until its next fit or its end. */
typedef struct {
  size_t size;
  const kvcache_cache_group* const* groups;
  size_t group_count;
  int64_t tokens;
  int64_t host_tokens;
  double bytes_per_token;
  int64_t fixed_bytes;
  double live_bytes_per_token;
  int64_t checkpoint_bytes;
  int64_t conversations;
} kvcache_capacity;

/* Sets the counts of pages in your own groups, which `capacity` then points to. */
kvcache_status kvcache_fit(kvcache_cache_group* const* groups, size_t group_count,
                           const kvcache_budget* budget, kvcache_capacity* capacity);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_CAPACITY_H_ */
