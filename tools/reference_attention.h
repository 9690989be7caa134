#pragma once

#include "kvcache/kvcache.h"

namespace kvcache::tools {

// The relative L2 error of one sequence's `out`, against causal attention in float64 over what
// Dequantize reads from the source. `query` and `out` are that sequence's own, and contiguous.
// The rows that the source skips come from `exact`.
absl::StatusOr<double> AttentionError(const AttentionSource& source, int64_t sequence,
                                      int64_t length, const TensorView& query,
                                      const TensorView& out,
                                      const AttentionSource* exact = nullptr);

}  // namespace kvcache::tools
