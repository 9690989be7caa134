#pragma once

#include "absl/status/statusor.h"
#include "kvcache/quant/tensor.h"

namespace kvcache {

// Over all values, summed in float64.
struct ErrorMetrics {
  double mse = 0;
  double mae = 0;
  double psnr = 0;  // In dB, against the reference's largest magnitude. Infinite if exact.
  double relative_error = 0;  // The norm of the difference over the norm of the reference.
  double cosine = 0;          // 1 if both are all zeros, and 0 if only one is.
};

// For two contiguous float tensors of one shape. This is analysis and no hot path: it copies GPU
// tensors to the host on `stream`, and waits.
KVCACHE_API absl::StatusOr<ErrorMetrics> MeasureError(const TensorView& reference,
                                                      const TensorView& approximation,
                                                      Stream stream = nullptr);

}  // namespace kvcache
