#ifndef KVCACHE_C_PAGE_ALLOCATOR_H_
#define KVCACHE_C_PAGE_ALLOCATOR_H_

/* Sequences, steps and prefixes. */

#include "kvcache/c/prefix.h"
#include "kvcache/c/step.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/* One of its own, or that of a cache. On a cache's, calls also do what the cache does. */
typedef struct kvcache_page_allocator kvcache_page_allocator;

typedef struct {
  size_t size;
  int64_t tokens;
  int64_t stride; /* 0 for 1. */
  int64_t tail_only;
  int64_t keep_first;
  int64_t chunked;
} kvcache_window;

typedef struct {
  size_t size;
  int64_t snapshot_tokens; /* 0 for 64. */
  int64_t in_place;
} kvcache_recurrence;

typedef struct {
  size_t size;
  int64_t num_pages;
  int64_t rows_per_page; /* 0 for 64. */
  int64_t ratio;         /* 0 for 1. */
  const kvcache_window* window;
  int64_t host_pages;
  const kvcache_recurrence* recurrence; /* Null for a group of rows. */
} kvcache_pool_spec;

typedef struct {
  size_t size;
  const char* eviction;      /* "adaptive" by default, or "lru". */
  int64_t checkpoint_tokens; /* 0 for the default. */
  int64_t max_events;
  int64_t detailed_events;
} kvcache_allocator_options;

typedef struct {
  size_t size;
  uint64_t sequence;
  int64_t length;
  int64_t reserved_length;
  int64_t pages;
  double seconds;
  int32_t pinned;
  int32_t suspended;
} kvcache_sequence_info;

typedef struct {
  const char* name;
  const char* value;
} kvcache_label;

kvcache_status kvcache_page_allocator_create(const kvcache_pool_spec* const* groups,
                                             size_t group_count,
                                             const kvcache_allocator_options* options,
                                             kvcache_page_allocator** allocator);
/* Does nothing to a cache's. */
void kvcache_page_allocator_destroy(kvcache_page_allocator* allocator);
/* Both are allocators of their own, or both are caches'. */
kvcache_status kvcache_take_over(kvcache_page_allocator* allocator, kvcache_page_allocator* other);

kvcache_status kvcache_add_sequence(kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                                    uint64_t* sequence);
kvcache_status kvcache_append_tokens(kvcache_page_allocator* allocator, uint64_t sequence,
                                     int64_t position, const int32_t* tokens, size_t token_count,
                                     const kvcache_media* media, size_t media_count);
/* `tokens` is [count, width], and a negative id ends a row. It appends to all or to none. */
kvcache_status kvcache_append_batch(kvcache_page_allocator* allocator, const uint64_t* sequences,
                                    const int64_t* positions, size_t count, const int32_t* tokens,
                                    size_t width);
/* A sequence that has computed nothing yet takes what has been published since it was added. */
kvcache_status kvcache_catch_up(kvcache_page_allocator* allocator, uint64_t sequence,
                                kvcache_match* match);
/* A length of -1 is all of it. */
kvcache_status kvcache_fork(kvcache_page_allocator* allocator, uint64_t sequence, int64_t length,
                            uint64_t* child);
kvcache_status kvcache_truncate(kvcache_page_allocator* allocator, uint64_t sequence,
                                int64_t length);
kvcache_status kvcache_release(kvcache_page_allocator* allocator, uint64_t sequence);
kvcache_status kvcache_suspend(kvcache_page_allocator* allocator, uint64_t sequence);
kvcache_status kvcache_resume(kvcache_page_allocator* allocator, uint64_t sequence);

/* For an allocator of its own: a cache has kvcache_cache_reserve. `plans` has one for each group,
 * and what they point to is valid until the allocator next changes. */
kvcache_status kvcache_reserve(kvcache_page_allocator* allocator, const kvcache_growth* batch,
                               size_t count, kvcache_step_plan* const* plans);
/* The same where drafts may branch: `parents` has the node that each draft of the batch follows. */
kvcache_status kvcache_reserve_trees(kvcache_page_allocator* allocator, const kvcache_growth* batch,
                                     size_t count, const int32_t* parents, size_t parent_count,
                                     kvcache_step_plan* const* plans);
/* What a reserve would take and lack. `needs` has one for each group, those of exact rows too. */
kvcache_status kvcache_dry_run(kvcache_page_allocator* allocator, const kvcache_growth* batch,
                               size_t count, kvcache_page_need* needs, size_t group_count);
kvcache_status kvcache_commit(kvcache_page_allocator* allocator, uint64_t step,
                              const int64_t* accepted, size_t count);
