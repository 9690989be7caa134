#ifndef KVCACHE_C_MODEL_H_
#define KVCACHE_C_MODEL_H_

/**
 * @file
 * Making a cache's groups from a model's architecture: a preset, or a Hugging Face `config.json`.
 */

#include "kvcache/c/capacity.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * The cache groups of one architecture: which layers keep what, in which shapes.
 * `kvcache_model_fit` gives the groups, and `kvcache_model_site_of` finds a layer in them.
 */
typedef struct kvcache_model kvcache_model;

/**
 * The formats and other choices for a model's groups. Formats are names from `kvcache_format_name`.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * The format of keys, and the default for values and windows. With null, DeepSeek's latent rows
   * get the format that FlashMLA reads, and other rows get "fp8".
   */
  const char* format;
  /** The format of values. Null for the same as `format`. */
  const char* value_format;
  /** The format of a sliding window's keys. Null for the same as `format`. */
  const char* window_format;
  /** The format of a sparse-attention indexer's keys. Null for "fp8_pow2". */
  const char* indexer_format;
  /** The float dtype of compressors' inputs and of recurrent matrices. 0 for `KVCACHE_FP32`. */
  int32_t state_dtype;
  /**
   * The number of ranks. The groups are one rank's, with its share of the heads and at least one. 0
   * for 1.
   */
  int32_t tensor_parallel;
  /**
   * Exact rows: the `keep_first` of each `kvcache_cache_group` with keys and values. Chunked and
   * recurrent groups keep none.
   */
  int64_t keep_first;
  /** Exact rows: the `keep_recent` of each group that takes `keep_first`. */
  int64_t keep_recent;
  /** The format of exact rows. Null for "bf16". */
  const char* keep_format;
  /**
   * The rows in a page, for groups that have a row for each token. Snapshots of recurrent state are
   * as many tokens apart. 0 for 64.
   */
  int64_t rows_per_page;
  /** Flag: adds the layers of multi-token prediction (MTP), numbered on from the model's last. */
  int32_t draft_layers;
  /** Flag: sets `in_place` in the `kvcache_recurrence` of recurrent groups. */
  int32_t state_in_place;
} kvcache_model_options;

/**
 * Creates a model from a preset: "llama-3-8b" (or "gqa"), "deepseek-v3.2", "deepseek-v4-flash",
 * "deepseek-v4-pro" or "deepseek-v4.1-flash". Case does not matter, and "deepseek-" may be left
 * out. Any other name gives `KVCACHE_NOT_FOUND`. `options` may be null. Free the model with
 * `kvcache_model_destroy`.
 */
kvcache_status kvcache_model_preset(const char* name, const kvcache_model_options* options,
                                    kvcache_model** model);

/**
 * Creates a model from the contents of a Hugging Face `config.json`: `json_size` bytes of UTF-8 or
 * UTF-16, up to 16 MiB. With a `json_size` of 0, `json` ends in a NUL. `options` may be null. Free
 * the model with `kvcache_model_destroy`.
 *
 * Gives `KVCACHE_INVALID_ARGUMENT` for malformed JSON, and for an architecture whose cache the
 * groups cannot describe. An unknown architecture is read by general rules, so check
 * `kvcache_model_assumptions`.
 */
kvcache_status kvcache_model_from_config(const char* json, size_t json_size,
                                         const kvcache_model_options* options,
                                         kvcache_model** model);

/**
 * Frees a model with the groups and sentences that it gave out, or does nothing for null. A cache
 * that was made from those groups is not affected.
 */
void kvcache_model_destroy(kvcache_model* model);

/**
 * Sets `sentences` to an array of `count` strings, which say what had to be guessed about the
 * config, and which of its keys were not understood. A known architecture normally has none. The
 * model owns the array and the strings, which live as long as it does.
 */
kvcache_status kvcache_model_assumptions(const kvcache_model* model, const char* const** sentences,
                                         size_t* count);

/**
 * Finds the model's `layer` in the group called `name`, and sets `group` and `layer_in_group` to
 * the numbers that a cache's calls take. Gives `KVCACHE_INVALID_ARGUMENT` if the layer is in no
 * group of that name. The message then lists the names that the layer has.
 *
 * The names are "kv", "window", "recurrent", "indexer", "csa" and "hca", and the last three with
 * "_state" after them. DeepSeek-V4.1 has "entries_2", "entries_2_state", "indexer_2", "entries_1"
 * and "indexer_1", by their ratio. Where several layers get the same result, as in V4.1, the first
 * of them writes the rows and the others only read them.
 */
kvcache_status kvcache_model_site_of(const kvcache_model* model, int32_t layer, const char* name,
                                     int32_t* group, int32_t* layer_in_group);

/**
 * Shares a budget among the model's groups, and fills `capacity`, whose `groups` suit a
 * `kvcache_cache_config`. The model owns those groups and their layouts, until it is fitted again
 * or destroyed. If not even one block fits, it gives `KVCACHE_INVALID_ARGUMENT`, and the message
 * says how much memory would do.
 */
kvcache_status kvcache_model_fit(kvcache_model* model, const kvcache_budget* budget,
                                 kvcache_capacity* capacity);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_MODEL_H_ */
