#pragma once

// DeepSeek's lightning indexer: it scores the entries that each query may see, and chooses the best
// k of them for sparse attention.
//
// Index tensors are int32 or int64. Lengths and offsets are read on the device, so one captured
// graph serves every step, and none of these calls needs a workspace. An offset, a length, a
// position or a page id past the end is refused by the CPU with kOutOfRange. A GPU counts it in the
// launch's fault record, and treats what it names as padding.

#include <optional>

#include "kvcache/compress.h"

namespace kvcache {

inline constexpr int64_t kMaxTopK = 2048;

// Of a sequence's n queries, query j is at position p = length - n + j. It may see the first
// (p + 1) / ratio entries.
struct IndexerBatch {
  TensorView lengths;  // [sequences], in tokens, with the queries' own.
  // [sequences + 1], never falling: sequence i has the queries in [offsets[i], offsets[i + 1]), and
  // any other query is padding. With none, the sequences share the queries equally.
  std::optional<TensorView> offsets{};
  int64_t ratio = 1;  // Tokens to an entry.
};

// scores[t, e] is the sum over heads h of weights[t, h] * ReLU(query[t, h] . key e), or -infinity
// for an entry of a negative page id. Only the entries that a query may see are written.
//
// `keys` have one head, and any format with no static scale. `query` is [tokens, heads, their
// width] and `weights` [tokens, heads], each bf16, fp16 or fp32. `scores` is float32 [tokens,
// entries], with contiguous rows. A score does not depend on the rest of the batch.
KVCACHE_API absl::Status IndexScores(const PagedRows& keys, const IndexerBatch& batch,
                                     const TensorView& query, const TensorView& weights,
                                     const TensorView& scores, const Launch& launch = {});

// Writes each query's k best entries to `positions`, int32 [tokens, k] with contiguous rows and k
// up to kMaxTopK. They come in rising order of position, and then -1 where there are fewer than k.
// Of equal scores the lower position wins. NaN counts as -infinity.
KVCACHE_API absl::Status TopPositions(const TensorView& scores, const IndexerBatch& batch,
                                      const TensorView& positions, const Launch& launch = {});

// TopPositions and then SlotsOf, in one kernel.
KVCACHE_API absl::Status TopSlots(const TensorView& scores, const IndexerBatch& batch,
                                  const PagedRows& entries, const TensorView& slots,
                                  const Launch& launch = {});

// Translates `positions`, [tokens, k], through the page table of each token's sequence, to `slots`,
// int32 of the same shape with contiguous rows. The slot is -1 for a negative position or page id,
// and for a token outside `offsets`, which are as in IndexerBatch. The pages are not read.
KVCACHE_API absl::Status SlotsOf(const PagedRows& entries, const TensorView& positions,
                                 const TensorView& slots, const Launch& launch = {},
                                 const std::optional<TensorView>& offsets = {});

}  // namespace kvcache
