#pragma once

// Attention that reads pages in place: one softmax over the rows of one or more sources.
//
// A sequence's queries are its newest tokens, which are already stored. So of n queries, and in a
// source that holds `length` rows of that sequence, query j is at position length - n + j.
//
// Rows of a negative page id are padding, and take no part in the softmax. Nor do those of a page
// id or a length past the end: the CPU refuses the call with kOutOfRange, and a GPU counts them in
// the launch's fault record. A query that sees no row gives zeros.

#include <optional>
#include <span>

#include "kvcache/layout.h"
#include "kvcache/quant/options.h"

namespace kvcache {

inline constexpr int kMaxAttentionSources = 4;
inline constexpr int kMaxAttentionParts = 8;  // For MergeAttention.
inline constexpr int64_t kMaxAttentionDim = 1024;
inline constexpr int64_t kMaxQueryHeads = 1024;

// A source's keys or values.
struct AttentionPages {
  const PageLayout* layout = nullptr;
  TensorView pages;
  DecodeOptions options{};  // The static scale, rotation and channels that they were stored with.
};

// Keys and values have the same heads, rows a page and number of pages. Their formats and widths
// are free. With `values` left empty the keys are also the values, as in DeepSeek's models, and
// each row is read once. Index tensors are int32 or int64.
struct AttentionSource {
  AttentionPages keys;
  AttentionPages values;
  TensorView page_table;  // [sequences, pages]
  TensorView lengths;     // [sequences]
  // The query at position p sees the rows in (p - window, p]. With no window, all up to p.
  std::optional<int64_t> window{};
  // If false every query sees all `lengths` rows, as of a shared prefix. It then takes neither a
  // window nor any of the fields below.
  bool causal = true;
  // Rows before this one are seen even behind the window: attention sinks.
  int64_t keep_first = 0;
  // These share one sequence's rows between two sources, by the query's position p. Of the rows
  // above, the ends are those before `*_first` and those in (p - `*_recent`, p]. With `only_*` the
  // query sees just its ends, and with `skip_*` all but them. A source takes one pair, and
  // `only_first` is at most a `keep_first` that is not 0.
  int64_t only_first = 0;
  int64_t only_recent = 0;
  int64_t skip_first = 0;
  int64_t skip_recent = 0;
  // Where the keys are the values: how many of a key's first channels. 0 is all, and MLA has 512.
  int64_t value_dim = 0;
  // Tokens to a row, for a compressor's entries. `lengths` still counts tokens, and the query at
  // position p sees the (p + 1) / ratio entries that are complete. It takes no window or ends.
  int64_t ratio = 1;
  // [tokens, k]: each query sees just these rows, such as its top k. A negative slot is padding.
  // The page table and the lengths are then not read, and it takes no window or ends.
  std::optional<TensorView> slots{};
};

struct AttentionOptions {
  // int32 or int64 [sequences + 1], never falling: sequence i has the queries in
  // [offsets[i], offsets[i + 1]), and any other query is padding. With none, the sequences share
  // the queries equally.
  std::optional<TensorView> offsets{};
  std::optional<double> softmax_scale{};  // 1 / sqrt(the keys' width) by default.
  std::optional<double> softcap{};        // A scaled score s becomes softcap * tanh(s / softcap).
  // Floats, [query_heads]: a score that joins each softmax, with a value of zero.
  std::optional<TensorView> sink_logits{};
  // int64 [tokens], for a tree of drafts in which parents come first. A query sees its sequence's
  // i-th new token only if it has bit i, and a window counts only the rows that it sees. The mask
  // applies to causal sources, and to sequences of at most 64 queries.
  std::optional<TensorView> tree_mask{};
  // Output: float32 [tokens, query_heads], the natural log of each softmax's denominator, sink
  // included. It is -infinity for padding, and where there is neither a row nor a sink.
  std::optional<TensorView> lse{};
  // Contiguous uint8 of at least AttentionWorkspaceBytes, aligned to 16. Its contents do not
  // matter. Calls that share one must be ordered, as on one stream.
  std::optional<TensorView> workspace{};
  // The most thread blocks, or CPU threads, that share the batch's work. 0 fills the device.
  int max_splits = 0;
};

// Enough for any call with that many sources, whatever its shapes. The CPU needs none.
KVCACHE_API absl::StatusOr<int64_t> AttentionWorkspaceBytes(Device device, int sources = 1);

// `query` is [tokens, query_heads, the keys' width] and `out` [tokens, query_heads, the values'],
// each bf16, fp16 or fp32. Query head h reads KV head h / (query_heads / heads). Lengths and
// offsets are read on the device, so one captured graph serves every step. Equal calls give equal
// bits.
KVCACHE_API absl::Status Attend(std::span<const AttentionSource> sources, const TensorView& query,
                                const TensorView& out, const Launch& launch = {},
                                const AttentionOptions& options = {});
inline absl::Status Attend(const AttentionSource& source, const TensorView& query,
                           const TensorView& out, const Launch& launch = {},
                           const AttentionOptions& options = {}) {
  return Attend(std::span(&source, 1), query, out, launch, options);
}

// Attention over some of the rows, from Attend or from another kernel.
struct PartialAttention {
  TensorView out;  // bf16, fp16 or fp32 [tokens, query_heads, dim], with dim a multiple of 16.
  TensorView lse;  // float32 [tokens, query_heads]. Where it is -infinity, `out` is not read.
};

// Attention over the rows of all the parts, and its LSE if wanted. Give a sink to one part only.
KVCACHE_API absl::Status MergeAttention(std::span<const PartialAttention> parts,
                                        const TensorView& out, const Launch& launch = {},
                                        const std::optional<TensorView>& lse = {});

}  // namespace kvcache
