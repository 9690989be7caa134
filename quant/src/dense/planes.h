#pragma once

// Checks the planes of a dense quantized tensor.

#include "dense/locator.h"
#include "kvcache/quant/dense.h"
#include "rows/plan.h"

namespace kvcache::internal {

// Checks a tensor of tiled scales, and returns how many tiles a row crosses.
absl::StatusOr<uint32_t> CheckTiled(std::string_view name, const TensorView& tiled, Device device,
                                    int64_t rows, int64_t columns);

// The codes plane, which sets the device and the leading axes, and the row that it implies.
struct DenseCodes {
  TensorView codes;
  RowFormat row;

  std::span<const int64_t> leading() const { return codes.sizes().first(codes.rank - 1); }
};
absl::StatusOr<DenseCodes> CodesOf(const Quantized& quantized);

absl::StatusOr<DenseLocator> LocatorOf(const Quantized& quantized, const RowFormat& row,
                                       const RowShape& shape, Access access);

// For an output that is about to get `scale_count` block scales.
absl::Status ZeroTilePadding(const Quantized& out, int64_t scale_count, Stream stream);

bool IsAligned(const DenseLocator& locator, const RowFormat& row, int chunks);

}  // namespace kvcache::internal
