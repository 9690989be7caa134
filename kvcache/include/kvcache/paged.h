#pragma once

/// @file
/// Stores and reads on pages that the caller owns, for an engine with its own block manager. Each
/// is a fused kernel on the pages' device. `PageLayout` says what a `pages` tensor must be.

#include "kvcache/layout.h"
#include "kvcache/quant/options.h"
#include "kvcache/selection.h"

namespace kvcache {

/// Quantizes `rows` and writes them into `pages` at `slots`. It is one launch on `launch.stream`.
///
/// `slots` is int32 or int64 of any shape, and its axes are the token axes. No two slots may be
/// equal, but a negative one is padding and is skipped. `rows` is bf16, fp16 or fp32
/// `[tokens..., heads, dim]`; the heads axis may be left out if there is one head.
///
/// For a slot past the end, the CPU returns `kOutOfRange`, and a GPU skips the row and counts a
/// fault. A tensor or an option that does not suit the layout is `kInvalidArgument`.
KVCACHE_API absl::Status Store(const PageLayout& layout, const TensorView& pages,
                               const TensorView& slots, const TensorView& rows,
                               const Launch& launch = {}, const EncodeOptions& options = {});

/// The keys' or the values' half of the arguments of `StoreKv`. It owns nothing.
struct StorePart {
  const PageLayout& layout;  ///< The layout of `pages`, which must outlive this struct.
  TensorView pages;         ///< uint8 `[num_pages, page_bytes]`, or the typed form in `PageLayout`.
  TensorView rows;          ///< The rows to store: bf16, fp16 or fp32 `[tokens..., heads, dim]`.
  EncodeOptions options{};  ///< How to quantize `rows`.
};

/// Does `Store` for keys and for values, at the same `slots`. It enqueues on `launch.stream`, as
/// one launch if both have the same format and `EncodeOptions::search`.
///
/// Besides the errors of `Store`, it fails with `kInvalidArgument` unless the key pages and the
/// value pages have the same number of slots.
KVCACHE_API absl::Status StoreKv(const StorePart& keys, const StorePart& values,
                                 const TensorView& slots, const Launch& launch = {});

/// Copies rows that are already quantized, such as those from `Gather` or `Quantize`, into `pages`
/// at `slots`. It is one launch on `launch.stream`.
///
/// `planes` has exactly the layout's planes, each `[tokens..., heads, width]`; row scales have no
/// width axis. Slots and errors are as for `Store`.
KVCACHE_API absl::Status StoreQuantized(const PageLayout& layout, const TensorView& pages,
                                        const TensorView& slots, const Planes& planes,
                                        const Launch& launch = {});

/// The options of `Gather`.
struct GatherOptions {
  /// Whether padding leaves its rows of the output as they are. By default they become zeros.
  bool skip_padding = false;
};

/// Copies the selected rows out of `pages`, still quantized. It is one launch on `launch.stream`.
///
/// `out` has exactly the layout's planes, each `[tokens..., heads, width]`, where the token axes
/// are `ShapeOf(selection)`. Row scales have no width axis, and the heads axis may be left out if
/// there is one head. Padding reads as zeros, unless `options.skip_padding` is set.
///
/// For an index past the end, the CPU returns `kOutOfRange`, and a GPU gives zeros and counts a
/// fault. A tensor that does not suit the layout is `kInvalidArgument`.
KVCACHE_API absl::Status Gather(const PageLayout& layout, const TensorView& pages,
                                const Selection& selection, const Planes& out,
                                const Launch& launch = {}, const GatherOptions& options = {});

/// Decodes the selected rows of `pages` into `out`. It is one launch on `launch.stream`.
///
/// `out` is bf16, fp16 or fp32 `[tokens..., heads, dim]`, where the token axes are
/// `ShapeOf(selection)`; the heads axis may be left out if there is one head. `options` repeats the
/// static scale, rotation and channels of the store. Padding reads as zeros.
///
/// For an index past the end, the CPU returns `kOutOfRange`, and a GPU gives zeros and counts a
/// fault. A tensor or an option that does not suit the layout is `kInvalidArgument`.
KVCACHE_API absl::Status Dequantize(const PageLayout& layout, const TensorView& pages,
                                    const Selection& selection, const TensorView& out,
                                    const Launch& launch = {}, const DecodeOptions& options = {});

/// Copies whole pages: `to[to_ids[i]] = from[from_ids[i]]`. It is one launch on `launch.stream`.
///
/// `to` and `from` are uint8 `[num_pages, page_bytes]`, or `[layers, num_pages, page_bytes]` to
/// copy in every layer. They may be the same tensor, if no page is both read and written. If the
/// ids and one side are on a GPU, the other side may be pinned host memory.
///
/// The ids are int32 or int64, with one axis of the same length. A pair with a negative id is
/// skipped. For an id past the end, the CPU returns `kOutOfRange`, and a GPU skips the pair and
/// counts a fault. Any other bad argument is `kInvalidArgument`.
KVCACHE_API absl::Status CopyPages(const PageLayout& layout, const TensorView& to,
                                   const TensorView& to_ids, const TensorView& from,
                                   const TensorView& from_ids, const Launch& launch = {});

/// Zeroes whole pages, which then decode to zeros in every format. It is one launch on
/// `launch.stream`.
///
/// `pages` is uint8 `[num_pages, page_bytes]`, or `[layers, num_pages, page_bytes]` to clear in
/// every layer. `page_ids` is int32 or int64, with one axis. A negative id is skipped. For an id
/// past the end, the CPU returns `kOutOfRange`, and a GPU skips it and counts a fault.
KVCACHE_API absl::Status ClearPages(const PageLayout& layout, const TensorView& pages,
                                    const TensorView& page_ids, const Launch& launch = {});

}  // namespace kvcache
