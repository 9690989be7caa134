#pragma once

// Reads and checks a calibration's four tables.

#include <array>

#include "arrays/file.h"
#include "kvcache/quant/memory.h"

namespace kvcache::internal {

// Float32 on the host, in the order of CalibrationTables.
using OwnedTables = std::array<Tensor, 4>;

absl::StatusOr<OwnedTables> CopyTables(const std::array<TensorView, 4>& tables);

// From a .safetensors file. Every shape is checked before any data is read.
absl::StatusOr<OwnedTables> ReadTables(input::File& file);

}  // namespace kvcache::internal
