#ifndef KVCACHE_C_CALIBRATION_H_
#define KVCACHE_C_CALIBRATION_H_

/**
 * @file
 * Calibrations: an offset and a scale for each channel of a model's keys and values, which even out
 * the channels before they are quantized.
 */

#include "kvcache/c/cache.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * Owns a checked copy of a model's channel offsets and scales, from which
 * `kvcache_calibration_apply` makes the codings of a cache's groups.
 */
typedef struct kvcache_calibration kvcache_calibration;

/**
 * Pointers to the four tables of a calibration. Each is `[layers, heads, dim]` for the whole model,
 * with at most 2^24 values. Keys and values may differ in `heads` and `dim`. A store quantizes
 * `(x - offset) / scale`.
 */
typedef struct {
  size_t size;                       /**< The `sizeof` of this struct. */
  kvcache_tensor_view* key_offset;   /**< The keys' offsets, from -1e30 to 1e30. */
  kvcache_tensor_view* key_scale;    /**< The keys' scales, from 1e-30 to 1e30. */
  kvcache_tensor_view* value_offset; /**< The values' offsets, from -1e30 to 1e30. */
  kvcache_tensor_view* value_scale;  /**< The values' scales, from 1e-30 to 1e30. */
} kvcache_calibration_tables;

/**
 * Creates a calibration from a safetensors file, as `kvcache calibrate` writes. Its float tensors
 * have the names of the fields of `kvcache_calibration_tables`, and other tensors are ignored. Free
 * the result with `kvcache_calibration_destroy`.
 *
 * A file that is missing or malformed gives `KVCACHE_INVALID_ARGUMENT`, with the path and the cause
 * in the message.
 */
kvcache_status kvcache_calibration_load(const char* path, kvcache_calibration** calibration);

/**
 * Creates a calibration from copies of all four `tables`, which are contiguous bf16, fp16 or fp32
 * on any device. It copies them on the default stream, and waits. Free the result with
 * `kvcache_calibration_destroy`.
 */
kvcache_status kvcache_calibration_create(const kvcache_calibration_tables* tables,
                                          kvcache_calibration** calibration);

/**
 * Frees a calibration and the codings that it gave to groups, or does nothing for null. A cache
 * that was made from those groups has copies of its own.
 */
void kvcache_calibration_destroy(kvcache_calibration* calibration);

/**
 * Fills each view that `tables` points to, and skips its null fields. Set each view's `size` first.
 * The views are contiguous float32 on the host. The calibration owns their memory, which lives as
 * long as it does.
 */
kvcache_status kvcache_calibration_get_tables(const kvcache_calibration* calibration,
                                              const kvcache_calibration_tables* tables);

/**
 * Replaces the `key_coding` and `value_coding` of `group`, and their counts. Each layer gets its
 * channel tables, and a scale of 1 if the format has a static scale. Keys also get a Hadamard
 * rotation, over the largest power of two up to 128 that divides `dim`. Pages of bf16, fp16 or fp32
 * get no coding.
 *
 * Set the group's layouts and `layers` first. The array `layers` has the model's layer for each of
 * the group's. With a `layer_count` of 0 it may be null, and the group must have all the model's
 * layers. The group's heads are the model's from `first_head` on, as for a tensor-parallel rank.
 *
 * The calibration owns the codings until it is destroyed, so keep it until `kvcache_cache_create`
 * has returned. One thread at a time may call this on a calibration.
 */
kvcache_status kvcache_calibration_apply(kvcache_calibration* calibration,
                                         kvcache_cache_group* group, const int32_t* layers,
                                         size_t layer_count, int64_t first_head);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_CALIBRATION_H_ */
