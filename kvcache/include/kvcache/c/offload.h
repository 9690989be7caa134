#ifndef KVCACHE_C_OFFLOAD_H_
#define KVCACHE_C_OFFLOAD_H_

/**
 * @file
 * A host tier, and a store behind it, for an engine that owns its pages and its block tables. The
 * scheduler has one `kvcache_offload_index`, and each rank has a `kvcache_offload_pool`.
 *
 * Here a group is the engine's layers that share a block table, a block is the engine's page of one
 * number in each of those layers, and a page is one of the pool's, on the host. Arrays of ids are
 * in host memory. docs/offloading.md has the whole loop.
 */

#include "kvcache/c/record.h"
#include "kvcache/c/record_store.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * Says which host pages hold an engine's blocks, and chooses which blocks to evict. It knows ids
 * and no bytes, so a scheduler's one index serves the pool of every rank. One thread at a time may
 * use it.
 *
 * A block that is held keeps its pages. Hold a request's blocks until the request and its copies
 * have ended.
 */
typedef struct kvcache_offload_index kvcache_offload_index;

/**
 * The bytes of one rank's host tier. It moves blocks between the engine's tensors, its own host
 * pages and a store, while a `kvcache_offload_index` says which host pages are whose. One thread at
 * a time may use it.
 *
 * A store that is slow, dead, full or corrupt makes no call fail: it clears a job's flags, and is
 * counted in the pool's metrics.
 */
typedef struct kvcache_offload_pool kvcache_offload_pool;

/**
 * A pool's find, fetch or save, which calls the store in the background. Any thread may ask whether
 * it is done. Once it is done or destroyed it touches no page, even if the store has yet to return.
 */
typedef struct kvcache_offload_job kvcache_offload_job;

/**
 * The engine's own keys for some blocks, such as their hashes, in the order of their prefix. A key
 * must cover all that its block's contents depend on: the tokens up to its end, the adapter, the
 * salt, the media and the group.
 */
typedef struct {
  size_t size;       /**< The `sizeof` of this struct. */
  const void* bytes; /**< The keys end to end: `count * key_bytes` bytes. */
  size_t key_bytes;  /**< The length of each key, from 1 to 1,024. */
  size_t count;      /**< The number of keys. */
} kvcache_block_keys;

/** The states of a block in an offload index. */
enum {
  KVCACHE_BLOCK_ABSENT = 0,  /**< The host does not have the block. */
  KVCACHE_BLOCK_PENDING = 1, /**< It has host pages, and its writer has yet to commit or abort. */
  KVCACHE_BLOCK_READY = 2    /**< Its host pages have been written, and can be read. */
};

/**
 * The sizes of a pool, which `kvcache_offload_pool_shape` gives and `kvcache_offload_index_create`
 * takes. In a shape that a pool filled, the arrays belong to that pool and live as long as it does.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The number of host pages, which all groups share. */
  int64_t num_pages;
  /** The bytes of a host page. An index does not read it. */
  int64_t page_bytes;
  /** The number of groups, and so of items in each of the two arrays. */
  size_t groups;
  /** For each group, the host pages that one block takes. */
  const int32_t* pages_per_block;
  /** For each group, the bytes of one block on the host. An index does not read it. */
  const int64_t* block_bytes;
} kvcache_offload_shape;

/**
 * Creates an empty index for pools of that `shape`. `eviction` is "lru", or null or "adaptive" for
 * a policy that learns which blocks are likely to be used again. Free the index with
 * `kvcache_offload_index_destroy`.
 */
kvcache_status kvcache_offload_index_create(const kvcache_offload_shape* shape,
                                            const char* eviction, kvcache_offload_index** index);

/** Frees an index, or does nothing for null. */
void kvcache_offload_index_destroy(kvcache_offload_index* index);

/**
 * Writes each key's state, such as `KVCACHE_BLOCK_READY`, to `states`, which has room for one for
 * each key. It does not count as a use of the blocks.
 */
kvcache_status kvcache_offload_index_find(const kvcache_offload_index* index,
                                          const kvcache_block_keys* keys, int32_t* states);

/**
 * Holds each key's block, up to the first that is not ready, and sets `held` to how many that is.
 * End the holds with `kvcache_offload_index_release`.
 */
kvcache_status kvcache_offload_index_hold(kvcache_offload_index* index,
                                          const kvcache_block_keys* keys, size_t* held);

/**
 * Holds each key's block in `group`, up to the first for which there is no room, and sets `held` to
 * how many that is. A lack of room is not an error. Absent blocks get host pages, by evicting
 * blocks that nothing holds if need be, and become pending.
 *
 * `parent` is the key before the first, of the same length as the others, or null at the start of a
 * prefix. `fresh` has room for a flag for each key. It gets 1 for each block that you must write
 * and then commit or abort, and 0 for the rest. End the holds with `kvcache_offload_index_release`.
 */
kvcache_status kvcache_offload_index_reserve(kvcache_offload_index* index, int32_t group,
                                             const kvcache_block_keys* keys, const void* parent,
                                             size_t* held, uint8_t* fresh);

