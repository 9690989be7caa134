#ifndef KVCACHE_C_CACHE_H_
#define KVCACHE_C_CACHE_H_

/**
 * @file
 * A whole KV cache: the pages of many layers, their allocator, and the tensors that kernels need
 * for each step.
 *
 * To run a step, call `kvcache_cache_reserve` and `kvcache_cache_batch`, then
 * `kvcache_cache_store_kv` and `kvcache_cache_attend` for each layer, and then `kvcache_commit`.
 */

#include "kvcache/c/attention.h"
#include "kvcache/c/layout.h"
#include "kvcache/c/page_allocator.h"
#include "kvcache/c/paged.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * Owns the pages of a model's layers and an allocator for them, and carries out the allocator's
 * plans. Calls name a layer by its `group` and by its index `layer` within that group, both from 0.
 *
 * One thread at a time may change a cache or its allocator, and any thread may launch kernels
 * through it. If CUDA refuses work that was already planned, the cache logs that, and every later
 * step gives `KVCACHE_INTERNAL`.
 */
typedef struct kvcache_cache kvcache_cache;

/** One of the tensors of a layer's recurrent state, for one sequence. */
typedef struct {
  size_t size;          /**< The `sizeof` of this struct. */
  int32_t dtype;        /**< The type of its elements, such as `KVCACHE_FP32`. */
  int32_t rank;         /**< Its number of axes, from 0 to 7. */
  const int64_t* shape; /**< `rank` sizes, each 1 or more. */
} kvcache_state_tensor;

/**
 * Layers that share a layout, a pool of pages and a page table. A page id names one page in each of
 * the layers.
 *
 * A group may keep exact rows: a second copy of each sequence's first and latest rows, in a wider
 * format, which attention reads instead of the quantized ones. That needs `values` and a ratio of
 * 1. The copy is a window group of its own: see `kvcache_cache_exact_group_of`.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The layout of the keys' pages. Leave it null in a recurrent group, and in no other. */
  const kvcache_page_layout* keys;
  /**
   * The layout of the values' pages, with the keys' `rows_per_page`. Null for layers with one row a
   * token, as in multi-head latent attention (MLA).
   */
  const kvcache_page_layout* values;
  /** The number of layers. 0 for 1. */
  int64_t layers;
  /** The pages of each layer on the device. `kvcache_fit` can work it out from a budget. */
  int64_t num_pages;
  /** The tokens that each row stands for. A row exists once its last token does. 0 for 1. */
  int64_t ratio;
  /** Which rows a sequence keeps. Null for all. A window needs a ratio of 1. */
  const kvcache_window* window;
  /**
   * The pages of each layer in the host tier, or 0 for none. Give some to every group or to none.
   */
  int64_t host_pages;
  /**
   * The keys' codings: the static scale, rotation and channel tables that the cache's stores apply
   * and its reads undo. A null item is a layer with no coding. `kvcache_cache_create` copies their
   * tensors, from any device.
   */
  const kvcache_decode_options* const* key_coding;
  /** The items in `key_coding`: 0 for none, 1 for all the layers to share, or `layers`. */
  size_t key_coding_count;
  /** The values' codings, in the same form as `key_coding`. */
  const kvcache_decode_options* const* value_coding;
  /** The items in `value_coding`: 0 for none, 1 for all the layers to share, or `layers`. */
  size_t value_coding_count;
  /** Exact rows: every query reads this many first rows from the exact copy. */
  int64_t keep_first;
  /**
   * Exact rows: the query at position `p` reads the rows in `(p - keep_recent, p]` from the exact
   * copy.
   */
  int64_t keep_recent;
  /** The exact copy's format: any with no static scale. It has no coding. Null for "bf16". */
  const char* keep_format;
  /**
   * The exact copy's pages on the device. With 0, the pool is as `kvcache_fit` makes it for a
   * default budget, but holds no more tokens than this group's.
   */
  int64_t keep_pages;
  /** The exact copy's pages in the host tier. 0 for a default like that of `keep_pages`. */
  int64_t keep_host_pages;
  /**
   * Makes the group recurrent: each layer has these tensors instead of rows, and a page is one
   * sequence's state. Such a group takes no values, codings or exact rows.
   */
  const kvcache_state_tensor* const* state;
  /** The items in `state`: 0 for a group of rows, or 1 to 16, of up to 1 GiB together. */
  size_t state_count;
  /** The settings of a recurrent group, which no other group uses. Null for the defaults. */
  const kvcache_recurrence* recurrence;
} kvcache_cache_group;

