#ifndef KVCACHE_C_API_H_
#define KVCACHE_C_API_H_

/* The C11 API, which is the stable binary boundary. Each function does what its namesake in the C++
 * headers says.
 *
 * Every struct but the elements of arrays starts with `size`: set it to the struct's sizeof, and
 * zero the fields that you do not use. Later releases only add fields at the end. A null pointer
 * means "none" or "the defaults" wherever that makes sense, and a call keeps no pointer to a
 * struct. */

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
  KVCACHE_OK = 0,
  KVCACHE_INVALID_ARGUMENT = 1,
  KVCACHE_OUT_OF_RANGE = 2, /* An index past the end, or a length no longer retained. */
  KVCACHE_OUT_OF_PAGES = 3,
  KVCACHE_OUT_OF_MEMORY = 4,
  KVCACHE_FAULT = 5,       /* From kvcache_faults_check. */
  KVCACHE_UNSUPPORTED = 6, /* No such device, or a stream that is capturing. */
  KVCACHE_INTERNAL = 7,    /* CUDA errors among them. */
  KVCACHE_NOT_FOUND = 8
} kvcache_status;

/* The message of this thread's latest failed call, valid until its next one. */
const char* kvcache_last_error(void);
const char* kvcache_version(void);
int32_t kvcache_cuda_device_count(void);

/* Tensors */

enum {
  KVCACHE_UINT8,
  KVCACHE_INT32,
  KVCACHE_INT64,
  KVCACHE_BF16,
  KVCACHE_FP16,
  KVCACHE_FP32,
  KVCACHE_E4M3,
  KVCACHE_E8M0
};
enum { KVCACHE_CPU = -1 }; /* Any other device is a CUDA index. */
enum { KVCACHE_MAX_RANK = 8 };

typedef struct {
  size_t size;
  void* data;
  int32_t dtype;
  int32_t device;
  int32_t rank;
  int64_t shape[KVCACHE_MAX_RANK];
  int64_t strides[KVCACHE_MAX_RANK]; /* In elements. */
} kvcache_tensor;

/* A row-major view. */
static inline kvcache_tensor kvcache_tensor_of(void* data, int32_t dtype, int32_t device,
                                               int32_t rank, const int64_t* shape) {
  kvcache_tensor tensor = {sizeof(kvcache_tensor), data, dtype, device, rank, {0}, {0}};
  int64_t stride = 1;
  for (int32_t axis = rank <= KVCACHE_MAX_RANK ? rank : 0; axis-- > 0; stride *= shape[axis]) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
  }
  return tensor;
}

/* Faults and launches */

typedef struct kvcache_faults kvcache_faults;

typedef struct {
  size_t size;
  int64_t bad_indices;
  int64_t last_bad_index;
  int64_t non_finite_values;
  int64_t bad_scales;
  int64_t duplicate_slots;
} kvcache_fault_counts;

kvcache_status kvcache_faults_create(int32_t device, kvcache_faults** faults);
void kvcache_faults_destroy(kvcache_faults* faults);
kvcache_status kvcache_faults_read(const kvcache_faults* faults, void* stream,
                                   kvcache_fault_counts* counts);
kvcache_status kvcache_faults_check(const kvcache_faults* faults, void* stream);
kvcache_status kvcache_faults_reset(kvcache_faults* faults, void* stream);

typedef struct {
  size_t size;
  void* stream; /* A cudaStream_t. */
  kvcache_faults* faults;
  int64_t check_duplicates;
} kvcache_launch;

/* Reads use only the scale, the rotation and the channels. */
typedef struct {
  size_t size;
  double scale;
  const kvcache_tensor* scale_tensor; /* In place of `scale`. */
  int64_t rotation;
  const kvcache_tensor* rotation_matrix;
  const char* ties;   /* "even", "toward_zero" or "away_from_zero". */
  const char* search; /* "quick" or "thorough". */
  const kvcache_tensor* clip_mask;
  const kvcache_tensor* norm_weight;
  double norm_epsilon; /* 0 for 1e-6. */
  const kvcache_tensor* rope_cos;
  const kvcache_tensor* rope_sin;
  const kvcache_tensor* positions;
  const kvcache_tensor* channel_offset;
  const kvcache_tensor* channel_scale;
} kvcache_options;