/**
 * Sets `pages` to an array of `count` host page ids: those of each key in turn, as a pool's calls
 * take them. Every key must be held. The index owns the array, which is valid until the next call
 * of this function on that index.
 */
kvcache_status kvcache_offload_index_pages_of(kvcache_offload_index* index,
                                              const kvcache_block_keys* keys, const int32_t** pages,
                                              size_t* count);

/**
 * Marks pending blocks as ready, once the copy or the fetch into their pages has finished. They
 * stay held. Gives `KVCACHE_INVALID_ARGUMENT` unless every key is held and pending.
 */
kvcache_status kvcache_offload_index_commit(kvcache_offload_index* index,
                                            const kvcache_block_keys* keys);

/**
 * Marks pending blocks as absent, if their pages could not be written. They stay held. Gives
 * `KVCACHE_INVALID_ARGUMENT` unless every key is held and pending.
 */
kvcache_status kvcache_offload_index_abort(kvcache_offload_index* index,
                                           const kvcache_block_keys* keys);

/**
 * Ends one hold of each key. Of the blocks that nothing then holds, the last are evicted first, and
 * any that is not ready is forgotten. Release a request's keys in one call, so that the eviction
 * policy sees whole prefixes. Gives `KVCACHE_INVALID_ARGUMENT` unless every key is held.
 */
kvcache_status kvcache_offload_index_release(kvcache_offload_index* index,
                                             const kvcache_block_keys* keys);

/** Forgets every block that nothing holds, and frees its host pages. */
kvcache_status kvcache_offload_index_drop_cached(kvcache_offload_index* index);

/**
 * Sets `value` to one of the index's metrics, such as "offload_free_pages". The names are those of
 * `kvcache_offload_index_prometheus`, without "kvcache_". Any other gives `KVCACHE_NOT_FOUND`.
 */
kvcache_status kvcache_offload_index_metric(const kvcache_offload_index* index, const char* name,
                                            int64_t* value);

/**
 * Sets `text` to the index's metrics in Prometheus' text format, with `count` labels on every
 * sample. The index owns the string, which is valid until the next call of this function on that
 * index.
 */
kvcache_status kvcache_offload_index_prometheus(kvcache_offload_index* index,
                                                const kvcache_label* labels, size_t count,
                                                const char** text);

/** One of the engine's tensors: a layer, or its keys or its values alone. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * The engine's memory: uint8 of `[blocks, bytes]`. Its pointer, its stride and `bytes` are
   * multiples of 16.
   */
  const kvcache_tensor_view* pages;
  /**
   * What one block's bytes are, if they may be compressed. With null, as for recurrent state, they
   * are always kept exact.
   *
   * Its format is "bf16", "fp16", "fp32", "fp8_static", "fp8" or "fp8_pow2". Its `dim` is a
   * multiple of 16 up to 256, and its heads times its rows are a multiple of 16. Each row is
   * compressed by itself, so keys and values that lie side by side can count as twice the heads.
   */
  const kvcache_page_layout* layout;
  /**
   * The layer's group. It is 0 for the first layer, and then that of the layer before or one more.
   */
  int64_t group;
} kvcache_engine_layer;

/** The size, compression and store of an offload pool. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * The host memory to allocate, at least one block's. It is pinned if the engine's tensors are on
   * a GPU.
   */
  int64_t bytes;
  /**
   * "nvfp4", "nvfp4_refined" or "fp8", for every layer that has a layout. Hits are then lossy. Null
   * to keep every block exact.
   */
  const char* compress;
  /** The store behind the pool, which the pool keeps alive. Null for none. */
  const kvcache_record_store* store;
  /**
   * The model and rank whose records the pool writes and accepts. It may be null with no `store`.
   */
  const kvcache_record_origin* origin;
  /**
   * The threads and limits of three queues: for finds, fetches and saves. Null for the defaults.
   */
  const kvcache_queue_options* queue;
  /**
   * Is told once of each kind of trouble, with a level such as `KVCACHE_LOG_WARNING`. It runs
   * within a call that starts a job, and must not call the pool. `message` is valid only until it
   * returns. With null, nothing is logged.
   */
  void (*log)(void* context, int32_t level, const char* message);
  /** Passed to `log` as `context`. What it points to must outlive the pool. */
  void* log_context;
} kvcache_offload_pool_options;

/**
 * Creates a pool for `count` of the engine's tensors, listed in the order of their groups, and
 * allocates its host memory. The tensors are on one device, and their memory must outlive the pool.
 * A block has under 2 GiB over all its layers. Free the pool with `kvcache_offload_pool_destroy`.
 */
kvcache_status kvcache_offload_pool_create(const kvcache_engine_layer* const* layers, size_t count,
                                           const kvcache_offload_pool_options* options,
                                           kvcache_offload_pool** pool);

/**
 * Frees a pool, or does nothing for null. It cancels the pool's jobs, but waits for the store's
 * calls in progress and for the device. Each job must still be destroyed.
 */
