#pragma once

/// @file
/// Measures quantization error: how far one tensor is from a reference.

#include "absl/status/statusor.h"
#include "kvcache/quant/tensor.h"

namespace kvcache {

/// The result of `MeasureError`. Each figure is over all values, summed in float64.
struct ErrorMetrics {
  double mse = 0;  ///< The mean squared error.
  double mae = 0;  ///< The mean absolute error.
  /// The peak signal-to-noise ratio in dB, with the reference's largest magnitude as the peak. It
  /// is infinite if the tensors are equal.
  double psnr = 0;
  double relative_error = 0;  ///< The L2 norm of the difference over that of the reference.
  /// The cosine similarity. It is 1 if both tensors are all zeros, and 0 if only one is.
  double cosine = 0;
};

/// Compares `approximation` with `reference` on the host. It copies GPU tensors on `stream` and
/// blocks until they arrive, so keep it out of hot paths and graph capture.
///
/// Each tensor is bf16, fp16 or fp32, on any device. Fails with `kInvalidArgument` unless both are
/// contiguous, have the same shape, and hold at least one value.
KVCACHE_API absl::StatusOr<ErrorMetrics> MeasureError(const TensorView& reference,
                                                      const TensorView& approximation,
                                                      Stream stream = nullptr);

}  // namespace kvcache
