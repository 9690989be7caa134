#pragma once

// Kernels on the caller's pages. Each is one launch, on the device that `pages` is on.
//
// Rows are [tokens..., heads, dim], where the token axes are those of the slots or the selection,
// and the heads axis may be left out if there is one head. A negative slot is padding. An index
// past the end never touches memory: the CPU refuses the call with kOutOfRange, and a GPU skips the
// row (a read gives zeros) and counts it in the launch's fault record.

#include "kvcache/layout.h"
#include "kvcache/quant/options.h"
#include "kvcache/selection.h"

namespace kvcache {

// Quantizes `rows` (bf16, fp16 or fp32) into `pages`. No two slots may be equal.
KVCACHE_API absl::Status Store(const PageLayout& layout, const TensorView& pages,
                               const TensorView& slots, const TensorView& rows,
                               const Launch& launch = {}, const EncodeOptions& options = {});

struct StorePart {
  const PageLayout& layout;
  TensorView pages;
  TensorView rows;
  EncodeOptions options{};
};

// Stores keys and values to the same slots: in one launch if they have the same format and search.
KVCACHE_API absl::Status StoreKv(const StorePart& keys, const StorePart& values,
                                 const TensorView& slots, const Launch& launch = {});

// Copies rows that are already quantized, such as those of Gather or Quantize, into `pages`.
KVCACHE_API absl::Status StoreQuantized(const PageLayout& layout, const TensorView& pages,
                                        const TensorView& slots, const Planes& planes,
                                        const Launch& launch = {});

struct GatherOptions {
  bool skip_padding = false;  // Leaves its rows of `out` as they are, in place of zeros.
};

// Copies rows out as they are stored. Each plane of `out` is [tokens..., heads, width], and row
// scales have no last axis.
KVCACHE_API absl::Status Gather(const PageLayout& layout, const TensorView& pages,
                                const Selection& selection, const Planes& out,
                                const Launch& launch = {}, const GatherOptions& options = {});

// Decodes rows into `out` (bf16, fp16 or fp32).
KVCACHE_API absl::Status Dequantize(const PageLayout& layout, const TensorView& pages,
                                    const Selection& selection, const TensorView& out,
                                    const Launch& launch = {}, const DecodeOptions& options = {});

// to[to_ids[i]] = from[from_ids[i]]. Pages may have a leading axis of layers. `to` and `from` may
// be one tensor, if no page is both read and written. A pair with a negative id is skipped.
// With the ids and one side on a GPU, the other may be pinned host memory.
KVCACHE_API absl::Status CopyPages(const PageLayout& layout, const TensorView& to,
                                   const TensorView& to_ids, const TensorView& from,
                                   const TensorView& from_ids, const Launch& launch = {});

// Zeroes pages, which then decode to zeros in every format. Pages may have a leading axis of
// layers.
KVCACHE_API absl::Status ClearPages(const PageLayout& layout, const TensorView& pages,
                                    const TensorView& page_ids, const Launch& launch = {});

}  // namespace kvcache
