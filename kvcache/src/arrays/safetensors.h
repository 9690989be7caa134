#pragma once

// The header of a .safetensors file. The library and the command each link their own copy.

#include <map>
#include <string>
#include <string_view>

#include "arrays/stored_array.h"

namespace kvcache::input {

using StoredArrays = std::map<std::string, StoredArray>;

bool IsSafetensors(std::string_view start);

// The float tensors by name, of which there is at least one. It reads none of their data.
absl::StatusOr<StoredArrays> ReadSafetensorsHeader(File& file);

// If it is missing, the error lists what the file has.
absl::StatusOr<StoredArray> FindTensor(const File& file, const StoredArrays& arrays,
                                       const std::string& name);

}  // namespace kvcache::input
