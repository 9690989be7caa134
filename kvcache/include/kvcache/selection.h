#pragma once

/// @file
/// The ways to tell `Gather` and `Dequantize` which tokens to read from pages.

#include <optional>
#include <variant>
#include <vector>

#include "kvcache/quant/tensor.h"

namespace kvcache {

/// Selects the first `max_length` tokens of each sequence, as `[sequences, max_length]`. Tokens
/// past a sequence's length are padding, and read as zeros.
struct PaddedSequences {
  TensorView page_table;   ///< int32 or int64 `[sequences, pages]`. A negative id is padding.
  TensorView lengths;      ///< int32 or int64 `[sequences]`: how many rows each sequence has.
  int64_t max_length = 0;  ///< The size of the output's second axis.
};

/// Selects whole sequences end to end, as `[total]`, for variable-length attention kernels. Any
/// place in the output that no sequence fills is padding, and reads as zeros.
struct PackedSequences {
  TensorView page_table;  ///< int32 or int64 `[sequences, pages]`. A negative id is padding.
  /// int32 or int64 `[sequences + 1]`, non-decreasing. Sequence `i` fills
  /// `[offsets[i], offsets[i + 1])` of the output, from its first row.
  TensorView offsets;
  int64_t total = 0;  ///< The size of the output's first axis.
};

/// Selects chosen positions of each sequence, such as its top k, in the shape of `positions`.
struct Positions {
  TensorView page_table;  ///< int32 or int64 `[sequences, pages]`. A negative id is padding.
  /// int32 or int64 `[sequences, ...]`, with at least two axes. A negative position is padding, and
  /// reads as zeros.
  TensorView positions;
  /// int32 or int64 `[sequences]`. If given, a position past its sequence's length is an index past
  /// the end: the CPU returns `kOutOfRange`, and a GPU counts a fault.
  std::optional<TensorView> lengths{};
};

/// Which tokens a read takes. A bare `TensorView` holds int32 or int64 slots, in any shape.
///
/// Every tensor of a selection is on the pages' device. Negative slots, positions and page ids are
/// padding, and read as zeros.
using Selection = std::variant<TensorView, PaddedSequences, PackedSequences, Positions>;

/// Returns the token axes of `selection`: the leading axes of a read's output, before the heads.
KVCACHE_API std::vector<int64_t> ShapeOf(const Selection& selection);

}  // namespace kvcache
