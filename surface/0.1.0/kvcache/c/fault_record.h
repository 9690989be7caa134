#ifndef KVCACHE_C_FAULT_RECORD_H_
#define KVCACHE_C_FAULT_RECORD_H_

/* Counts of what operations met in data that only the device could see. */

#include "kvcache/c/base.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct kvcache_fault_record kvcache_fault_record;

typedef struct {
  size_t size;
  int64_t bad_indices;
  int64_t last_bad_index;
  int64_t non_finite_values;
  int64_t bad_scales;
  int64_t duplicate_slots;
} kvcache_fault_counts;

kvcache_status kvcache_fault_record_create(int32_t device, kvcache_fault_record** faults);
void kvcache_fault_record_destroy(kvcache_fault_record* faults);
kvcache_status kvcache_fault_record_read(const kvcache_fault_record* faults, void* stream,
                                         kvcache_fault_counts* counts);
kvcache_status kvcache_fault_record_check(const kvcache_fault_record* faults, void* stream);
kvcache_status kvcache_fault_record_reset(kvcache_fault_record* faults, void* stream);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_FAULT_RECORD_H_ */
