#ifndef KVCACHE_C_CALIBRATION_H_
#define KVCACHE_C_CALIBRATION_H_

/* Each channel's offset and scale for a model's keys and values, and the codings that use them. */

#include "kvcache/c/cache.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct kvcache_calibration kvcache_calibration;

/* Each is [layers, heads, dim] for the whole model. */
typedef struct {
  size_t size;
  kvcache_tensor_view* key_offset;
  kvcache_tensor_view* key_scale;
  kvcache_tensor_view* value_offset;
  kvcache_tensor_view* value_scale;
} kvcache_calibration_tables;

/* Reads a .safetensors file, as `kvcache calibrate` writes. */
kvcache_status kvcache_calibration_load(const char* path, kvcache_calibration** calibration);
/* Copies four contiguous tables of floats, from any device. */
kvcache_status kvcache_calibration_create(const kvcache_calibration_tables* tables,
                                          kvcache_calibration** calibration);
/* Frees it, with the codings that it gave to groups. A cache has copies of its own. */
void kvcache_calibration_destroy(kvcache_calibration* calibration);
/* Fills each view that is not null, with float32 on the host that stays the calibration's. */
kvcache_status kvcache_calibration_get_tables(const kvcache_calibration* calibration,
                                              const kvcache_calibration_tables* tables);
/* Sets the group's key_coding, value_coding and their counts. The calibration keeps what they point
 * to until it is destroyed, so one thread at a time may call this. `layers` is the model's layer
 * for each of the group's; with a `layer_count` of 0 the group has them all. The group's heads are
 * the model's from `first_head` on. */
kvcache_status kvcache_calibration_apply(kvcache_calibration* calibration,
                                         kvcache_cache_group* group, const int32_t* layers,
                                         size_t layer_count, int64_t first_head);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_CALIBRATION_H_ */
