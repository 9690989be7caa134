#ifndef KVCACHE_C_OPTIONS_H_
#define KVCACHE_C_OPTIONS_H_

/* The arguments that operations share. */

#include "kvcache/c/fault_record.h"
#include "kvcache/c/tensor.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct {
  size_t size;
  void* stream; /* A cudaStream_t. */
  kvcache_fault_record* faults;
  int64_t check_duplicates;
  int64_t release_early;
} kvcache_launch;

typedef struct {
  size_t size;
  double scale;
  const kvcache_tensor_view* scale_tensor; /* In place of `scale`. */
  int64_t rotation;
  const kvcache_tensor_view* rotation_matrix;
  const char* ties;   /* "even", "toward_zero" or "away_from_zero". */
  const char* search; /* "quick" or "thorough". */
  const kvcache_tensor_view* clip_mask;
  const kvcache_tensor_view* norm_weight;
  double norm_epsilon; /* 0 for 1e-6. */
  const kvcache_tensor_view* rope_cos;
  const kvcache_tensor_view* rope_sin;
  const kvcache_tensor_view* positions;
  const kvcache_tensor_view* channel_offset;
  const kvcache_tensor_view* channel_scale;
  const char* rope_pairing; /* "adjacent", the default, or "halves" as in Llama. */
} kvcache_encode_options;

typedef struct {
  size_t size;
  double scale;
  const kvcache_tensor_view* scale_tensor; /* In place of `scale`. */
  int64_t rotation;
  const kvcache_tensor_view* rotation_matrix;
  const kvcache_tensor_view* channel_offset;
  const kvcache_tensor_view* channel_scale;
} kvcache_decode_options;

enum {
  KVCACHE_PLANE_CODES = 0,
  KVCACHE_PLANE_BLOCK_SCALES = 1,
  KVCACHE_PLANE_ROW_SCALES = 2,
  KVCACHE_PLANE_REFINEMENT = 3,
  KVCACHE_PLANE_TAIL = 4
};

typedef struct {
  size_t size;
  const kvcache_tensor_view* codes;
  const kvcache_tensor_view* block_scales;
  const kvcache_tensor_view* row_scales;
  const kvcache_tensor_view* refinement;
  const kvcache_tensor_view* tail;
} kvcache_planes;

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_OPTIONS_H_ */