/* Layouts */

typedef struct kvcache_layout kvcache_layout;

typedef struct {
  size_t size;
  const char* format; /* "fp8" by default. */
  int64_t dim;
  int64_t heads;          /* 0 for 1. */
  int64_t rows_per_page;  /* 0 for 64. */
  const char* head_order; /* "NHD" by default, or "HND". */
} kvcache_layout_spec;

enum { KVCACHE_CODES, KVCACHE_BLOCK_SCALES, KVCACHE_ROW_SCALES, KVCACHE_REFINEMENT, KVCACHE_TAIL };

kvcache_status kvcache_layout_create(const kvcache_layout_spec* spec, kvcache_layout** layout);
void kvcache_layout_destroy(kvcache_layout* layout);
/* These three give 0 for a null layout. */
int64_t kvcache_layout_page_bytes(const kvcache_layout* layout);
int64_t kvcache_layout_bytes_per_token(const kvcache_layout* layout);
uint64_t kvcache_layout_fingerprint(const kvcache_layout* layout);
kvcache_status kvcache_layout_offset(const kvcache_layout* layout, int64_t slot, int64_t head,
                                     int32_t plane, int64_t* offset);
kvcache_status kvcache_layout_plane(const kvcache_layout* layout, const kvcache_tensor* pages,
                                    int32_t plane, kvcache_tensor* view);
/* Writes a terminated string, or fails if `capacity` is too small. 1024 is enough. */
kvcache_status kvcache_layout_json(const kvcache_layout* layout, char* text, size_t capacity);

/* Kernels on your pages */

typedef struct {
  size_t size;
  const kvcache_tensor* codes;
  const kvcache_tensor* block_scales;
  const kvcache_tensor* row_scales;
  const kvcache_tensor* refinement;
  const kvcache_tensor* tail;
} kvcache_planes;

/* Give `slots` alone, or `page_table` with one of: `positions`, and `lengths` if you like;
 * `offsets`, and the total as `tokens`; `lengths`, and the padded length as `tokens`. */
typedef struct {
  size_t size;
  const kvcache_tensor* slots;
  const kvcache_tensor* page_table;
  const kvcache_tensor* positions;
  const kvcache_tensor* offsets;
  const kvcache_tensor* lengths;
  int64_t tokens;
} kvcache_selection;

typedef struct {
  size_t size;
  const kvcache_layout* layout;
  const kvcache_tensor* pages;
  const kvcache_tensor* rows;
  const kvcache_options* options;
} kvcache_store_part;

kvcache_status kvcache_store(const kvcache_layout* layout, const kvcache_tensor* pages,
                             const kvcache_tensor* slots, const kvcache_tensor* rows,
                             const kvcache_launch* launch, const kvcache_options* options);
kvcache_status kvcache_store_kv(const kvcache_store_part* keys, const kvcache_store_part* values,
                                const kvcache_tensor* slots, const kvcache_launch* launch);
kvcache_status kvcache_store_quantized(const kvcache_layout* layout, const kvcache_tensor* pages,
                                       const kvcache_tensor* slots, const kvcache_planes* planes,
                                       const kvcache_launch* launch);
kvcache_status kvcache_gather(const kvcache_layout* layout, const kvcache_tensor* pages,
                              const kvcache_selection* selection, const kvcache_planes* out,
                              const kvcache_launch* launch);
kvcache_status kvcache_dequantize(const kvcache_layout* layout, const kvcache_tensor* pages,
                                  const kvcache_selection* selection, const kvcache_tensor* out,
                                  const kvcache_launch* launch, const kvcache_options* options);
kvcache_status kvcache_copy_pages(const kvcache_layout* layout, const kvcache_tensor* to,
                                  const kvcache_tensor* to_ids, const kvcache_tensor* from,
                                  const kvcache_tensor* from_ids, const kvcache_launch* launch);
