#pragma once

// DeepSeek-V4's compressor. Entry i pools tokens [i * ratio, (i + 1) * ratio), channel by channel,
// under a softmax of the gate. It then goes through the norm, rope (at position i * ratio) and
// rotation of EncodeOptions, and is quantized. All of it is one kernel.
//
// `kv` and `gate` are [tokens, width] of one float dtype, with any row stride; on a GPU their rows
// are aligned to 16 bytes. The width is an entry's, at most 4096, or twice that with overlap.

#include <optional>

#include "kvcache/layout.h"
#include "kvcache/quant/dense.h"

namespace kvcache {

struct Compressor {
  int ratio = 0;  // 1 to 256: 4 for CSA, 128 for HCA.
  // CSA: the softmax also takes the first half of the previous window's columns, and only the
  // second half of this window's.
  bool overlap = false;
  std::optional<TensorView> bias{};  // [ratio, width], added to the gate.
};

// One sequence from its start, to `out` of [tokens / ratio, dim]. Later tokens are left out.
KVCACHE_API absl::Status Compress(const TensorView& kv, const TensorView& gate,
                                  const Compressor& compressor, const TensorView& out,
                                  const Launch& launch = {}, const EncodeOptions& options = {});
KVCACHE_API absl::Status Compress(const TensorView& kv, const TensorView& gate,
                                  const Compressor& compressor, const Quantized& out,
                                  const Launch& launch = {}, const EncodeOptions& options = {});

// Pages with a page table of [sequences, pages].
struct PagedRows {
  const PageLayout& layout;
  TensorView pages;
  TensorView page_table;
};

// The layout of the raw rows that wait between calls: kv and gate as two heads, in the inputs'
// dtype.
KVCACHE_API absl::StatusOr<LayoutSpec> StateLayoutOf(const Compressor& compressor, int64_t dim,
                                                     DType dtype, int64_t rows_per_page = 64);

// The first position whose raw row a sequence of this length still needs. Pages wholly before it
// can be given back.
KVCACHE_API int64_t FirstStatePosition(const Compressor& compressor, int64_t length);

// A ragged batch of at most 4096 sequences, as int32 or int64 on the device.
struct CompressBatch {
  TensorView offsets;  // [sequences + 1]: sequence i has rows [offsets[i], offsets[i + 1]) of kv.
  TensorView starts;   // [sequences]: the position of the first of them.
  // [sequences]: how many of the last tokens a later call may go back over, such as drafts. Enough
  // state is kept to go on from any of them: to roll back, pass a smaller start next time.
  std::optional<TensorView> unsettled{};
};

// Stores every entry that the batch completes, at position i of its sequence in `entries`. `state`
// goes by token position, as a sliding-window cache does: the call reads the earlier rows that it
// needs, and writes only those that a later call can need. The bytes stored do not depend on how a
// sequence is cut into calls.
//
// A needed state row that has no page is a fault, like any index past the end.
KVCACHE_API absl::Status CompressStore(const PagedRows& entries, const PagedRows& state,
                                       const TensorView& kv, const TensorView& gate,
                                       const Compressor& compressor, const CompressBatch& batch,
                                       const Launch& launch = {},
                                       const EncodeOptions& options = {});

}  // namespace kvcache
