#ifndef KVCACHE_C_OFFLOAD_H_
#define KVCACHE_C_OFFLOAD_H_

/* A host tier, and a store behind it, for pages that an engine owns. */

#include "kvcache/c/record.h"
#include "kvcache/c/record_store.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct kvcache_offload_index kvcache_offload_index;
typedef struct kvcache_offload_pool kvcache_offload_pool;
typedef struct kvcache_offload_job kvcache_offload_job;

/* The engine's own keys, one after another in the order of their prefix. */
typedef struct {
  size_t size;
  const void* bytes;
  size_t key_bytes; /* Of each: 1 to 1,024. */
  size_t count;
} kvcache_block_keys;

enum { KVCACHE_BLOCK_ABSENT = 0, KVCACHE_BLOCK_PENDING = 1, KVCACHE_BLOCK_READY = 2 };

/* What a pool tells its index. The arrays have an item for each group, and live as long as the
 * pool. An index reads neither `page_bytes` nor `block_bytes`. */
typedef struct {
  size_t size;
  int64_t num_pages;
  int64_t page_bytes;
  size_t groups;
  const int32_t* pages_per_block;
  const int64_t* block_bytes;
} kvcache_offload_shape;

/* `eviction` is "adaptive" by default, or "lru". */
kvcache_status kvcache_offload_index_create(const kvcache_offload_shape* shape,
                                            const char* eviction, kvcache_offload_index** index);
void kvcache_offload_index_destroy(kvcache_offload_index* index);
/* Gives each key's state, such as KVCACHE_BLOCK_READY. */
kvcache_status kvcache_offload_index_find(const kvcache_offload_index* index,
                                          const kvcache_block_keys* keys, int32_t* states);
kvcache_status kvcache_offload_index_hold(kvcache_offload_index* index,
                                          const kvcache_block_keys* keys, size_t* held);
/* `parent` is null, or a key as long as the others. `fresh` gets a flag for each key. */
kvcache_status kvcache_offload_index_reserve(kvcache_offload_index* index, int32_t group,
                                             const kvcache_block_keys* keys, const void* parent,
                                             size_t* held, uint8_t* fresh);
/* The pages are valid until this index's next such call. */
kvcache_status kvcache_offload_index_pages_of(kvcache_offload_index* index,
                                              const kvcache_block_keys* keys, const int32_t** pages,
                                              size_t* count);
kvcache_status kvcache_offload_index_commit(kvcache_offload_index* index,
                                            const kvcache_block_keys* keys);
kvcache_status kvcache_offload_index_abort(kvcache_offload_index* index,
                                           const kvcache_block_keys* keys);
kvcache_status kvcache_offload_index_release(kvcache_offload_index* index,
                                             const kvcache_block_keys* keys);
kvcache_status kvcache_offload_index_drop_cached(kvcache_offload_index* index);
/* Such as "offload_free_pages". */
kvcache_status kvcache_offload_index_metric(const kvcache_offload_index* index, const char* name,
                                            int64_t* value);
/* The text is valid until this index's next such call. */
kvcache_status kvcache_offload_index_prometheus(kvcache_offload_index* index,
                                                const kvcache_label* labels, size_t count,
                                                const char** text);

typedef struct {
  size_t size;
  const kvcache_tensor_view* pages;
  const kvcache_page_layout* layout; /* Null for bytes that are always kept exact. */
  int64_t group;                     /* That of the layer before, or the next. The first is 0. */
} kvcache_engine_layer;

typedef struct {
  size_t size;
  int64_t bytes;
  const char* compress; /* Null to keep every block exact. */
  const kvcache_record_store* store;
  const kvcache_record_origin* origin; /* With a store. */
  const kvcache_queue_options* queue;
  void (*log)(void* context, int32_t level, const char* message);
  void* log_context;
} kvcache_offload_pool_options;

kvcache_status kvcache_offload_pool_create(const kvcache_engine_layer* const* layers, size_t count,
                                           const kvcache_offload_pool_options* options,
                                           kvcache_offload_pool** pool);
void kvcache_offload_pool_destroy(kvcache_offload_pool* pool);
kvcache_status kvcache_offload_pool_shape(const kvcache_offload_pool* pool,
                                          kvcache_offload_shape* shape);
/* From here on, `pages` has the group's `pages_per_block` for each block or key. */
kvcache_status kvcache_offload_pool_offload(kvcache_offload_pool* pool, int32_t group,
                                            const int32_t* blocks, size_t count,
                                            const int32_t* pages, void* stream);
kvcache_status kvcache_offload_pool_onload(kvcache_offload_pool* pool, int32_t group,
                                           const int32_t* blocks, size_t count,
                                           const int32_t* pages, void* stream);
kvcache_status kvcache_offload_pool_find(kvcache_offload_pool* pool, int32_t group,
                                         const kvcache_block_keys* keys, kvcache_offload_job** job);
kvcache_status kvcache_offload_pool_fetch(kvcache_offload_pool* pool, int32_t group,
                                          const kvcache_block_keys* keys, const int32_t* pages,
                                          kvcache_offload_job** job);
kvcache_status kvcache_offload_pool_save(kvcache_offload_pool* pool, int32_t group,
                                         const kvcache_block_keys* keys, const int32_t* pages,
                                         kvcache_offload_job** job);
/* Such as "offload_lossy_onloaded_blocks_total". */
kvcache_status kvcache_offload_pool_metric(const kvcache_offload_pool* pool, const char* name,
                                           int64_t* value);
/* The text is valid until this pool's next such call. */
kvcache_status kvcache_offload_pool_prometheus(kvcache_offload_pool* pool,
                                               const kvcache_label* labels, size_t count,
                                               const char** text);

kvcache_status kvcache_offload_job_done(const kvcache_offload_job* job, int32_t* done);
/* Gives a flag for each key, which lives as long as the job. */
kvcache_status kvcache_offload_job_wait(const kvcache_offload_job* job, const uint8_t** flags);
/* This cancels the rest of it. */
void kvcache_offload_job_destroy(kvcache_offload_job* job);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_OFFLOAD_H_ */