void kvcache_offload_pool_destroy(kvcache_offload_pool* pool);

/**
 * Fills `shape` with the pool's sizes, for `kvcache_offload_index_create`. The pool owns the
 * shape's arrays, which live as long as it does.
 */
kvcache_status kvcache_offload_pool_shape(const kvcache_offload_pool* pool,
                                          kvcache_offload_shape* shape);

/**
 * Enqueues on `stream` a copy of `count` of the engine's `blocks` in `group` to host pages,
 * compressing them if the pool does. `pages` has the group's `pages_per_block` ids for each block
 * in turn, as from `kvcache_offload_index_pages_of`. No page may be written twice in a call.
 *
 * The ids are read before the call returns, and nothing is allocated. An id that is negative or
 * past the end gives `KVCACHE_OUT_OF_RANGE`.
 */
kvcache_status kvcache_offload_pool_offload(kvcache_offload_pool* pool, int32_t group,
                                            const int32_t* blocks, size_t count,
                                            const int32_t* pages, void* stream);

/**
 * Enqueues on `stream` a copy from host pages to `count` of the engine's `blocks` in `group`, in
 * the engine's own format. `pages` has the group's `pages_per_block` ids for each block in turn, as
 * from `kvcache_offload_index_pages_of`. No block may be written twice in a call.
 *
 * The ids are read before the call returns, and nothing is allocated. An id that is negative or
 * past the end gives `KVCACHE_OUT_OF_RANGE`.
 */
kvcache_status kvcache_offload_pool_onload(kvcache_offload_pool* pool, int32_t group,
                                           const int32_t* blocks, size_t count,
                                           const int32_t* pages, void* stream);

/**
 * Starts a job that asks the store which of the `keys` of `group` it has. While the store does not
 * answer, the job is done at once and finds none. Free the job with `kvcache_offload_job_destroy`.
 * Gives `KVCACHE_INVALID_ARGUMENT` if the pool has no store.
 */
kvcache_status kvcache_offload_pool_find(kvcache_offload_pool* pool, int32_t group,
                                         const kvcache_block_keys* keys, kvcache_offload_job** job);

/**
 * Starts a job that gets blocks of `group` from the store into host pages, and checks them. It
 * stops at the first block that is missing or bad, and leaves the pages of that block and of later
 * ones as they were. Free the job with `kvcache_offload_job_destroy`.
 *
 * `pages` has the group's `pages_per_block` ids for each key in turn. Hold the blocks until the job
 * is done. Gives `KVCACHE_INVALID_ARGUMENT` if the pool has no store, and `KVCACHE_OUT_OF_RANGE`
 * for a page that does not exist.
 */
kvcache_status kvcache_offload_pool_fetch(kvcache_offload_pool* pool, int32_t group,
                                          const kvcache_block_keys* keys, const int32_t* pages,
                                          kvcache_offload_job** job);

/**
 * Starts a job that puts in the store the blocks of `group` whose `keys` it lacks. Give it a whole
 * prefix, whose start is then the last that a full store forgets. Free the job with
 * `kvcache_offload_job_destroy`.
 *
 * `pages` has the group's `pages_per_block` ids for each key in turn, and the copies into them must
 * have finished. Hold the blocks until the job is done. Gives `KVCACHE_INVALID_ARGUMENT` if the
 * pool has no store, and `KVCACHE_OUT_OF_RANGE` for a page that does not exist.
 */
kvcache_status kvcache_offload_pool_save(kvcache_offload_pool* pool, int32_t group,
                                         const kvcache_block_keys* keys, const int32_t* pages,
                                         kvcache_offload_job** job);

/**
 * Sets `value` to one of the pool's metrics, such as "offload_lossy_onloaded_blocks_total". The
 * names are those of `kvcache_offload_pool_prometheus`, without "kvcache_". Any other gives
 * `KVCACHE_NOT_FOUND`.
 */
kvcache_status kvcache_offload_pool_metric(const kvcache_offload_pool* pool, const char* name,
                                           int64_t* value);

/**
 * Sets `text` to the pool's metrics in Prometheus' text format, with `count` labels on every
 * sample. The pool owns the string, which is valid until the next call of this function on that
 * pool.
 */
kvcache_status kvcache_offload_pool_prometheus(kvcache_offload_pool* pool,
                                               const kvcache_label* labels, size_t count,
                                               const char** text);

/** Sets `done` to 1 if the job has ended or its time is up, and else to 0. It never blocks. */
kvcache_status kvcache_offload_job_done(const kvcache_offload_job* job, int32_t* done);

/**
 * Blocks until the job is done, and sets `flags` to an array with a byte for each of its keys: 1 if
 * the block was found, fetched or saved in time, and else 0. The job owns the array, which lives as
 * long as it does.
 */
kvcache_status kvcache_offload_job_wait(const kvcache_offload_job* job, const uint8_t** flags);

/** Cancels what is left of a job and frees it, or does nothing for null. */
void kvcache_offload_job_destroy(kvcache_offload_job* job);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_OFFLOAD_H_ */