/** What `kvcache_cache_create` makes a cache from. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The groups of layers, which calls then name by their index in this list. */
  const kvcache_cache_group* const* groups;
  /** The items in `groups`: at least 1, and at most 16 with the groups of exact rows. */
  size_t group_count;
  /** Where the pages are: `KVCACHE_CPU` or a CUDA device index. 0 is GPU 0, and not the CPU. */
  int32_t device;
  /**
   * Your own memory for the pages, which must outlive the cache: contiguous uint8 on `device`, of
   * at least `kvcache_cache_bytes_needed`, aligned to 16 bytes. With null, the cache allocates its
   * own.
   */
  const kvcache_tensor_view* memory;
  /** The most sequences in one step. 0 for 256. */
  int64_t max_batch_sequences;
  /** The most new tokens in one step, over all its sequences. 0 for 65,536. */
  int64_t max_batch_tokens;
  /** The greatest length of a sequence, which sets the width of the page tables. 0 for 131,072. */
  int64_t max_sequence_tokens;
  /**
   * Gets the cache's log messages, each with a level such as `KVCACHE_LOG_INFO`. It runs on the
   * thread of the call that logs, and must not call the cache. `message` is valid only until it
   * returns. With null, nothing is logged.
   */
  void (*log)(void* context, int32_t level, const char* message);
  /** Passed to `log` as `context`. What it points to must outlive the cache. */
  void* log_context;
  /** The options for eviction, checkpoints and events. Null for the defaults. */
  const kvcache_allocator_options* allocator;
} kvcache_cache_config;

/** The `part` of a layer that a call works on. */
enum {
  KVCACHE_PART_KEYS = 0,  /**< The keys, or the only rows of a group with no values. */
  KVCACHE_PART_VALUES = 1 /**< The values. */
};

/** When a step waits for its pages that are still on their way from the host tier. */
enum {
  /** The step's stream waits for all of them before the step starts. */
  KVCACHE_LOADS_BEFORE_STEP = 0,
  /**
   * The step starts at once, so that compute overlaps the loads. You must call
   * `kvcache_cache_await_layer` before each use of a layer.
   */
  KVCACHE_LOADS_BY_LAYER = 1
};

/**
 * Pointers to the tensor views that kernels need for a step, in one group. Point each field that
 * you want at a view of your own, whose `size` is set, and leave the others null.
 * `kvcache_cache_batch` or `kvcache_cache_padded_batch` fills those views, and
 * `kvcache_cache_attend` takes the same struct.
 *
 * The tensors are on the cache's device, and are int32 unless stated. They belong to the cache and
 * keep their addresses for its life. Each reserve overwrites them in stream order.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * int64 of `[tokens]`, for stores: the slot of the row that each new token completes, or -1 if it
   * has none to write. In a recurrent group, the slot for the state after each token, or -1.
   */
  kvcache_tensor_view* slots;
  /**
   * `[sequences, pages]`: the group's page ids, with -1 past a sequence's end and behind a window.
   * In a recurrent group, the slot in `write_slots` and then that of each later draft.
   */
  kvcache_tensor_view* page_table;
  /**
   * `[sequences]`: each length in rows, which is its tokens over the group's ratio. In a recurrent
   * group, it is the number of state slots that the sequence has in this step.
   */
  kvcache_tensor_view* rows;
  /**
   * `[sequences + 1]`: where each sequence's pages start in `csr_pages`. The two are the page table
   * in the compressed sparse row form that FlashInfer takes.
   */
  kvcache_tensor_view* csr_offsets;
  /**
   * The sequences' page ids end to end, each from the first page of its window's latest rows. It is
   * defined up to the last of `csr_offsets`.
   */
  kvcache_tensor_view* csr_pages;
  /** `[sequences]`: the rows in each sequence's last page, for FlashInfer. */
  kvcache_tensor_view* last_page_rows;
  /** `[sequences]`: each length in tokens, the new ones included. */
  kvcache_tensor_view* lengths;
  /** `[sequences + 1]`: where each sequence's new tokens start in the batch. */
  kvcache_tensor_view* offsets;
  /** `[sequences]`: the position of each sequence's first new token. */
  kvcache_tensor_view* starts;
  /** `[sequences]`: how many last tokens may be rolled back, for `kvcache_compress_batch`. */
  kvcache_tensor_view* unsettled;
  /**
   * int64 of `[tokens]`: each new token's position, as for RoPE. A draft's follows its parent's.
   */
  kvcache_tensor_view* positions;
  /** Gets the greatest of `lengths`, on the host. In a padded batch, the most that one can be. */
  int64_t* max_length;
  /**
   * `[sequences]` in a recurrent group, and otherwise empty: the slot with each sequence's state
   * before the step. Padding is slot 0.
   */
  kvcache_tensor_view* read_slots;
  /**
   * `[sequences]` in a recurrent group, and otherwise empty: the slot that is to get the state
   * after the tokens that are not drafts, or after the first token if all are. Padding is slot 0.
   */
  kvcache_tensor_view* write_slots;
  /**
   * `[sequences + 1]`: the running sum of `rows`, as the `offsets` of a packed `kvcache_selection`.
   * It is all 0 in a recurrent group.
   */
  kvcache_tensor_view* row_offsets;
  /** Gets the sum of `rows`, on the host. In a padded batch, the most that it can be. */
  int64_t* total_rows;
  /**
   * int64 of `[tokens]`: the mask for trees of drafts, which is -1 except in a sequence whose
   * drafts branch. If this field is not null, the cache's attention always applies the mask, which
   * a graph that is to serve trees needs. With null, it does so only if the latest batch has trees.
   */
  kvcache_tensor_view* tree_mask;
} kvcache_batch;

