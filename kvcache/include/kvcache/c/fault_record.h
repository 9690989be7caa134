#ifndef KVCACHE_C_FAULT_RECORD_H_
#define KVCACHE_C_FAULT_RECORD_H_

/**
 * @file
 * Fault records, in which kernels count bad input that only the device can see.
 */

#include "kvcache/c/base.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * Counters in device memory, to which kernels add when they meet bad input, such as an index past
 * the end. Pass it in `kvcache_launch`, and read it when you choose. The counters never move, so a
 * captured graph keeps reporting to them.
 */
typedef struct kvcache_fault_record kvcache_fault_record;

/** What a fault record has counted since it was created or last reset. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** Slots, positions, page ids and row indices past the end. None of them touched memory. */
  int64_t bad_indices;
  /** The value of one of the indices that `bad_indices` counts. */
  int64_t last_bad_index;
  /** Values stored as zeros because they shared a scale with a NaN or an infinity. */
  int64_t non_finite_values;
  /** Rows, or runs of channels, zeroed because their scale was outside 1e-30 to 1e30. */
  int64_t bad_scales;
  /** Repeated slots in one store. Counted only if the launch sets `check_duplicates`. */
  int64_t duplicate_slots;
  /**
   * Values too large for a fixed scale, which were stored as the largest code. This costs accuracy
   * but is not a fault: `kvcache_fault_record_check` ignores it.
   */
  int64_t clipped_values;
} kvcache_fault_counts;

/**
 * Creates a fault record with all counts at 0. `device` is `KVCACHE_CPU` or a CUDA device index,
 * and must be that of the tensors in the calls that use the record. Free it with
 * `kvcache_fault_record_destroy`.
 */
kvcache_status kvcache_fault_record_create(int32_t device, kvcache_fault_record** faults);

/**
 * Frees a fault record, or does nothing for null. All work that was given the record must have
 * finished. Never pass the record of a cache, from `kvcache_cache_faults`.
 */
void kvcache_fault_record_destroy(kvcache_fault_record* faults);

/** Waits for `stream`, and fills `counts`. The record keeps its counts. */
kvcache_status kvcache_fault_record_read(const kvcache_fault_record* faults, void* stream,
                                         kvcache_fault_counts* counts);

/**
 * Waits for `stream`, and gives `KVCACHE_FAULT` if the record has counted any fault.
 * `kvcache_last_error` then describes them all. Clipped values are not faults. The record keeps its
 * counts.
 */
kvcache_status kvcache_fault_record_check(const kvcache_fault_record* faults, void* stream);

/** Enqueues setting all counts to 0 on `stream`, and does not wait. */
kvcache_status kvcache_fault_record_reset(kvcache_fault_record* faults, void* stream);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_FAULT_RECORD_H_ */
