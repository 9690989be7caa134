#ifndef KVCACHE_C_RECORD_STORE_H_
#define KVCACHE_C_RECORD_STORE_H_

/* Places that keep bytes by key, and queues that make them asynchronous. */

#include "kvcache/c/base.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct kvcache_record_store kvcache_record_store;

enum { KVCACHE_STORE_PUT = 0, KVCACHE_STORE_GET = 1, KVCACHE_STORE_EXISTS = 2 };
enum {
  KVCACHE_KEY_OK = 0,
  KVCACHE_KEY_MISSING = 1,
  KVCACHE_KEY_FULL = 2,
  KVCACHE_KEY_TIMED_OUT = 3,
  KVCACHE_KEY_FAILED = 4
};

/* Each array has `count` elements. */
typedef struct {
  size_t size;
  int32_t op;
  size_t count;
  const char* const* keys;
  void* const* bytes; /* The values of a put, or the room for those of a get. */
  const int64_t* lengths;

  /* The results. A caller may leave the last two null. */
  int32_t* statuses;
  int64_t* sizes;      /* After a get, each whole value's. Only what fits is copied. */
  const char** errors; /* Why a key failed. */
} kvcache_store_batch;

/* A back end of your own. `call` runs on several threads at once, and may block. Every status
 * starts as KVCACHE_KEY_FAILED. Errors must stay valid until that thread's next call. */
typedef struct {
  size_t size;
  const char* name; /* For logs. */
  void* context;
  void (*call)(void* context, const kvcache_store_batch* batch);
  void (*destroy)(void* context); /* Optional. After the last call, on any thread. */
} kvcache_store_callbacks;

int32_t kvcache_has_valkey(void);
kvcache_status kvcache_open_store(const char* url, kvcache_record_store** store);
kvcache_status kvcache_record_store_create(const kvcache_store_callbacks* callbacks,
                                           kvcache_record_store** store);
/* Queues and tiers keep their store alive. */
void kvcache_record_store_destroy(kvcache_record_store* store);

typedef struct kvcache_store_queue kvcache_store_queue;
typedef struct kvcache_store_request kvcache_store_request;

typedef struct {
  size_t size;
  int32_t threads; /* 0 for the default, as are the next two. */
  int32_t max_waiting;
  int64_t timeout_ms;
} kvcache_queue_options;

kvcache_status kvcache_store_queue_create(const kvcache_record_store* store,
                                          const kvcache_queue_options* options,
                                          kvcache_store_queue** queue);
void kvcache_store_queue_destroy(kvcache_store_queue* queue);
/* The request has bytes of its own, since a call can outlast its time-out: a put's are copied now,
 * and a get's by kvcache_store_request_wait. */
kvcache_status kvcache_store_queue_submit(const kvcache_store_queue* queue,
                                          const kvcache_store_batch* batch,
                                          kvcache_store_request** request);
kvcache_status kvcache_store_request_done(const kvcache_store_request* request, int32_t* done);
/* Writes the results into a batch like the submitted one. Errors live as long as the request. */
kvcache_status kvcache_store_request_wait(const kvcache_store_request* request,
                                          const kvcache_store_batch* batch);
void kvcache_store_request_destroy(kvcache_store_request* request);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_RECORD_STORE_H_ */