/**
 * Sets `bytes` to the device memory that the pages of such a cache take:
 * `layers * num_pages * page_bytes`, summed over keys and values and over all groups, those of
 * exact rows included. The batch tensors and the attention workspace come on top.
 */
kvcache_status kvcache_cache_bytes_needed(const kvcache_cache_config* config, int64_t* bytes);

/**
 * Creates a cache, and allocates its batch tensors, its host tier and, unless `config` has
 * `memory`, its pages. It copies the layouts and codings, so you may free those afterwards. Free
 * the cache with `kvcache_cache_destroy`.
 *
 * Gives `KVCACHE_UNSUPPORTED` if the device cannot be used, and `KVCACHE_OUT_OF_MEMORY` if the
 * pages do not fit.
 */
kvcache_status kvcache_cache_create(const kvcache_cache_config* config, kvcache_cache** cache);

/**
 * Frees a cache with its allocator, its fault record and all that it gave out, or does nothing for
 * null. It may wait for the device. Destroy the cache's store tiers first.
 */
void kvcache_cache_destroy(kvcache_cache* cache);

/**
 * Returns the cache's allocator, through which you add and release sequences, commit steps, look up
 * prefixes and read metrics. The cache owns it, and it lives as long as the cache. Returns null for
 * a null cache.
 */
kvcache_page_allocator* kvcache_cache_allocator(kvcache_cache* cache);

/**
 * Opens a step, and sets `step` to its id. Each of the `count` sequences of `batch` gets the pages
 * for its new tokens in every group. The call enqueues on `stream` the filling of the batch
 * tensors, the clearing of new pages and the copying of shared ones. `loads` is
 * `KVCACHE_LOADS_BEFORE_STEP` or `KVCACHE_LOADS_BY_LAYER`.
 *
 * Get the tensors from `kvcache_cache_batch`. Put all of the step's work on `stream`, or join it
 * into `stream`, before the next reserve and before `kvcache_commit` or `kvcache_abort` ends the
 * step. The cache orders everything else on the device, and this call blocks only if the device is
 * 16 steps behind, or 64 calls behind with the host tier's copies.
 *
 * Up to 8 steps may be open. A sequence may be in several, but in none after one in which it has
 * drafts.
 *
 * Gives `KVCACHE_OUT_OF_PAGES`, and reserves nothing, if any group lacks pages. Gives
 * `KVCACHE_INVALID_ARGUMENT` for a batch past the limits of the config, and `KVCACHE_UNSUPPORTED`
 * if `stream` is capturing a graph.
 */
