#ifndef KVCACHE_C_INDEXER_H_
#define KVCACHE_C_INDEXER_H_

/**
 * @file
 * DeepSeek's lightning indexer. It scores the entries (rows of the cache) that each query may see,
 * and chooses the best k for sparse attention. Lengths and offsets are read on the device, so one
 * captured graph serves every step. No call here needs a workspace.
 */

#include "kvcache/c/compress.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * Which entries each query may see. Of a sequence's `n` queries, query `j` is at position
 * `p = length - n + j`, and may see the first `(p + 1) / ratio` entries.
 *
 * An offset or a length past the end gives `KVCACHE_OUT_OF_RANGE` on the CPU. A GPU counts a fault,
 * and treats what it names as padding.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** int32 or int64 of `[sequences]`: each sequence's tokens, its queries included. */
  const kvcache_tensor_view* lengths;
  /**
   * int32 or int64 of `[sequences + 1]`, never falling: sequence `i` has the queries from
   * `offsets[i]` up to `offsets[i + 1]`, and any other query is padding. With null, the sequences
   * share the queries equally.
   */
  const kvcache_tensor_view* offsets;
  /** The tokens that each entry stands for. 0 for 1. */
  int64_t ratio;
} kvcache_indexer_batch;

/**
 * Sets `scores[t, e]` to the sum over heads `h` of `weights[t, h] * ReLU(dot(query[t, h], key e))`.
 * Only the entries that a query may see are written. An entry of a negative page id scores
 * -infinity. A score does not depend on the rest of the batch.
 *
 * `keys` has one head, in any format with no static scale. `query` is `[tokens, heads, key width]`
 * and `weights` is `[tokens, heads]`, each bf16, fp16 or fp32. `scores` is float32 of
 * `[tokens, entries]`, with contiguous rows. `launch` may be null.
 *
 * A page id past the end gives `KVCACHE_OUT_OF_RANGE` on the CPU, and a GPU treats it as padding
 * and counts a fault.
 */
kvcache_status kvcache_index_scores(const kvcache_paged_rows* keys,
                                    const kvcache_indexer_batch* batch,
                                    const kvcache_tensor_view* query,
                                    const kvcache_tensor_view* weights,
                                    const kvcache_tensor_view* scores,
                                    const kvcache_launch* launch);

/**
 * Writes the positions of each query's `k` best entries, in rising order, and then -1 if the query
 * sees fewer than `k`. Of equal scores the lower position wins, and NaN counts as -infinity.
 *
 * `scores` is float32 of `[tokens, entries]`, as from `kvcache_index_scores`. `positions` is int32
 * of `[tokens, k]` with contiguous rows, and `k` is at most 2,048. `launch` may be null.
 */
kvcache_status kvcache_top_positions(const kvcache_tensor_view* scores,
                                     const kvcache_indexer_batch* batch,
                                     const kvcache_tensor_view* positions,
                                     const kvcache_launch* launch);

/**
 * Does `kvcache_top_positions` and then `kvcache_slots_of`, in one kernel. `slots` is int32 of
 * `[tokens, k]` with contiguous rows, and suits the `slots` of an attention source. The pages of
 * `entries` are not read. `launch` may be null.
 */
kvcache_status kvcache_top_slots(const kvcache_tensor_view* scores,
                                 const kvcache_indexer_batch* batch,
                                 const kvcache_paged_rows* entries,
                                 const kvcache_tensor_view* slots, const kvcache_launch* launch);

/**
 * Translates `positions`, int32 or int64 of `[tokens, k]`, to slots through the page table of each
 * token's sequence. `slots` is int32 of the same shape, with contiguous rows. The pages of
 * `entries` are not read. `offsets` is as in `kvcache_indexer_batch`. It and `launch` may be null.
 *
 * The slot is -1 for a negative position or page id, and for a token outside `offsets`. A position
 * or page id past the end gives `KVCACHE_OUT_OF_RANGE` on the CPU, and a GPU writes -1 and counts a
 * fault.
 */
kvcache_status kvcache_slots_of(const kvcache_paged_rows* entries,
                                const kvcache_tensor_view* positions,
                                const kvcache_tensor_view* slots, const kvcache_launch* launch,
                                const kvcache_tensor_view* offsets);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_INDEXER_H_ */
