#ifndef KVCACHE_C_STORE_TIER_H_
#define KVCACHE_C_STORE_TIER_H_

/**
 * @file
 * The store tier, which saves a cache's prefixes to a store and fetches them back, so that they
 * outlive the process and can be shared between machines.
 */

#include "kvcache/c/record.h"
#include "kvcache/c/record_store.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * Joins a cache to a store, and moves records between them on threads of its own. Use it on the
 * thread that changes the cache, outside graph capture. In a forked child, its saves and fetches
 * give `KVCACHE_UNSUPPORTED`.
 *
 * A store that is slow, dead, full or corrupt makes no call fail: it shortens hits, and is counted
 * in the tier's metrics.
 *
 * After `kvcache_invalidate`, the tier drops its saves and fetches, and goes on under a random
 * origin that nothing else shares. To share again, create a tier whose origin names the new
 * weights.
 */
typedef struct kvcache_store_tier kvcache_store_tier;

/**
 * A prompt's records on their way from the store. It holds host memory until it is imported or
 * destroyed. Any thread may ask for its progress.
 */
typedef struct kvcache_store_fetch kvcache_store_fetch;

/** The staging memory, threads and logging of a store tier. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * The pinned staging memory for all fetches. It must hold a block and a checkpoint. 0 for 256
   * MiB, or room for two of each if that is more. A fetch that does not fit in what is free
   * overflows to pageable memory, and importing it blocks.
   */
  int64_t fetch_bytes;
  /**
   * The pinned staging memory for saves, and so the most that one poll exports. It must hold a
   * block and a checkpoint. 0 for 64 MiB, or room for two of each if that is more.
   */
  int64_t save_bytes;
  /**
   * The threads and limits of the queue for fetches, and of another for saves. Null for the
   * defaults.
   */
  const kvcache_queue_options* queue;
  /**
   * Is told once of each kind of trouble, with a level such as `KVCACHE_LOG_WARNING`. It runs
   * within a call on the tier, and must not call the tier. `message` is valid only until it
   * returns. With null, nothing is logged.
   */
  void (*log)(void* context, int32_t level, const char* message);
  /** Passed to `log` as `context`. What it points to must outlive the tier. */
  void* log_context;
} kvcache_store_tier_options;

/** How far a fetch has got. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * The hit that importing the fetch at this point would give, unless the cache has evicted since.
   */
  int64_t tokens;
  /** 1 if the fetch has ended or its time is up, and else 0. */
  int32_t done;
  /**
   * 1 if other fetches held so much memory that this one got only a part. Import it and fetch again
   * to go on from there. A loop on this field ends once imports get no further.
   */
  int32_t more;
} kvcache_fetch_progress;

/**
 * Creates a tier between `cache` and `store`, with its threads and its pinned staging memory. It
 * writes and accepts only the records of `origin`. The tier keeps the store alive. `options` may be
 * null. Free the tier with `kvcache_store_tier_destroy`, before you destroy the cache.
 */
kvcache_status kvcache_store_tier_create(kvcache_cache* cache, const kvcache_record_store* store,
                                         const kvcache_record_origin* origin,
                                         const kvcache_store_tier_options* options,
                                         kvcache_store_tier** tier);

/**
 * Frees a tier, or does nothing for null. It abandons unfinished saves, so call
 * `kvcache_store_tier_flush` first to keep them. It waits for the store's calls in progress.
 */
void kvcache_store_tier_destroy(kvcache_store_tier* tier);

/**
 * Starts saving those of a sequence's published blocks and checkpoints that the store lacks, and
 * does not wait. `kvcache_store_tier_poll` moves the save on. You may release the sequence at once,
 * but an entry that leaves both the device and the host tier before a poll reaches it is not saved.
 */
kvcache_status kvcache_store_tier_save(kvcache_store_tier* tier, uint64_t sequence);

/**
 * Moves saves on, frees staging memory and logs, without waiting. Call it once a step. It enqueues
 * exports on `stream`, which must come after the committed steps.
 *
 * Sets `unsaved`, unless that is null, to how many records are still to be saved. If it gives
 * `KVCACHE_OUT_OF_MEMORY`, it may have dropped all of those.
 */
kvcache_status kvcache_store_tier_poll(kvcache_store_tier* tier, void* stream, int64_t* unsaved);

/**
 * Repeats `kvcache_store_tier_poll` until no record is left to save. It blocks, and the queue's
 * time-out bounds each wait for the store.
 */
kvcache_status kvcache_store_tier_flush(kvcache_store_tier* tier, void* stream);

/**
 * Starts fetching what the cache lacks of the longest prefix of `prompt` that the cache and the
 * store can make together, and does not wait. Pass the result to
 * `kvcache_store_tier_import_fetched`, and free it with `kvcache_store_fetch_destroy`.
 */
kvcache_status kvcache_store_tier_fetch(kvcache_store_tier* tier, const kvcache_prompt* prompt,
                                        kvcache_store_fetch** fetch);

/**
 * Ends a fetch, done or not, and puts what has arrived in the prefix cache, as far as pages allow.
 * Add the sequence next, since the prefix can be evicted like any other. The fetch must still be
 * destroyed.
 *
 * `max_tokens` points to the most tokens to import, or is null for no limit. `hit`, unless it is
 * null, gets the prompt's hit in tokens within that limit. The copies go on `stream`, which must
 * come before the step that uses the hit. The call waits for the device only if the fetch
 * overflowed the staging memory.
 *
 * Gives `KVCACHE_INVALID_ARGUMENT` for a fetch of another tier, or one that was already imported.
 * After `KVCACHE_OUT_OF_MEMORY` the fetch may have ended too.
 */
kvcache_status kvcache_store_tier_import_fetched(kvcache_store_tier* tier,
                                                 kvcache_store_fetch* fetch,
                                                 const int64_t* max_tokens, void* stream,
                                                 int64_t* hit);

/**
 * Sets `value` to one of the tier's metrics, such as "store_hit_tokens_total". The names are those
 * of `kvcache_store_tier_prometheus`, without "kvcache_". Any other gives `KVCACHE_NOT_FOUND`.
 */
kvcache_status kvcache_store_tier_metric(const kvcache_store_tier* tier, const char* name,
                                         int64_t* value);

/**
 * Sets `text` to the tier's metrics in Prometheus' text format. The tier owns the string, which is
 * valid until the tier next gives out Prometheus text or is destroyed.
 */
kvcache_status kvcache_store_tier_prometheus(kvcache_store_tier* tier, const char** text);

/**
 * Does a `kvcache_store_tier_prometheus` with `count` labels on every sample. The string has the
 * same owner and lifetime.
 */
kvcache_status kvcache_store_tier_prometheus_with_labels(kvcache_store_tier* tier,
                                                         const kvcache_label* labels, size_t count,
                                                         const char** text);

/** Fills `progress` with how far the fetch has got, and never blocks. */
kvcache_status kvcache_store_fetch_progress(const kvcache_store_fetch* fetch,
                                            kvcache_fetch_progress* progress);

/** Blocks until the fetch has ended or its time is up, and then fills `progress`. */
kvcache_status kvcache_store_fetch_wait(const kvcache_store_fetch* fetch,
                                        kvcache_fetch_progress* progress);

/**
 * Frees a fetch, or does nothing for null. A fetch that has not been imported is cancelled, and
 * what has arrived is lost.
 */
void kvcache_store_fetch_destroy(kvcache_store_fetch* fetch);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_STORE_TIER_H_ */