kvcache_status kvcache_clear_pages(const kvcache_layout* layout, const kvcache_tensor* pages,
                                   const kvcache_tensor* page_ids, const kvcache_launch* launch);

/* Dense tensors */

typedef struct {
  size_t size;
  const char* format;
  const kvcache_planes* planes;
  int32_t block_size;
  int32_t tiled;
} kvcache_quantized;

typedef struct {
  size_t size;
  double mse;
  double mae;
  double psnr;
  double relative_error;
  double cosine;
} kvcache_error_metrics;

/* The dtype and row-major shape of a plane of `rows` once quantized, with null data. A plane that
 * the format lacks has rank -1. */
kvcache_status kvcache_plane_shape(const kvcache_quantized* like, const kvcache_tensor* rows,
                                   int32_t plane, kvcache_tensor* shape);
kvcache_status kvcache_quantize(const kvcache_tensor* rows, const kvcache_quantized* out,
                                const kvcache_launch* launch, const kvcache_options* options);
/* Every row if `indices` is null. */
kvcache_status kvcache_dequantize_rows(const kvcache_quantized* quantized,
                                       const kvcache_tensor* indices, const kvcache_tensor* out,
                                       const kvcache_launch* launch,
                                       const kvcache_options* options);
kvcache_status kvcache_tile_scales(const kvcache_tensor* linear, const kvcache_tensor* tiled,
                                   const kvcache_launch* launch);
kvcache_status kvcache_untile_scales(const kvcache_tensor* tiled, const kvcache_tensor* linear,
                                     const kvcache_launch* launch);
/* `alpha_tensor`, if given, is in place of `alpha`. */
kvcache_status kvcache_matmul(const kvcache_quantized* a, const kvcache_quantized* b,
                              const kvcache_tensor* out, double alpha,
                              const kvcache_tensor* alpha_tensor, const kvcache_launch* launch);
kvcache_status kvcache_measure_error(const kvcache_tensor* reference,
                                     const kvcache_tensor* approximation, void* stream,
                                     kvcache_error_metrics* metrics);

/* The compressor */

typedef struct {
  size_t size;
  int32_t ratio;
  int32_t overlap;
  const kvcache_tensor* bias;
} kvcache_compressor;

typedef struct {
  size_t size;
  const kvcache_layout* layout;
  const kvcache_tensor* pages;
  const kvcache_tensor* page_table;
} kvcache_paged_rows;

typedef struct {
  size_t size;
  const kvcache_tensor* offsets;
  const kvcache_tensor* starts;
  const kvcache_tensor* unsettled;
} kvcache_compress_batch;

/* For unquantized entries, give `out` the format "fp32" or "bf16", and the entries as its codes. */
kvcache_status kvcache_compress(const kvcache_tensor* kv, const kvcache_tensor* gate,
                                const kvcache_compressor* compressor, const kvcache_quantized* out,
                                const kvcache_launch* launch, const kvcache_options* options);
kvcache_status kvcache_compress_store(const kvcache_paged_rows* entries,
                                      const kvcache_paged_rows* state, const kvcache_tensor* kv,
                                      const kvcache_tensor* gate,
                                      const kvcache_compressor* compressor,
                                      const kvcache_compress_batch* batch,
                                      const kvcache_launch* launch, const kvcache_options* options);
kvcache_status kvcache_state_layout_create(const kvcache_compressor* compressor, int64_t dim,
                                           int32_t dtype, int64_t rows_per_page,
                                           kvcache_layout** layout);
kvcache_status kvcache_first_state_position(const kvcache_compressor* compressor, int64_t length,
                                            int64_t* position);

/* Allocators */

/* One of its own, or that of a cache. On a cache's, calls also do what the cache does. */
typedef struct kvcache_allocator kvcache_allocator;

typedef struct {
  size_t size;
  int64_t tokens;
  int64_t stride; /* 0 for 1. */
  int64_t tail_only;
} kvcache_window;

