#pragma once

/// @file
/// DeepSeek-V4's compressor, which pools each run of tokens into one row, called an entry. Pooling,
/// RMSNorm, RoPE, rotation and quantizing are all one kernel. See docs/compressor.md.

#include <optional>

#include "kvcache/layout.h"
#include "kvcache/quant/dense.h"

namespace kvcache {

/// The settings of one layer's compressor.
///
/// Entry `i` pools the `kv` rows of its window, the tokens `[i * ratio, (i + 1) * ratio)`, channel
/// by channel under a softmax of `gate`. The entry then goes through the norm, RoPE (at position
/// `i * ratio`) and rotation of `EncodeOptions`, and is quantized.
///
/// `kv` and `gate` are `[tokens, width]` of one dtype: bf16, fp16 or fp32. Their rows are
/// contiguous with any stride between them, and aligned to 16 bytes on a GPU. `width` is an entry's
/// `dim`, or twice that with `overlap`. `dim` is a multiple of 16, up to 4096.
struct Compressor {
  /// Tokens per entry, from 1 to 256. It is 4 for compressed sparse attention (CSA), and 128 for
  /// heavily compressed attention (HCA).
  int ratio = 0;
  /// Whether windows overlap, as in CSA. An entry then pools the first half of the columns of the
  /// previous window, together with the second half of the columns of its own.
  bool overlap = false;
  /// bf16, fp16 or fp32 `[ratio, width]`, added to the gate by each token's place in its window.
  std::optional<TensorView> bias{};
};

/// Compresses one sequence, from its first token, into unquantized entries. It enqueues on
/// `launch.stream`, on the device of `kv`. `Compressor` describes `kv` and `gate`.
///
/// `out` is bf16, fp16 or fp32 `[tokens / ratio, dim]`. Tokens after the last whole window are left
/// out. Fails with `kInvalidArgument` if the tensors do not match, or if `options` has channels, a
/// clip mask, RoPE positions or `RopePairing::kHalves`.
KVCACHE_API absl::Status Compress(const TensorView& kv, const TensorView& gate,
                                  const Compressor& compressor, const TensorView& out,
                                  const Launch& launch = {}, const EncodeOptions& options = {});

/// Compresses one sequence, from its first token, into quantized entries. It enqueues on
/// `launch.stream`, on the device of `kv`. `Compressor` describes `kv` and `gate`.
///
/// `out` has the planes of a `[tokens / ratio, dim]` tensor. Tokens after the last whole window are
/// left out. Fails with `kInvalidArgument` if the tensors do not match, or if `options` has
/// channels, a clip mask, RoPE positions or `RopePairing::kHalves`.
KVCACHE_API absl::Status Compress(const TensorView& kv, const TensorView& gate,
                                  const Compressor& compressor, const Quantized& out,
                                  const Launch& launch = {}, const EncodeOptions& options = {});

/// Pages together with the page table of a batch, as the compressor and the indexer take them. It
/// owns nothing.
struct PagedRows {
  const PageLayout& layout;  ///< The pages' layout, which must outlive this struct.
  TensorView pages;       ///< uint8 `[num_pages, page_bytes]`, or the typed form in `PageLayout`.
  TensorView page_table;  ///< int32 or int64 `[sequences, pages]`, on the pages' device.
};

/// Returns the layout of the state pages of `CompressStore`, where raw rows wait between calls
/// until their window is complete. It holds `kv` and `gate` as two heads, unquantized.
///
/// `dim` is an entry's width, and `dtype` is that of `kv` and `gate`. Fails with `kInvalidArgument`
/// unless `dim` is a positive multiple of 16 and `dtype` is bf16, fp16 or fp32.
KVCACHE_API absl::StatusOr<LayoutSpec> StateLayoutOf(const Compressor& compressor, int64_t dim,
                                                     DType dtype, int64_t rows_per_page = 64);

/// Returns the first token position whose raw row `CompressStore` still needs, for a sequence of
/// `length` tokens. State pages wholly before that position can be freed.
KVCACHE_API int64_t FirstStatePosition(const Compressor& compressor, int64_t length);

/// A ragged batch of at most 4096 sequences for `CompressStore`. Its tensors are int32 or int64, on
/// the pages' device. `Batch::compress` makes one for a cache's step.
struct CompressBatch {
  /// `[sequences + 1]`: sequence `i` has rows `[offsets[i], offsets[i + 1])` of `kv` and `gate`.
  TensorView offsets;
  TensorView starts;  ///< `[sequences]`: the position of each sequence's first new token.
  /// `[sequences]`: how many of a sequence's last tokens a later call may go back over, such as
  /// speculative drafts. Enough state is kept to resume from any of them: to roll back, pass a
  /// smaller start in the next call. With none, every token is final.
  std::optional<TensorView> unsettled{};
};

/// Compresses a batch's new tokens, and stores every entry that they complete. Entry `i` of a
/// sequence goes to its row `i` in `entries`, whose layout has one head. It enqueues on
/// `launch.stream`. `Compressor` describes `kv` and `gate`.
///
/// `state` has the layout from `StateLayoutOf`, and is indexed by token position like a
/// sliding-window cache. The call reads the earlier raw rows that it needs from there, and writes
/// only those that a later call can need. The stored entries do not depend on how a sequence is cut
/// into calls.
///
/// For an index past the end, or a needed state row that has no page, the CPU returns `kOutOfRange`
/// and a GPU counts a fault. Fails with `kInvalidArgument` if the tensors or layouts do not match,
/// or if `options` has channels, a clip mask, RoPE positions or `RopePairing::kHalves`.
KVCACHE_API absl::Status CompressStore(const PagedRows& entries, const PagedRows& state,
                                       const TensorView& kv, const TensorView& gate,
                                       const Compressor& compressor, const CompressBatch& batch,
                                       const Launch& launch = {},
                                       const EncodeOptions& options = {});

}  // namespace kvcache