kvcache_status kvcache_cache_reserve(kvcache_cache* cache, const kvcache_growth* batch,
                                     size_t count, void* stream, int32_t loads, uint64_t* step);

/**
 * Does a `kvcache_cache_reserve` in which a sequence's drafts may form a tree. The batch's
 * `positions` and `tree_mask` follow the tree. End the step with `kvcache_commit_nodes`.
 *
 * A node is a token's index among its sequence's new tokens. `parents` has, for each draft of the
 * batch in order, the node that it follows: an earlier draft, or the last token that is not a
 * draft, which is -1 if all are drafts. A sequence whose drafts branch has at most 64 new tokens,
 * and needs a ratio of 1 in every group.
 */
kvcache_status kvcache_cache_reserve_trees(kvcache_cache* cache, const kvcache_growth* batch,
                                           size_t count, const int32_t* parents,
                                           size_t parent_count, void* stream, int32_t loads,
                                           uint64_t* step);

/**
 * Fills the views and numbers that `batch` points to, for `group` in the latest reserve that
 * succeeded. It launches nothing. Gives `KVCACHE_INVALID_ARGUMENT` if there has been no reserve.
 */
kvcache_status kvcache_cache_batch(const kvcache_cache* cache, int32_t group,
                                   const kvcache_batch* batch);

/**
 * Fills the views and numbers that `batch` points to, with the shapes of a step of `sequences`
 * sequences and `tokens` new tokens. Whatever lies past the latest reserve's batch is padding. So a
 * CUDA graph that is captured on these views can be replayed after each reserve that fits in them.
 *
 * It needs no earlier reserve. The two sizes are at most the config's `max_batch_sequences` and
 * `max_batch_tokens`.
 */
kvcache_status kvcache_cache_padded_batch(const kvcache_cache* cache, int32_t group,
                                          int64_t sequences, int64_t tokens,
                                          const kvcache_batch* batch);

/**
 * Makes `stream` wait until one layer has the pages that the latest step loads from the host tier.
 * The host does not wait. It does nothing unless that step was reserved with
 * `KVCACHE_LOADS_BY_LAYER` and has such loads. A graph cannot capture the wait: that gives
 * `KVCACHE_UNSUPPORTED`.
 */
kvcache_status kvcache_cache_await_layer(const kvcache_cache* cache, int32_t group, int32_t layer,
                                         void* stream);

/**
 * Does a `kvcache_store` to one layer's keys or values: `part` is `KVCACHE_PART_KEYS` or
 * `KVCACHE_PART_VALUES`. `slots` is normally the group's in a `kvcache_batch`, and `rows` is bf16,
 * fp16 or fp32 of `[tokens, heads, dim]`. If the group keeps exact rows, it writes both copies, and
 * `slots` must be the batch's or a view of them. A recurrent group is refused.
 *
 * If the layer has a coding, the call uses it, and refuses `options` with a scale, a rotation or
 * channel tables. Faults go to the cache's record unless `launch` has one. `launch` and `options`
 * may be null.
 */
kvcache_status kvcache_cache_store(const kvcache_cache* cache, int32_t group, int32_t layer,
                                   int32_t part, const kvcache_tensor_view* slots,
                                   const kvcache_tensor_view* rows, const kvcache_launch* launch,
                                   const kvcache_encode_options* options);

/**
 * Does a `kvcache_cache_store` of one layer's `keys` and one of its `values`, to the same `slots`.
 * Each is bf16, fp16 or fp32 of `[tokens, heads, dim]`, and the group must have values. It is one
 * kernel if the two have the same format and scale search, and one more for exact rows. `launch`,
 * `key_options` and `value_options` may be null.
 */
kvcache_status kvcache_cache_store_kv(const kvcache_cache* cache, int32_t group, int32_t layer,
                                      const kvcache_tensor_view* slots,
                                      const kvcache_tensor_view* keys,
                                      const kvcache_tensor_view* values,
                                      const kvcache_launch* launch,
                                      const kvcache_encode_options* key_options,
                                      const kvcache_encode_options* value_options);

/**
 * Does a `kvcache_dequantize` of one layer's keys or values: `part` is `KVCACHE_PART_KEYS` or
 * `KVCACHE_PART_VALUES`. `out` is bf16, fp16 or fp32, with the selection's token axes and then
 * `[heads, dim]`. It reads only the pages of `group`, and not the copy of its exact rows. A
 * recurrent group is refused.
 *
 * If the layer has a coding, the call undoes it, and refuses `options` with a scale, a rotation or
 * channel tables. Faults go to the cache's record unless `launch` has one. `launch` and `options`
 * may be null.
 */
