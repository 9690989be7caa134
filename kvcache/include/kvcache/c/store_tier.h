#ifndef KVCACHE_C_STORE_TIER_H_
#define KVCACHE_C_STORE_TIER_H_

/* Joins a cache to a store. */

#include "kvcache/c/record.h"
#include "kvcache/c/record_store.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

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
kvcache_status kvcache_store_tier_import_fetched(kvcache_store_tier* tier,
                                                 kvcache_store_fetch* fetch,
                                                 const int64_t* max_tokens, void* stream,
                                                 int64_t* hit);
/* Such as "store_hit_tokens_total". */
kvcache_status kvcache_store_tier_metric(const kvcache_store_tier* tier, const char* name,
                                         int64_t* value);
/* The text is valid until this tier's next such call. */
kvcache_status kvcache_store_tier_prometheus(kvcache_store_tier* tier, const char** text);
kvcache_status kvcache_store_tier_prometheus_with_labels(kvcache_store_tier* tier,
                                                         const kvcache_label* labels, size_t count,
                                                         const char** text);

kvcache_status kvcache_store_fetch_progress(const kvcache_store_fetch* fetch,
                                            kvcache_fetch_progress* progress);
kvcache_status kvcache_store_fetch_wait(const kvcache_store_fetch* fetch,
                                        kvcache_fetch_progress* progress);
/* This cancels it, unless it has been imported. */
void kvcache_store_fetch_destroy(kvcache_store_fetch* fetch);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_STORE_TIER_H_ */
