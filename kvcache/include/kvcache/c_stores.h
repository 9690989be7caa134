#ifndef KVCACHE_C_STORES_H_
#define KVCACHE_C_STORES_H_

/* The part of the C API for record_store.h, record.h and store_tier.h. */

#include "kvcache/c_api.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Stores */

typedef struct kvcache_record_store kvcache_record_store;

enum { KVCACHE_PUT, KVCACHE_GET, KVCACHE_EXISTS };
enum {
  KVCACHE_KEY_OK,
  KVCACHE_KEY_MISSING,
  KVCACHE_KEY_FULL,
  KVCACHE_KEY_TIMED_OUT,
  KVCACHE_KEY_FAILED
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
kvcache_status kvcache_record_store_open(const char* url, kvcache_record_store** store);
kvcache_status kvcache_record_store_create(const kvcache_store_callbacks* callbacks,
                                           kvcache_record_store** store);
/* Queues and tiers keep their store alive. */
void kvcache_record_store_destroy(kvcache_record_store* store);

/* Queues */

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

/* Records */

enum { KVCACHE_RECORD_HEADER_BYTES = 96 };

typedef struct {
  size_t size;
  const char* model;
  int32_t rank;
  int32_t ranks; /* 0 for 1. */
} kvcache_record_origin;

typedef struct {
  size_t size;
  kvcache_entry entry;
  uint32_t rank;
  uint32_t ranks;
  uint64_t fingerprint;
  uint8_t model[16];
  int64_t payload_bytes;
} kvcache_record_header;

kvcache_status kvcache_record_parse(const void* bytes, size_t length,
                                    kvcache_record_header* header);
kvcache_status kvcache_records_export(kvcache_cache* cache, const kvcache_record_origin* origin,
                                      const kvcache_entry* entries, size_t count,
                                      const kvcache_tensor* records, void* stream);
kvcache_status kvcache_records_import(kvcache_cache* cache, const kvcache_record_origin* origin,
                                      const kvcache_entry* entries, size_t count,
                                      const kvcache_tensor* records, void* stream);

/* Tiers */

typedef struct kvcache_store_tier kvcache_store_tier;
typedef struct kvcache_store_fetch kvcache_store_fetch;

typedef struct {
  size_t size;
  int64_t fetch_bytes; /* 0 for the default, as is the next. */
  int64_t save_bytes;
  const kvcache_queue_options* queue;
  void (*log)(void* context, int32_t level, const char* message);
  void* log_context;
} kvcache_store_tier_options;

typedef struct {
  size_t size;
  int64_t tokens;
  int32_t done;
  int32_t more;
} kvcache_fetch_progress;

/* Destroy the tier before its cache. */
kvcache_status kvcache_store_tier_create(kvcache_cache* cache, const kvcache_record_store* store,
                                         const kvcache_record_origin* origin,
                                         const kvcache_store_tier_options* options,
                                         kvcache_store_tier** tier);
void kvcache_store_tier_destroy(kvcache_store_tier* tier);
kvcache_status kvcache_store_tier_save(kvcache_store_tier* tier, uint64_t sequence);
/* `unsaved` may be null. */
kvcache_status kvcache_store_tier_poll(kvcache_store_tier* tier, void* stream, int64_t* unsaved);
kvcache_status kvcache_store_tier_flush(kvcache_store_tier* tier, void* stream);
kvcache_status kvcache_store_tier_fetch(kvcache_store_tier* tier, const kvcache_prompt* prompt,
                                        kvcache_store_fetch** fetch);
/* `max_tokens` and `hit` may be null. The fetch must still be destroyed. */
kvcache_status kvcache_store_tier_import(kvcache_store_tier* tier, kvcache_store_fetch* fetch,
                                         const int64_t* max_tokens, void* stream, int64_t* hit);
/* Such as "store_hit_tokens_total". */
kvcache_status kvcache_store_tier_metric(const kvcache_store_tier* tier, const char* name,
                                         int64_t* value);
/* The text is valid until this tier's next such call. */
kvcache_status kvcache_store_tier_prometheus(kvcache_store_tier* tier, const char** text);

kvcache_status kvcache_store_fetch_progress(const kvcache_store_fetch* fetch,
                                            kvcache_fetch_progress* progress);
kvcache_status kvcache_store_fetch_wait(const kvcache_store_fetch* fetch,
                                        kvcache_fetch_progress* progress);
/* This cancels it, unless it has been imported. */
void kvcache_store_fetch_destroy(kvcache_store_fetch* fetch);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_STORES_H_ */