kvcache_status kvcache_cache_dequantize(const kvcache_cache* cache, int32_t group, int32_t layer,
                                        int32_t part, const kvcache_selection* selection,
                                        const kvcache_tensor_view* out,
                                        const kvcache_launch* launch,
                                        const kvcache_decode_options* options);

/**
 * Computes one layer's attention for the batch's new tokens, whose keys and values the layer must
 * already have stored. `query` is `[tokens, query_heads, key width]` and `out` is
 * `[tokens, query_heads, value width]`, each bf16, fp16 or fp32.
 *
 * `batch` needs this group's `page_table`, and the `lengths` and `offsets`, as
 * `kvcache_cache_batch` or `kvcache_cache_padded_batch` filled them. A chunked group also needs
 * `max_length`, and is refused once that is past its first chunk. `window` is a sliding window in
 * tokens, at most the group's own. With 0 it is the group's, if there is one.
 *
 * The call undoes the layer's coding, which a format with a static scale must have, and reads any
 * exact rows from their copy. `launch` and `options` may be null, and `options` must have no
 * `offsets`. Unless those two give others, the call uses the cache's fault record and
 * `kvcache_cache_attention_workspace`.
 */
kvcache_status kvcache_cache_attend(const kvcache_cache* cache, int32_t group, int32_t layer,
                                    const kvcache_batch* batch, const kvcache_tensor_view* query,
                                    const kvcache_tensor_view* out, const kvcache_launch* launch,
                                    const kvcache_attention_options* options, int64_t window);

/** One layer of a cache, as a source of `kvcache_cache_attend_sources`. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * The layer's group, which also gives its ratio. If it has no values, its keys are the values.
   */
  int32_t group;
  /** The layer's index within its group. */
  int32_t layer;
  /**
   * This group's batch, with the fields that `kvcache_cache_attend` needs. All the sources' batches
   * must be of one step. `max_length` and `tree_mask` serve all sources, whichever batch has them.
   */
  const kvcache_batch* batch;
  /**
   * For sparse attention, int32 or int64 of `[tokens, k]`: each query sees just these slots, as
   * from `kvcache_top_slots`. A negative slot is padding. Null to use the page table.
   */
  const kvcache_tensor_view* slots;
  /**
   * A sliding window in tokens, at most the group's own. 0 for the group's. It must be 0 with
   * `slots`.
   */
  int64_t window;
  /**
   * In a group with no values: how many of a key's first channels are its value, such as 512 in
   * multi-head latent attention (MLA). 0 for all.
   */
  int64_t value_dim;
} kvcache_cache_source;

/**
 * Does a `kvcache_cache_attend` with one softmax over several layers of the cache, such as
 * DeepSeek-V4's window and its compressed entries. It takes 1 to 4 sources, and a group's exact
 * rows count as one of those. On a GPU, more sources than `kvcache_cache_attention_workspace`
 * serves need a `workspace` in `options`. `launch` and `options` may otherwise be null.
 */
kvcache_status kvcache_cache_attend_sources(const kvcache_cache* cache,
                                            const kvcache_cache_source* const* sources,
                                            size_t source_count, const kvcache_tensor_view* query,
                                            const kvcache_tensor_view* out,
                                            const kvcache_launch* launch,
                                            const kvcache_attention_options* options);

/**
 * Fills `workspace` with a view of the scratch memory that the cache's attention uses if its
 * options give none. Calls that use it must be ordered, as on one stream. It serves two sources if
 * the cache has several groups, those of exact rows included, and otherwise one.
 *
 * The cache allocates it at its first use, even during a graph capture, and never moves it. Call
 * this at start-up to allocate it early.
 */
kvcache_status kvcache_cache_attention_workspace(const kvcache_cache* cache,
                                                 kvcache_tensor_view* workspace);

/**
 * Returns the number of the group that holds the exact rows of `group`. Such groups come after
 * those of the config, in the same order. Returns -1 if `group` keeps no exact rows or does not
 * exist, and for a null cache.
 */
