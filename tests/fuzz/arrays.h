#pragma once

#include <cstring>

#include "fuzz.h"
#include "readers/array.h"

namespace kvcache::fuzz {

inline size_t BytesOf(const TensorView& array) { return array.elements() * SizeOf(array.dtype); }

inline bool Same(const TensorView& a, const TensorView& b) {
  return Describe(a) == Describe(b) && std::memcmp(a.data, b.data, BytesOf(a)) == 0;
}

// Sets a .safetensors file's length from its header's end, so that a header can grow and shrink.
inline std::string WithMendedLength(std::string bytes) {
  uint64_t length = bytes.rfind("}}");
  if (length == std::string::npos || length < sizeof(length)) return bytes;
  length -= sizeof(length) - 2;
  std::memcpy(bytes.data(), &length, sizeof(length));
  return bytes;
}

inline absl::StatusOr<tools::NamedTensor> ReadFloats(const std::string& bytes,
                                                     const std::string& name = "") {
  tools::File file = tools::File::InMemory("array", bytes);
  return tools::ReadFloats(file, name);
}

}  // namespace kvcache::fuzz
