#ifndef KVCACHE_C_RECORD_STORE_H_
#define KVCACHE_C_RECORD_STORE_H_

/**
 * @file
 * Stores, which keep bytes by key in a directory, in Valkey or Redis, or in a back end of your own,
 * and queues, which call a store in the background. A store knows nothing of pages: a
 * `kvcache_store_tier` joins one to a cache.
 */

#include "kvcache/c/base.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * A key-value store for records, from `kvcache_open_store` or `kvcache_record_store_create`.
 * Several queues, tiers and offload pools may share one. It may forget any key at any time. After a
 * fork, the child must open a store of its own.
 */
typedef struct kvcache_record_store kvcache_record_store;

/** The operations on a store. */
enum {
  KVCACHE_STORE_PUT = 0,   /**< Writes each key's value, replacing any earlier one. */
  KVCACHE_STORE_GET = 1,   /**< Reads each key's value. */
  KVCACHE_STORE_EXISTS = 2 /**< Asks whether each key is there, which counts as a use of it. */
};

/** The result of a store's operation for one key. */
enum {
  KVCACHE_KEY_OK = 0,        /**< The value was written, read or found. */
  KVCACHE_KEY_MISSING = 1,   /**< The store does not have the key. */
  KVCACHE_KEY_FULL = 2,      /**< The store or the queue had no room, or the queue was closed. */
  KVCACHE_KEY_TIMED_OUT = 3, /**< No answer came in time. A put may still take effect. */
  KVCACHE_KEY_FAILED = 4     /**< Any other failure, such as a bad key or a lost connection. */
};

/**
 * One operation on several keys, with its results. You pass one to a queue, and a back end of your
 * own gets one in its callback. Each array has `count` items, in host memory.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** `KVCACHE_STORE_PUT`, `KVCACHE_STORE_GET` or `KVCACHE_STORE_EXISTS`. */
  int32_t op;
  /** The number of keys. */
  size_t count;
  /** The keys, each of 1 to 128 letters, digits, hyphens and underscores. */
  const char* const* keys;
  /** Each value of a put, or the buffer for each value of a get. An exists does not use it. */
  void* const* bytes;
  /** The length of each value or buffer in `bytes`. An exists does not use it. */
  const int64_t* lengths;
  /** Gets each key's result, such as `KVCACHE_KEY_OK`. */
  int32_t* statuses;
  /**
   * After a get, has the length of each whole value. Only what fits in its buffer is copied. A
   * queue's caller may leave it null.
   */
  int64_t* sizes;
  /**
   * Gets the reason why each key failed. A reason may be logged, so it must hold no credential. A
   * queue's caller may leave it null.
   */
  const char** errors;
} kvcache_store_batch;

/**
 * A store's back end of your own. A put replaces the value, a reader sees all of a value or none of
 * it, and an exists must see every put that has returned.
 *
 * A back end that evicts should lose what was used least recently. Every call is a use of its keys,
 * and within a call later keys count as more recent. Tiers rely on that to lose a prefix's end
 * before its start.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The store's name in logs, and so with no credential. It is copied. Null for "custom". */
  const char* name;
  /** Passed to both callbacks. It must stay valid until the store's last user is destroyed. */
  void* context;
  /**
   * Carries out `batch`, and writes its results. Every status starts as `KVCACHE_KEY_FAILED`, and a
   * get must also set `sizes`. The batch is valid only during the call, and the strings that you
   * put in `errors` must stay valid until the same thread's next call.
   *
   * It runs on several threads at once. It may block, but must return in the end: a time-out cannot
   * interrupt it.
   */
  void (*call)(void* context, const kvcache_store_batch* batch);
  /**
   * Runs once, on any thread, after the last `call`, so that you can free `context`. It may be
   * null.
   */
  void (*destroy)(void* context);
} kvcache_store_callbacks;

/** Returns 1 if this build has the client for Valkey and Redis, and else 0. */
int32_t kvcache_has_valkey(void);