typedef struct {
  size_t size;
  int64_t num_pages;
  int64_t rows_per_page; /* 0 for 64. */
  int64_t ratio;         /* 0 for 1. */
  const kvcache_window* window;
  int64_t host_pages;
} kvcache_pool;

typedef struct {
  size_t size;
  const char* eviction;      /* "adaptive" by default, or "lru". */
  int64_t checkpoint_tokens; /* 0 for the default. */
  int64_t max_events;
} kvcache_allocator_options;

typedef struct {
  int64_t position;
  const void* digest;
  size_t digest_size;
} kvcache_media;

typedef struct {
  size_t size;
  const int32_t* tokens;
  size_t token_count;
  const char* model;
  const char* adapter;
  const char* salt;
  const kvcache_media* media;
  size_t media_count;
  const int64_t* max_hit;
} kvcache_prompt;

typedef struct {
  size_t size;
  int64_t tokens;
  int64_t host_tokens;
  int64_t shared_tokens;
} kvcache_match;

enum { KVCACHE_BLOCK, KVCACHE_CHECKPOINT };
enum { KVCACHE_NO_TIER = -1, KVCACHE_DEVICE_TIER, KVCACHE_HOST_TIER };

typedef struct {
  uint8_t bytes[32];
} kvcache_key;

typedef struct {
  int32_t kind;
  kvcache_key key;
} kvcache_entry;

typedef struct {
  uint64_t number;
  int32_t stored;
  int32_t tier;
  int32_t has_parent;
  kvcache_entry entry;
  kvcache_key parent;
} kvcache_event;

typedef struct {
  uint64_t sequence;
  int64_t tokens;
  int64_t drafts;
} kvcache_growth;

typedef struct {
  uint64_t id;
  int32_t index, start, length, unsettled;
} kvcache_planned_sequence;

typedef struct {
  const int32_t* pages;
  int32_t first, end, changed, rows, written_from;
} kvcache_planned_table;

/* A StepPlan, with one of its groups. */
typedef struct {
  size_t size;
  uint64_t step;
  uint64_t after;
  uint64_t loads;
  size_t count;
  const kvcache_planned_sequence* sequences;
  const kvcache_planned_table* tables;
  size_t clear_count;
  const int32_t* clears;
  size_t copy_count;
  const int32_t* copy_from;
  const int32_t* copy_to;
} kvcache_step_plan;

typedef struct {
  int32_t device, far;
} kvcache_move;

/* Transfers, with one of its groups. */
typedef struct {
  size_t size;
  uint64_t ticket;
  size_t offload_count;
  const kvcache_move* offloads;
  size_t onload_count;
  const kvcache_move* onloads;
} kvcache_transfers;

kvcache_status kvcache_allocator_create(const kvcache_pool* const* groups, size_t group_count,
                                        const kvcache_allocator_options* options,
                                        kvcache_allocator** allocator);
/* Does nothing to a cache's. */
void kvcache_allocator_destroy(kvcache_allocator* allocator);

kvcache_status kvcache_add_sequence(kvcache_allocator* allocator, const kvcache_prompt* prompt,
                                    uint64_t* sequence);
kvcache_status kvcache_append_tokens(kvcache_allocator* allocator, uint64_t sequence,
                                     int64_t position, const int32_t* tokens, size_t token_count,
                                     const kvcache_media* media, size_t media_count);
/* A length of -1 is all of it. */
kvcache_status kvcache_fork(kvcache_allocator* allocator, uint64_t sequence, int64_t length,
                            uint64_t* child);
kvcache_status kvcache_truncate(kvcache_allocator* allocator, uint64_t sequence, int64_t length);
kvcache_status kvcache_release(kvcache_allocator* allocator, uint64_t sequence);
kvcache_status kvcache_suspend(kvcache_allocator* allocator, uint64_t sequence);
kvcache_status kvcache_resume(kvcache_allocator* allocator, uint64_t sequence);

/* For an allocator of its own: a cache has kvcache_cache_reserve. `plans` has one for each group,
 * and what they point to is valid until the allocator next changes. */
