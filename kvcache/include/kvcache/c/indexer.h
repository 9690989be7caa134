#ifndef KVCACHE_C_INDEXER_H_
#define KVCACHE_C_INDEXER_H_

/* DeepSeek's lightning indexer: scores, top-k, and from positions to slots. kvcache/indexer.h has
 * the contracts. */

#include "kvcache/c/compress.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct {
  size_t size;
  const kvcache_tensor_view* lengths;
  const kvcache_tensor_view* offsets;
  int64_t ratio; /* 0 for 1. */
} kvcache_indexer_batch;

kvcache_status kvcache_index_scores(const kvcache_paged_rows* keys,
                                    const kvcache_indexer_batch* batch,
                                    const kvcache_tensor_view* query,
                                    const kvcache_tensor_view* weights,
                                    const kvcache_tensor_view* scores,
                                    const kvcache_launch* launch);
kvcache_status kvcache_top_positions(const kvcache_tensor_view* scores,
                                     const kvcache_indexer_batch* batch,
                                     const kvcache_tensor_view* positions,
                                     const kvcache_launch* launch);
kvcache_status kvcache_top_slots(const kvcache_tensor_view* scores,
                                 const kvcache_indexer_batch* batch,
                                 const kvcache_paged_rows* entries,
                                 const kvcache_tensor_view* slots, const kvcache_launch* launch);
kvcache_status kvcache_slots_of(const kvcache_paged_rows* entries,
                                const kvcache_tensor_view* positions,
                                const kvcache_tensor_view* slots, const kvcache_launch* launch,
                                const kvcache_tensor_view* offsets);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_INDEXER_H_ */