/**
 * Opens a built-in store. Free the handle with `kvcache_record_store_destroy`.
 *
 * `url` is `file:///PATH[?capacity=16GiB]` for a directory, or
 * `valkey://[[USER]:PASSWORD@]HOST[:PORT][/DB]` for a server. `valkeys` adds TLS, and `redis` and
 * `rediss` mean the same as those two. docs/tiers.md lists the options. A server is not contacted
 * until the first operation.
 *
 * Gives `KVCACHE_INVALID_ARGUMENT` for a bad URL or a directory that cannot be used, and
 * `KVCACHE_UNSUPPORTED` for a server if `kvcache_has_valkey` is 0. No message repeats the URL.
 */
kvcache_status kvcache_open_store(const char* url, kvcache_record_store** store);

/**
 * Creates a store from a back end of your own, and copies `callbacks`. Free the handle with
 * `kvcache_record_store_destroy`.
 */
kvcache_status kvcache_record_store_create(const kvcache_store_callbacks* callbacks,
                                           kvcache_record_store** store);

/**
 * Frees a store's handle, or does nothing for null. The store itself lives on until the queues,
 * tiers and offload pools that use it have gone too.
 */
void kvcache_record_store_destroy(kvcache_record_store* store);

/** Threads that call a store in the background. Any thread may submit to a queue. */
typedef struct kvcache_store_queue kvcache_store_queue;

/** A batch that was submitted to a queue, and in the end its results. */
typedef struct kvcache_store_request kvcache_store_request;

/** The threads and limits of a queue of calls to a store. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The threads that call the store, up to 64. 0 for 2. */
  int32_t threads;
  /** How many requests may wait for a thread. Further ones are dropped. 0 for 256. */
  int32_t max_waiting;
  /** The milliseconds from a request's submission to its end, up to a day. 0 for 10,000. */
  int64_t timeout_ms;
} kvcache_queue_options;

/**
 * Creates a queue for `store`, and starts its threads. The queue keeps the store alive. `options`
 * may be null. Free it with `kvcache_store_queue_destroy`.
 */
kvcache_status kvcache_store_queue_create(const kvcache_record_store* store,
                                          const kvcache_queue_options* options,
                                          kvcache_store_queue** queue);

/**
 * Frees a queue, or does nothing for null. It fails the requests that have not started, and waits
 * for the others. Each request must still be destroyed.
 */
void kvcache_store_queue_destroy(kvcache_store_queue* queue);

/**
 * Submits `batch` without blocking, and sets `request` to a handle for its results. Free that with
 * `kvcache_store_request_destroy`. A full queue is not an error here: every key of the request gets
 * `KVCACHE_KEY_FULL`.
 *
 * The request has bytes of its own, because a store's call can outlast its time-out. So this call
 * copies the keys and a put's values, and `kvcache_store_request_wait` copies out a get's values. A
 * get needs its `bytes` and `lengths` here too. The arrays for results are not used yet.
 */
kvcache_status kvcache_store_queue_submit(const kvcache_store_queue* queue,
                                          const kvcache_store_batch* batch,
                                          kvcache_store_request** request);

/** Sets `done` to 1 if the request has ended or its time is up, and else to 0. It never blocks. */
kvcache_status kvcache_store_request_done(const kvcache_store_request* request, int32_t* done);

/**
 * Blocks until the request is done, and writes its results to the arrays of `batch`, which has the
 * `count` that was submitted. A get's values are copied to its `bytes`, as far as `lengths` allows.
 * The request owns the strings in `errors`, which live as long as it does.
 *
 * A key that failed does not fail this call, so check `statuses`. If time ran out, every key has
 * `KVCACHE_KEY_TIMED_OUT`.
 */
kvcache_status kvcache_store_request_wait(const kvcache_store_request* request,
                                          const kvcache_store_batch* batch);

/**
 * Frees a request, or does nothing for null. It neither cancels the store's call nor waits for it.
 */
void kvcache_store_request_destroy(kvcache_store_request* request);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_RECORD_STORE_H_ */
