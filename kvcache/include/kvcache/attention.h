#pragma once

/// @file
/// Attention that reads quantized pages in place: one softmax over the rows of one or more sources.
/// `Cache::Attend` does the same on a cache's own pages.

#include <optional>
#include <span>

#include "kvcache/layout.h"
#include "kvcache/quant/options.h"

namespace kvcache {

/// The most sources in one call of `Attend`.
inline constexpr int kMaxAttentionSources = 4;
/// The most partial results in one call of `MergeAttention`.
inline constexpr int kMaxAttentionParts = 8;
/// The widest key or value that attention takes. Widths must also be multiples of 16.
inline constexpr int64_t kMaxAttentionDim = 1024;
/// The most query heads that attention and the indexer take.
inline constexpr int64_t kMaxQueryHeads = 1024;

/// The pages that hold the keys, or the values, of an `AttentionSource`.
struct AttentionPages {
  /// The pages' layout. It is not owned, and is needed only until the call returns.
  const PageLayout* layout = nullptr;
  TensorView pages;  ///< uint8 `[num_pages, page_bytes]`, or the typed form in `PageLayout`.
  /// The static scale, rotation and channels that the rows were stored with.
  DecodeOptions options{};
};

/// One set of paged keys and values to attend to, and the rule for which rows each query sees.
///
/// A sequence's queries are its newest tokens, whose rows must already be stored. So if a sequence
/// has `n` queries and `length` tokens, query `j` is at position `length - n + j`. Index tensors
/// are int32 or int64, on the pages' device.
struct AttentionSource {
  AttentionPages keys;  ///< The key pages.
  /// The value pages. They have the same heads, rows per page and number of pages as the keys, but
  /// may differ in format and width. If left empty, the keys are also the values, as in DeepSeek's
  /// models, and each row is read once.
  AttentionPages values;
  /// `[sequences, pages]`: each sequence's page ids in order. A negative id is padding.
  TensorView page_table;
  TensorView lengths;  ///< `[sequences]`: each sequence's tokens, its queries included.
  /// A sliding window of 1 or more tokens: the query at position `p` sees the rows in
  /// `(p - window, p]`. With none, it sees all rows up to `p`.
  std::optional<int64_t> window{};
  /// If false, every query sees all of its sequence's rows, as for a shared prefix. The source then
  /// takes no `window`, `keep_first`, `only_*` or `skip_*`.
  bool causal = true;
  /// How many of a sequence's first rows stay visible behind the window, as attention sinks.
  int64_t keep_first = 0;
  /// With `only_recent`, limits a query to the two ends of the rows that it would otherwise see:
  /// the first `only_first` rows, and the latest `only_recent`. With both 0 there is no such limit.
  ///
  /// This splits a sequence between two sources: one sets `only_*`, and the other sets `skip_*` to
  /// the same numbers. No source takes both pairs. If `keep_first` is not 0, `only_first` must not
  /// exceed it.
  int64_t only_first = 0;
  /// With `only_first`, limits the query at position `p` to the rows in `(p - only_recent, p]` and
  /// the first `only_first` rows.
  int64_t only_recent = 0;
  /// Hides a sequence's first `skip_first` rows, which another source covers with `only_first`.
  int64_t skip_first = 0;
  /// Hides the rows in `(p - skip_recent, p]` from the query at position `p`. Another source covers
  /// them with `only_recent`.
  int64_t skip_recent = 0;
  /// If the keys are also the values: how many of a key's first channels are its value. 0 means
  /// all, and MLA has 512. It is a multiple of 16 and of the size of any rotation.
  int64_t value_dim = 0;
  /// Tokens per row, for a compressor's entries. `lengths` still counts tokens, and the query at
  /// position `p` sees the `(p + 1) / ratio` entries that are complete. With a ratio above 1, the
  /// source takes no `window`, `keep_first`, `only_*` or `skip_*`.
  int64_t ratio = 1;
  /// For sparse attention, `[tokens, k]`: each query sees only the rows at its own slots, such as
  /// those from `TopSlots`. A negative slot is padding. `page_table` and `lengths` are then not
  /// read, and the source takes no `window`, `keep_first`, `only_*` or `skip_*`.
  std::optional<TensorView> slots{};
};

/// The options of one attention call, shared by all its sources. Tensors are on the pages' device.
struct AttentionOptions {
  /// int32 or int64 `[sequences + 1]`, non-decreasing, like FlashAttention's `cu_seqlens_q`.
  /// Sequence `i` has the queries in `[offsets[i], offsets[i + 1])`, and any other query is
  /// padding. With none, every sequence has the same number of queries.
  std::optional<TensorView> offsets{};
  /// Multiplies each dot product of a query and a key. The default is `1 / sqrt(key width)`.
  std::optional<double> softmax_scale{};
  /// A logit soft cap, from 1e-30 to 1e30: a scaled score `s` becomes
  /// `softcap * tanh(s / softcap)`.
  std::optional<double> softcap{};
  /// Learned sinks, contiguous bf16, fp16 or fp32 `[query_heads]`: one more score in each softmax,
  /// whose value is zero.
  std::optional<TensorView> sink_logits{};
  /// int64 `[tokens]`, for a tree of speculative drafts in which parents come before their
  /// children. A query sees its sequence's `i`-th new token only if bit `i` of its mask is set, and
  /// a window counts only the rows that the query sees.
  ///
  /// The mask applies to causal sources, which must have a `ratio` of 1, and to sequences of at
  /// most 64 queries.
  std::optional<TensorView> tree_mask{};
  /// An optional output, float32 `[tokens, query_heads]`: the log-sum-exp (LSE), which is the
  /// natural log of each softmax's denominator, sink included. It is -infinity for a padding query,
  /// and for one that has neither a row nor a sink.
  std::optional<TensorView> lse{};
  /// Scratch memory, which `Attend` needs on a GPU: contiguous uint8 of at least
  /// `AttentionWorkspaceBytes`, aligned to 16 bytes. It needs no initialising. Calls that share a
  /// workspace must be ordered, as on one stream.
  std::optional<TensorView> workspace{};
  /// The most thread blocks, or CPU threads, that share the batch's work. 0 fills the device.
  int max_splits = 0;
};

/// Returns the size of an `AttentionOptions::workspace` that is enough for any call with that many
/// sources, whatever its shapes. It is 0 for the CPU. Fails with `kInvalidArgument` unless
/// `sources` is from 1 to `kMaxAttentionSources`.
KVCACHE_API absl::StatusOr<int64_t> AttentionWorkspaceBytes(Device device, int sources = 1);

/// Computes attention with one softmax over the rows of all `sources`, of which there are 1 to
/// `kMaxAttentionSources`. It enqueues on `launch.stream`, and on a GPU needs `options.workspace`.
///
/// `query` is `[tokens, query_heads, key width]` and `out` is `[tokens, query_heads, value width]`,
/// each bf16, fp16 or fp32. All sources have the same key width, value width and sequences. Query
/// head `h` reads KV head `h / (query_heads / heads)`. A query that sees no row gives zeros.
/// Lengths and offsets are read on the device, so one captured graph serves every step. Equal calls
/// give equal bits.
///
/// Rows of a negative page id take no part in the softmax. For a page id, slot, length or offset
/// past the end, the CPU returns `kOutOfRange`; a GPU leaves those rows out and counts a fault. Any
/// other bad argument is `kInvalidArgument`.
KVCACHE_API absl::Status Attend(std::span<const AttentionSource> sources, const TensorView& query,
                                const TensorView& out, const Launch& launch = {},
                                const AttentionOptions& options = {});

/// Computes attention over one source, with the contract of the `Attend` that takes a span of
/// sources. It enqueues on `launch.stream`, and on a GPU needs `options.workspace`.
///
/// `query` is `[tokens, query_heads, key width]` and `out` is `[tokens, query_heads, value width]`,
/// each bf16, fp16 or fp32.
inline absl::Status Attend(const AttentionSource& source, const TensorView& query,
                           const TensorView& out, const Launch& launch = {},
                           const AttentionOptions& options = {}) {
  return Attend(std::span(&source, 1), query, out, launch, options);
}

/// The result of attention over some of a sequence's rows, from `Attend` or from another kernel, as
/// `MergeAttention` takes it.
struct PartialAttention {
  /// bf16, fp16 or fp32 `[tokens, query_heads, dim]`, with `dim` a multiple of 16 up to
  /// `kMaxAttentionDim`.
  TensorView out;
  /// float32 `[tokens, query_heads]`: the natural log of each softmax's denominator. Where it is
  /// -infinity, `out` is not read.
  TensorView lse;
};

/// Merges partial results into the attention over all their rows, weighting each by its
/// log-sum-exp. It enqueues on `launch.stream`. Give any sink logit to only one of the parts, or it
/// is counted more than once.
///
/// `out` is bf16, fp16 or fp32 in the shape of each part's `out`. If given, `lse` is a float32
/// `[tokens, query_heads]` that gets the merged log-sum-exp. Fails with `kInvalidArgument` unless
/// there are 1 to `kMaxAttentionParts` parts, all of one shape and on one device.
KVCACHE_API absl::Status MergeAttention(std::span<const PartialAttention> parts,
                                        const TensorView& out, const Launch& launch = {},
                                        const std::optional<TensorView>& lse = {});

}  // namespace kvcache
