#pragma once

// Which tokens a read takes. Index tensors are int32 or int64, on the pages' device. A page table
// is [sequences, pages]. Negative slots, positions and page ids are padding, and read as zeros.

#include <optional>
#include <variant>
#include <vector>

#include "kvcache/quant/tensor.h"

namespace kvcache {

// The first `max_length` tokens of each sequence, as [sequences, max_length]. Tokens past a
// sequence's length are padding.
struct PaddedSequences {
  TensorView page_table;
  TensorView lengths;  // [sequences]
  int64_t max_length = 0;
};

// Whole sequences end to end, as [total]. Sequence i fills [offsets[i], offsets[i + 1]), and any
// token that none fills is padding.
struct PackedSequences {
  TensorView page_table;
  TensorView offsets;  // [sequences + 1], never falling.
  int64_t total = 0;
};

// Chosen positions of each sequence, such as its top k, in the shape of `positions`. With
// `lengths`, a position past its sequence's end is a fault.
struct Positions {
  TensorView page_table;
  TensorView positions;  // [sequences, ...]
  std::optional<TensorView> lengths{};
};

// A bare tensor holds slots, in any shape.
using Selection = std::variant<TensorView, PaddedSequences, PackedSequences, Positions>;

// The leading axes of a read's outputs.
KVCACHE_API std::vector<int64_t> ShapeOf(const Selection& selection);

}  // namespace kvcache