/* Keeps one branch of each sequence's drafts. `nodes` is [count, width], padded with -1. A
 * cache moves the rows itself, and takes null `moves`. An allocator of its own fills one for each
 * group, valid until it next changes. */
kvcache_status kvcache_commit_nodes(kvcache_page_allocator* allocator, uint64_t step,
                                    const int32_t* nodes, size_t count, size_t width,
                                    kvcache_row_moves* const* moves);
kvcache_status kvcache_abort(kvcache_page_allocator* allocator, uint64_t step);
/* kvcache_abort for a step whose kernels never started, even one that updates state in place. */
kvcache_status kvcache_cancel(kvcache_page_allocator* allocator, uint64_t step);
/* How many of a sequence's next `tokens` to reserve so that no checkpoint is skipped. */
kvcache_status kvcache_next_chunk(const kvcache_page_allocator* allocator, uint64_t sequence,
                                  int64_t tokens, int64_t* chunk);
kvcache_status kvcache_latest_transfers(const kvcache_page_allocator* allocator, int32_t group,
                                        kvcache_transfers* transfers);

/* For an allocator of its own: a cache has kvcache_cache_export_payloads and its inverse. These two
 * plan the copies, which kvcache_latest_transfers then has. */
kvcache_status kvcache_export_entries(kvcache_page_allocator* allocator,
                                      const kvcache_entry* entries, size_t count);
kvcache_status kvcache_import_entries(kvcache_page_allocator* allocator,
                                      const kvcache_entry* entries, size_t count);
kvcache_status kvcache_pages_in_entry(const kvcache_page_allocator* allocator, int32_t group,
                                      int64_t* pages);

kvcache_status kvcache_lookup(const kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                              kvcache_match* match);
kvcache_status kvcache_pin(kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                           uint64_t* sequence);
kvcache_status kvcache_drop_cached(kvcache_page_allocator* allocator);
/* For new weights: nothing computed so far is ever hit or saved again. Sequences can go on. */
kvcache_status kvcache_invalidate(kvcache_page_allocator* allocator);
/* The same for one tenant or adapter, but stores keep their records. */
kvcache_status kvcache_drop_prefixes(kvcache_page_allocator* allocator,
                                     const kvcache_prefix_owner* owner);
/* Moves the only clock that the allocator has, and ends the priorities and lifetimes that are over.
 */
kvcache_status kvcache_set_time(kvcache_page_allocator* allocator, double seconds);
kvcache_status kvcache_find(const kvcache_page_allocator* allocator, const kvcache_entry* entry,
                            int32_t* tier);
/* 0 for a null allocator. */
int64_t kvcache_block_tokens(const kvcache_page_allocator* allocator);

/* What these six point to is valid until this allocator's next call of any of them, or change. */
kvcache_status kvcache_take_events(kvcache_page_allocator* allocator,
                                   const kvcache_prefix_event* const** events, size_t* count);
kvcache_status kvcache_keys_of(kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                               const kvcache_prefix_key** keys, size_t* count);
kvcache_status kvcache_published_keys(kvcache_page_allocator* allocator, uint64_t sequence,
                                      const kvcache_prefix_key** keys, size_t* count);
kvcache_status kvcache_prometheus(kvcache_page_allocator* allocator, const char** text);
kvcache_status kvcache_prometheus_with_labels(kvcache_page_allocator* allocator,
                                              const kvcache_label* labels, size_t count,
                                              const char** text);
kvcache_status kvcache_sequences(kvcache_page_allocator* allocator,
                                 const kvcache_sequence_info* const** sequences, size_t* count);

kvcache_status kvcache_length(const kvcache_page_allocator* allocator, uint64_t sequence,
                              int64_t* length);
kvcache_status kvcache_reserved_length(const kvcache_page_allocator* allocator, uint64_t sequence,
                                       int64_t* length);
kvcache_status kvcache_page_table(const kvcache_page_allocator* allocator, uint64_t sequence,
                                  int32_t group, const int32_t** pages, size_t* count);
kvcache_status kvcache_free_pages(const kvcache_page_allocator* allocator, int32_t group,
                                  int64_t* pages);
/* Such as "hit_tokens_total". `group` is -1 for a metric that is not of one group. */
kvcache_status kvcache_metric(const kvcache_page_allocator* allocator, const char* name,
                              int32_t group, int64_t* value);
kvcache_status kvcache_audit(const kvcache_page_allocator* allocator);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_PAGE_ALLOCATOR_H_ */
