#ifndef KVCACHE_C_CACHE_H_
#define KVCACHE_C_CACHE_H_

/* Many layers of pages, with their allocator. */

#include "kvcache/c/attention.h"
#include "kvcache/c/layout.h"
#include "kvcache/c/page_allocator.h"
#include "kvcache/c/paged.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct kvcache_cache kvcache_cache;

/* One of the tensors of a layer's recurrent state, for one sequence. */
typedef struct {
  size_t size;
  int32_t dtype;
  int32_t rank;
  const int64_t* shape;
} kvcache_state_tensor;

typedef struct {
  size_t size;
  const kvcache_page_layout* keys;
  const kvcache_page_layout* values;
  int64_t layers; /* 0 for 1. */
  int64_t num_pages;
  int64_t ratio; /* 0 for 1. */
  const kvcache_window* window;
  int64_t host_pages;
  /* Each count is 0, 1 or `layers`. A null item is a layer with no coding. */
  const kvcache_decode_options* const* key_coding;
  size_t key_coding_count;
  const kvcache_decode_options* const* value_coding;
  size_t value_coding_count;
  int64_t keep_first;
  int64_t keep_recent;
  const char* keep_format; /* Null for "bf16". */
  int64_t keep_pages;      /* 0 for the default, as is the next. */
  int64_t keep_host_pages;
  /* With any, the group is recurrent, and `keys` may be null. */
  const kvcache_state_tensor* const* state;
  size_t state_count;
  const kvcache_recurrence* recurrence; /* Null for the defaults. */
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
  kvcache_tensor_view* read_slots;
  kvcache_tensor_view* write_slots;
  kvcache_tensor_view* row_offsets;
  int64_t* total_rows;
  /* Attention applies it if you ask for it here, as a graph for trees must, and else whenever the
   * latest batch has trees. */
  kvcache_tensor_view* tree_mask;
} kvcache_batch;

kvcache_status kvcache_cache_bytes_needed(const kvcache_cache_config* config, int64_t* bytes);
kvcache_status kvcache_cache_create(const kvcache_cache_config* config, kvcache_cache** cache);
void kvcache_cache_destroy(kvcache_cache* cache);
/* For sequences, commits, lookups and metrics. It stays the cache's. */
kvcache_page_allocator* kvcache_cache_allocator(kvcache_cache* cache);
kvcache_status kvcache_cache_reserve(kvcache_cache* cache, const kvcache_growth* batch,
                                     size_t count, void* stream, int32_t loads, uint64_t* step);
/* The same where drafts may branch: `parents` has the node that each draft of the batch follows. */
kvcache_status kvcache_cache_reserve_trees(kvcache_cache* cache, const kvcache_growth* batch,
                                           size_t count, const int32_t* parents,
                                           size_t parent_count, void* stream, int32_t loads,
                                           uint64_t* step);
/* That of the latest reserve that succeeded. */
kvcache_status kvcache_cache_batch(const kvcache_cache* cache, int32_t group,
                                   const kvcache_batch* batch);
kvcache_status kvcache_cache_padded_batch(const kvcache_cache* cache, int32_t group,
                                          int64_t sequences, int64_t tokens,
                                          const kvcache_batch* batch);
kvcache_status kvcache_cache_await_layer(const kvcache_cache* cache, int32_t group, int32_t layer,
                                         void* stream);
/* These four use the layer's coding, and the cache's fault record unless the launch has one. */
kvcache_status kvcache_cache_store(const kvcache_cache* cache, int32_t group, int32_t layer,
                                   int32_t part, const kvcache_tensor_view* slots,
                                   const kvcache_tensor_view* rows, const kvcache_launch* launch,
                                   const kvcache_encode_options* options);
kvcache_status kvcache_cache_store_kv(const kvcache_cache* cache, int32_t group, int32_t layer,
                                      const kvcache_tensor_view* slots,
                                      const kvcache_tensor_view* keys,
                                      const kvcache_tensor_view* values,
                                      const kvcache_launch* launch,
                                      const kvcache_encode_options* key_options,
                                      const kvcache_encode_options* value_options);
kvcache_status kvcache_cache_dequantize(const kvcache_cache* cache, int32_t group, int32_t layer,
                                        int32_t part, const kvcache_selection* selection,
                                        const kvcache_tensor_view* out,
                                        const kvcache_launch* launch,
                                        const kvcache_decode_options* options);
/* `batch` has this group's page_table, the lengths and the offsets, as kvcache_cache_batch or
 * kvcache_cache_padded_batch wrote them. A chunked group also needs its max_length. A `window` of 0
 * is the group's. */
kvcache_status kvcache_cache_attend(const kvcache_cache* cache, int32_t group, int32_t layer,
                                    const kvcache_batch* batch, const kvcache_tensor_view* query,
                                    const kvcache_tensor_view* out, const kvcache_launch* launch,
                                    const kvcache_attention_options* options, int64_t window);
typedef struct {
  size_t size;
  int32_t group;
  int32_t layer;
  const kvcache_batch* batch; /* This group's. All sources' are of one step. */
  const kvcache_tensor_view* slots;
  int64_t window; /* 0 for the group's. */
  int64_t value_dim;
} kvcache_cache_source;
/* One softmax over several layers, as of DeepSeek-V4's window and entries. */
kvcache_status kvcache_cache_attend_sources(const kvcache_cache* cache,
                                            const kvcache_cache_source* const* sources,
                                            size_t source_count, const kvcache_tensor_view* query,
                                            const kvcache_tensor_view* out,
                                            const kvcache_launch* launch,
                                            const kvcache_attention_options* options);
kvcache_status kvcache_cache_attention_workspace(const kvcache_cache* cache,
                                                 kvcache_tensor_view* workspace);
/* The group that holds this one's exact rows, or -1. Such groups come after those of the config. */
int32_t kvcache_cache_exact_group_of(const kvcache_cache* cache, int32_t group);
/* For the kernels of paged.h, which know no coding. The layout, the pages and the fault record stay
 * the cache's. */
kvcache_status kvcache_cache_layer_at(const kvcache_cache* cache, int32_t group, int32_t layer,
                                      int32_t part, const kvcache_page_layout** layout,
                                      kvcache_tensor_view* pages);
/* One of a recurrent layer's tensors, as [num_pages, shape...]. It stays the cache's. */
kvcache_status kvcache_cache_state_at(const kvcache_cache* cache, int32_t group, int32_t layer,
                                      int32_t tensor, kvcache_tensor_view* state);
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
