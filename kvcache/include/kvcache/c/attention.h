#ifndef KVCACHE_C_ATTENTION_H_
#define KVCACHE_C_ATTENTION_H_

/* Attention that reads your pages in place. */

#include "kvcache/c/layout.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct {
  size_t size;
  const kvcache_page_layout* layout;
  const kvcache_tensor_view* pages;
  const kvcache_decode_options* options;
} kvcache_attention_pages;

typedef struct {
  size_t size;
  const kvcache_attention_pages* keys;
  const kvcache_attention_pages* values; /* Null if the keys are the values. */
  const kvcache_tensor_view* page_table; /* With `slots`, this and the lengths may be null. */
  const kvcache_tensor_view* lengths;
  int64_t window; /* 0 for none. */
  int64_t not_causal;
  int64_t keep_first;
  int64_t only_first;
  int64_t only_recent;
  int64_t skip_first;
  int64_t skip_recent;
  int64_t value_dim;
  int64_t ratio; /* 0 for 1. */
  const kvcache_tensor_view* slots;
} kvcache_attention_source;

typedef struct {
  size_t size;
  const kvcache_tensor_view* offsets;
  double softmax_scale; /* 0 for 1 / sqrt(the keys' width). */
  double softcap;       /* 0 for none. */
  const kvcache_tensor_view* sink_logits;
  const kvcache_tensor_view* tree_mask;
  const kvcache_tensor_view* lse;
  const kvcache_tensor_view* workspace;
  int64_t max_splits;
} kvcache_attention_options;

typedef struct {
  size_t size;
  const kvcache_tensor_view* out;
  const kvcache_tensor_view* lse;
} kvcache_partial_attention;

kvcache_status kvcache_attention_workspace_bytes(int32_t device, int32_t sources, int64_t* bytes);
kvcache_status kvcache_attend(const kvcache_attention_source* const* sources, size_t source_count,
                              const kvcache_tensor_view* query, const kvcache_tensor_view* out,
                              const kvcache_launch* launch,
                              const kvcache_attention_options* options);
kvcache_status kvcache_merge_attention(const kvcache_partial_attention* const* parts,
                                       size_t part_count, const kvcache_tensor_view* out,
                                       const kvcache_launch* launch,
                                       const kvcache_tensor_view* lse);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_ATTENTION_H_ */
