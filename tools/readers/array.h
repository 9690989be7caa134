#pragma once

// Reads arrays into contiguous host tensors. float64 becomes float32.

#include <string>
#include <string_view>

#include "kvcache/quant/memory.h"
#include "readers/file.h"

namespace kvcache::tools {

bool IsNpy(std::string_view start);

// Floats, int32, int64 or uint8, in either byte order and either axis order.
absl::StatusOr<Tensor> ReadNpy(File& file);

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

// The float tensor called `name` or, with no name, the largest.
absl::StatusOr<NamedTensor> ReadSafetensors(File& file, const std::string& name);

// Either kind of file, told apart by its contents. The result is finite floats, at least one.
absl::StatusOr<NamedTensor> ReadFloats(File& file, const std::string& name);

}  // namespace kvcache::tools