kvcache_status kvcache_reserve(kvcache_allocator* allocator, const kvcache_growth* batch,
                               size_t count, kvcache_step_plan* const* plans);
kvcache_status kvcache_commit(kvcache_allocator* allocator, uint64_t step, const int64_t* accepted,
                              size_t count);
kvcache_status kvcache_abort(kvcache_allocator* allocator, uint64_t step);
kvcache_status kvcache_latest_transfers(const kvcache_allocator* allocator, int32_t group,
                                        kvcache_transfers* transfers);

kvcache_status kvcache_lookup(const kvcache_allocator* allocator, const kvcache_prompt* prompt,
                              kvcache_match* match);
kvcache_status kvcache_pin(kvcache_allocator* allocator, const kvcache_prompt* prompt,
                           uint64_t* sequence);
kvcache_status kvcache_drop_cached(kvcache_allocator* allocator);
kvcache_status kvcache_find(const kvcache_allocator* allocator, const kvcache_entry* entry,
                            int32_t* tier);
/* 0 for a null allocator. */
int64_t kvcache_block_tokens(const kvcache_allocator* allocator);

/* What these four point to is valid until this allocator's next call of any of them, or change. */
kvcache_status kvcache_take_events(kvcache_allocator* allocator, const kvcache_event** events,
                                   size_t* count);
kvcache_status kvcache_keys_of(kvcache_allocator* allocator, const kvcache_prompt* prompt,
                               const kvcache_key** keys, size_t* count);
kvcache_status kvcache_published_keys(kvcache_allocator* allocator, uint64_t sequence,
                                      const kvcache_key** keys, size_t* count);
kvcache_status kvcache_prometheus(kvcache_allocator* allocator, const char** text);

/* Either output may be null. */
kvcache_status kvcache_length(const kvcache_allocator* allocator, uint64_t sequence,
                              int64_t* committed, int64_t* reserved);
kvcache_status kvcache_page_table(const kvcache_allocator* allocator, uint64_t sequence,
                                  int32_t group, const int32_t** pages, size_t* count);
kvcache_status kvcache_free_pages(const kvcache_allocator* allocator, int32_t group,
                                  int64_t* pages);
/* Such as "hit_tokens_total". `group` is -1 for a metric that is not of one group. */
kvcache_status kvcache_metric(const kvcache_allocator* allocator, const char* name, int32_t group,
                              int64_t* value);
kvcache_status kvcache_audit(const kvcache_allocator* allocator);

/* Caches */

typedef struct kvcache_cache kvcache_cache;

typedef struct {
  size_t size;
  const kvcache_layout* keys;
  const kvcache_layout* values;
  int64_t layers; /* 0 for 1. */
  int64_t num_pages;
  int64_t ratio; /* 0 for 1. */
  const kvcache_window* window;
  int64_t host_pages;
} kvcache_cache_group;

enum { KVCACHE_LOG_DEBUG, KVCACHE_LOG_INFO, KVCACHE_LOG_WARNING, KVCACHE_LOG_ERROR };

typedef struct {
  size_t size;
  const kvcache_cache_group* const* groups;
  int32_t group_count;
  int32_t device;
  const kvcache_tensor* memory;
  int64_t max_batch_sequences; /* 0 for the default, as are the next two. */
  int64_t max_batch_tokens;
  int64_t max_sequence_tokens;
  void (*log)(void* context, int32_t level, const char* message);
  void* log_context;
  const kvcache_allocator_options* allocator;
} kvcache_cache_config;

enum { KVCACHE_KEYS, KVCACHE_VALUES };
enum { KVCACHE_LOADS_BEFORE_STEP, KVCACHE_LOADS_BY_LAYER };

