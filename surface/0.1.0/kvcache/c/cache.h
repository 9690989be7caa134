#ifndef KVCACHE_C_CACHE_H_
#define KVCACHE_C_CACHE_H_

/* Many layers of pages, with their allocator. */

#include "kvcache/c/layout.h"
#include "kvcache/c/page_allocator.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct kvcache_cache kvcache_cache;

typedef struct {
  size_t size;
  const kvcache_page_layout* keys;
  const kvcache_page_layout* values;
  int64_t layers; /* 0 for 1. */
  int64_t num_pages;
  int64_t ratio; /* 0 for 1. */
  const kvcache_window* window;
  int64_t host_pages;
} kvcache_cache_group;

typedef struct {
  size_t size;
  const kvcache_cache_group* const* groups;
  size_t group_count;
  int32_t device;
  const kvcache_tensor_view* memory;
  int64_t max_batch_sequences; /* 0 for the default, as are the next two. */
  int64_t max_batch_tokens;
  int64_t max_sequence_tokens;
  void (*log)(void* context, int32_t level, const char* message);
  void* log_context;
  const kvcache_allocator_options* allocator;
} kvcache_cache_config;

enum { KVCACHE_PART_KEYS = 0, KVCACHE_PART_VALUES = 1 };
enum { KVCACHE_LOADS_BEFORE_STEP = 0, KVCACHE_LOADS_BY_LAYER = 1 };

/* Where to put the fields of a Batch, and of one of its groups. Null ones are left out. */
typedef struct {
  size_t size;
  kvcache_tensor_view* slots;
  kvcache_tensor_view* page_table;
  kvcache_tensor_view* rows;
  kvcache_tensor_view* csr_offsets;
  kvcache_tensor_view* csr_pages;
  kvcache_tensor_view* last_page_rows;
  kvcache_tensor_view* lengths;
  kvcache_tensor_view* offsets;
  kvcache_tensor_view* starts;
  kvcache_tensor_view* unsettled;
  kvcache_tensor_view* positions;
  int64_t* max_length;
} kvcache_batch;

kvcache_status kvcache_cache_bytes_needed(const kvcache_cache_config* config, int64_t* bytes);
kvcache_status kvcache_cache_create(const kvcache_cache_config* config, kvcache_cache** cache);
void kvcache_cache_destroy(kvcache_cache* cache);
/* For sequences, commits, lookups and metrics. It stays the cache's. */
kvcache_page_allocator* kvcache_cache_allocator(kvcache_cache* cache);
kvcache_status kvcache_cache_reserve(kvcache_cache* cache, const kvcache_growth* batch,
                                     size_t count, void* stream, int32_t loads, uint64_t* step);
/* That of the latest kvcache_cache_reserve that succeeded. */
kvcache_status kvcache_cache_batch(const kvcache_cache* cache, int32_t group,
                                   const kvcache_batch* batch);
kvcache_status kvcache_cache_padded_batch(const kvcache_cache* cache, int32_t group,
                                          int64_t sequences, int64_t tokens,
                                          const kvcache_batch* batch);
kvcache_status kvcache_cache_await_layer(const kvcache_cache* cache, int32_t group, int32_t layer,
                                         void* stream);
/* For the kernels of paged.h. The layout, the pages and the fault record stay the cache's. */
kvcache_status kvcache_cache_layer_at(const kvcache_cache* cache, int32_t group, int32_t layer,
                                      int32_t part, const kvcache_page_layout** layout,
                                      kvcache_tensor_view* pages);
kvcache_fault_record* kvcache_cache_faults(const kvcache_cache* cache);
kvcache_status kvcache_cache_memory(const kvcache_cache* cache, int32_t tier,
                                    kvcache_tensor_view* memory);
/* These two give 0 for a null cache. */
uint64_t kvcache_cache_fingerprint(const kvcache_cache* cache);
int64_t kvcache_cache_payload_bytes(const kvcache_cache* cache, int32_t kind);
kvcache_status kvcache_cache_export_payloads(kvcache_cache* cache, const kvcache_entry* entries,
                                             size_t count, const kvcache_tensor_view* payloads,
                                             void* stream);
kvcache_status kvcache_cache_import_payloads(kvcache_cache* cache, const kvcache_entry* entries,
                                             size_t count, const kvcache_tensor_view* payloads,
                                             void* stream);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_CACHE_H_ */
