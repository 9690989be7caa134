#pragma once

/// @file
/// DeepSeek's lightning indexer, which scores the entries that each query may see and picks the top
/// k for sparse attention. An entry is one stored row: a token, or several that a compressor
/// pooled.
///
/// Lengths and offsets are read on the device, so one captured graph serves every step. None of the
/// calls needs a workspace. See docs/deepseek.md.

#include <optional>

#include "kvcache/compress.h"

namespace kvcache {

/// The largest `k` that `TopPositions` and `TopSlots` take.
inline constexpr int64_t kMaxTopK = 2048;

/// Says which entries each query may see. Of a sequence's `n` queries, query `j` is at position
/// `p = length - n + j`, and may see the first `(p + 1) / ratio` entries.
///
/// The tensors are int32 or int64, on the call's device. For an offset or a length past the end,
/// the CPU returns `kOutOfRange`; a GPU counts a fault, and treats what it names as padding.
struct IndexerBatch {
  TensorView lengths;  ///< `[sequences]`: each sequence's tokens, its queries included.
  /// `[sequences + 1]`, non-decreasing. Sequence `i` has the queries in
  /// `[offsets[i], offsets[i + 1])`, and any other query is padding. With none, every sequence has
  /// the same number of queries.
  std::optional<TensorView> offsets{};
  int64_t ratio = 1;  ///< Tokens per entry: the compressor's ratio, or 1 without a compressor.
};

/// Scores the entries that each query may see. `scores[t, e]` becomes the sum over heads `h` of
/// `weights[t, h] * ReLU(dot(query[t, h], key[e]))`. It enqueues on `launch.stream`.
///
/// `keys` has one head, in any format without a static scale. `query` is
/// `[tokens, heads, key width]` and `weights` is `[tokens, heads]`, each bf16, fp16 or fp32.
/// `scores` is float32 `[tokens, entries]`, with contiguous rows. Anything else is
/// `kInvalidArgument`.
///
/// Scores of entries that a query may not see are left as they were. An entry of a negative page id
/// scores -infinity. A score does not depend on the rest of the batch. For an offset, length or
/// page id past the end, the CPU returns `kOutOfRange`; a GPU counts a fault and treats it as
/// padding.
KVCACHE_API absl::Status IndexScores(const PagedRows& keys, const IndexerBatch& batch,
                                     const TensorView& query, const TensorView& weights,
                                     const TensorView& scores, const Launch& launch = {});

/// Writes the positions of each query's `k` best-scoring entries, among those that it may see. It
/// enqueues on `launch.stream`.
///
/// `scores` is float32 `[tokens, entries]`, as from `IndexScores`. `positions` is int32
/// `[tokens, k]`, with `k` from 1 to `kMaxTopK`. Both have contiguous rows. Anything else is
/// `kInvalidArgument`; `IndexerBatch` says what a length or an offset past the end does.
///
/// Positions come in increasing order, followed by -1 where a query sees fewer than `k` entries. Of
/// equal scores, the lower position wins. NaN counts as -infinity.
KVCACHE_API absl::Status TopPositions(const TensorView& scores, const IndexerBatch& batch,
                                      const TensorView& positions, const Launch& launch = {});

/// Does `TopPositions` and then `SlotsOf` in one kernel, with the errors of both. It enqueues on
/// `launch.stream`.
///
/// `slots` is int32 `[tokens, k]` with contiguous rows, and `k` from 1 to `kMaxTopK`. It gets the
/// slots in `entries` of each query's best entries, padded with -1, ready for
/// `AttentionSource::slots`. Only the page table of `entries` is read, not its pages.
KVCACHE_API absl::Status TopSlots(const TensorView& scores, const IndexerBatch& batch,
                                  const PagedRows& entries, const TensorView& slots,
                                  const Launch& launch = {});

/// Translates positions to slots, through the page table of each token's sequence. The pages are
/// not read. It enqueues on `launch.stream`.
///
/// `positions` is int32 or int64 `[tokens, k]`, and `slots` is int32 of the same shape with
/// contiguous rows. `offsets` assigns tokens to sequences, as `IndexerBatch::offsets` does. The
/// slot is -1 for a negative position or page id, and for a token outside `offsets`. For an offset,
/// position or page id past the end, the CPU returns `kOutOfRange`; a GPU counts a fault and treats
/// it as padding.
KVCACHE_API absl::Status SlotsOf(const PagedRows& entries, const TensorView& positions,
                                 const TensorView& slots, const Launch& launch = {},
                                 const std::optional<TensorView>& offsets = {});

}  // namespace kvcache