/* Where to put the tensors of a Batch, and of one of its groups. Null ones are left out. */
typedef struct {
  size_t size;
  kvcache_tensor* slots;
  kvcache_tensor* page_table;
  kvcache_tensor* rows;
  kvcache_tensor* csr_offsets;
  kvcache_tensor* csr_pages;
  kvcache_tensor* last_page_rows;
  kvcache_tensor* lengths;
  kvcache_tensor* offsets;
  kvcache_tensor* starts;
  kvcache_tensor* unsettled;
  kvcache_tensor* positions;
} kvcache_batch;

kvcache_status kvcache_cache_bytes_needed(const kvcache_cache_config* config, int64_t* bytes);
kvcache_status kvcache_cache_create(const kvcache_cache_config* config, kvcache_cache** cache);
void kvcache_cache_destroy(kvcache_cache* cache);
/* For sequences, commits, lookups and metrics. It stays the cache's. */
kvcache_allocator* kvcache_cache_allocator(kvcache_cache* cache);
/* kvcache_cache_batch then has the result. */
kvcache_status kvcache_cache_reserve(kvcache_cache* cache, const kvcache_growth* batch,
                                     size_t count, void* stream, int32_t loads, uint64_t* step);
/* At the latest batch's size, or a larger, padded one. */
kvcache_status kvcache_cache_batch(const kvcache_cache* cache, int32_t group, int64_t sequences,
                                   int64_t tokens, const kvcache_batch* batch);
kvcache_status kvcache_cache_await_layer(const kvcache_cache* cache, int32_t group, int32_t layer,
                                         void* stream);
/* For the kernels above. The layout, the pages and the fault record stay the cache's. */
kvcache_status kvcache_cache_layer(const kvcache_cache* cache, int32_t group, int32_t layer,
                                   int32_t part, const kvcache_layout** layout,
                                   kvcache_tensor* pages);
kvcache_faults* kvcache_cache_faults(const kvcache_cache* cache);
kvcache_status kvcache_cache_memory(const kvcache_cache* cache, int32_t tier,
                                    kvcache_tensor* memory);
/* These two give 0 for a null cache. */
uint64_t kvcache_cache_fingerprint(const kvcache_cache* cache);
int64_t kvcache_cache_payload_bytes(const kvcache_cache* cache, int32_t kind);
kvcache_status kvcache_cache_export(kvcache_cache* cache, const kvcache_entry* entries,
                                    size_t count, const kvcache_tensor* payloads, void* stream);
kvcache_status kvcache_cache_import(kvcache_cache* cache, const kvcache_entry* entries,
                                    size_t count, const kvcache_tensor* payloads, void* stream);

/* Models */

typedef struct kvcache_model kvcache_model;

typedef struct {
  size_t size;
  const char* format;
  const char* value_format;
  const char* window_format;
  const char* indexer_format;
  int32_t state_dtype;     /* 0 for KVCACHE_FP32. */
  int32_t tensor_parallel; /* 0 for 1. */
} kvcache_model_options;

typedef struct {
  size_t size;
  int64_t memory;
  int64_t host_memory;
  int64_t sequences; /* 0 for the default, as are the next two. */
  int64_t batch_tokens;
  int64_t checkpoint_tokens;
} kvcache_budget;

/* `groups` is for a kvcache_cache_config. It is valid until the model's next fit or its end. */
typedef struct {
  size_t size;
  const kvcache_cache_group* const* groups;
  int64_t group_count;
  int64_t tokens;
  int64_t host_tokens;
  double bytes_per_token;
  int64_t fixed_bytes;
} kvcache_capacity;

kvcache_status kvcache_model_preset(const char* name, const kvcache_model_options* options,
                                    kvcache_model** model);
kvcache_status kvcache_model_from_config(const char* json, const kvcache_model_options* options,
                                         kvcache_model** model);
void kvcache_model_destroy(kvcache_model* model);
kvcache_status kvcache_model_site(const kvcache_model* model, int32_t layer, const char* name,
                                  int32_t* group, int32_t* layer_in_group);
kvcache_status kvcache_model_fit(kvcache_model* model, const kvcache_budget* budget,
                                 kvcache_capacity* capacity);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

#include "kvcache/c_stores.h"

#endif /* KVCACHE_C_API_H_ */