int32_t kvcache_cache_exact_group_of(const kvcache_cache* cache, int32_t group);

/**
 * Gives the layout and the pages of one layer's keys or values, for your own kernels or for calls
 * such as `kvcache_gather`. Those know nothing of the layer's coding, so pass it yourself. `part`
 * is `KVCACHE_PART_KEYS` or `KVCACHE_PART_VALUES`.
 *
 * `pages` gets a view of uint8 of `[num_pages, page_bytes]`. `layout` or `pages` may be null if you
 * do not want it. The cache owns both results, which live as long as it does: do not destroy the
 * layout.
 */
kvcache_status kvcache_cache_layer_at(const kvcache_cache* cache, int32_t group, int32_t layer,
                                      int32_t part, const kvcache_page_layout** layout,
                                      kvcache_tensor_view* pages);

/**
 * Fills `state` with a view of one of a recurrent layer's tensors, as `[num_pages, shape...]`.
 * `tensor` is its index in the group's `state`. Your kernels read and write it at the batch's
 * `read_slots` and `write_slots`. The cache owns the memory, which lives as long as it does.
 */
kvcache_status kvcache_cache_state_at(const kvcache_cache* cache, int32_t group, int32_t layer,
                                      int32_t tensor, kvcache_tensor_view* state);

/**
 * Returns the fault record that the cache's calls use if their launch has none, or null for a null
 * cache. The cache owns it, and it lives as long as the cache: do not destroy it.
 */
kvcache_fault_record* kvcache_cache_faults(const kvcache_cache* cache);

/**
 * Fills `memory` with one contiguous uint8 view of all of a tier's pages, such as to register with
 * an RDMA transport. `tier` is `KVCACHE_TIER_DEVICE` or `KVCACHE_TIER_HOST`. The view is valid for
 * the cache's life.
 */
kvcache_status kvcache_cache_memory(const kvcache_cache* cache, int32_t tier,
                                    kvcache_tensor_view* memory);

/**
 * Returns a hash of what gives the cache's pages their meaning: every group's layouts, layers,
 * ratio, window, state, codings and exact rows. It is equal on every machine and in every release,
 * and does not cover the numbers of pages. Returns 0 for a null cache.
 */
uint64_t kvcache_cache_fingerprint(const kvcache_cache* cache);

/**
 * Returns the bytes of one entry's payload, for a `kind` of `KVCACHE_ENTRY_BLOCK` or
 * `KVCACHE_ENTRY_CHECKPOINT`. A payload is the entry's pages as they are stored: by group, then
 * keys before values, then page, then layer. Returns 0 if the cache has no entries of that kind,
 * and for a null cache.
 */
int64_t kvcache_cache_payload_bytes(const kvcache_cache* cache, int32_t kind);

/**
 * Copies the pages of `count` cached entries to the rows of `payloads`. The copy takes its place in
 * `stream`, and the call does not wait for it.
 *
 * `payloads` is uint8 of `[count, width]`, where `width` is at least each entry's
 * `kvcache_cache_payload_bytes`. Its pointer and row stride are multiples of 16. It is on the
 * cache's device, or in host memory that is pinned for that device.
 *
 * Gives `KVCACHE_NOT_FOUND` unless all the entries are on the device, and `KVCACHE_UNSUPPORTED` if
 * `stream` is capturing a graph.
 */
kvcache_status kvcache_cache_export_payloads(kvcache_cache* cache, const kvcache_entry* entries,
                                             size_t count, const kvcache_tensor_view* payloads,
                                             void* stream);

/**
 * Adds to the prefix cache those of `count` entries that the device lacks, and fills their pages
 * from the rows of `payloads`, which is as for `kvcache_cache_export_payloads`. List a prefix's
 * entries from first to last. The copy takes its place in `stream`, and the call does not wait for
 * it. The bytes are not checked: `kvcache_import_records` does that.
 *
 * Gives `KVCACHE_OUT_OF_PAGES`, and adds none, unless all fit. Gives `KVCACHE_UNSUPPORTED` if
 * `stream` is capturing a graph.
 */
kvcache_status kvcache_cache_import_payloads(kvcache_cache* cache, const kvcache_entry* entries,
                                             size_t count, const kvcache_tensor_view* payloads,
                                             void* stream);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_CACHE_H_ */
