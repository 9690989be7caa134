#pragma once

// Each .cc file here is one of scripts/fuzz's targets, and defines Fuzz.

#include <cstdint>
#include <cstdlib>
#include <string>

#include "absl/status/statusor.h"

namespace kvcache::fuzz {

void Fuzz(const std::string& bytes);

inline void Require(bool condition) {
  if (!condition) std::abort();
}

// A refusal must blame the input, and say why without quoting all of it.
template <class T>
bool Accepted(const absl::StatusOr<T>& result) {
  if (result.ok()) return true;
  const size_t length = result.status().message().size();
  Require(absl::IsInvalidArgument(result.status()) && length > 0 && length < 512);
  return false;
}

}  // namespace kvcache::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kvcache::fuzz::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
