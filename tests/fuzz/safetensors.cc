#include "arrays.h"

namespace kvcache::fuzz {
namespace {

void Read(const std::string& bytes) {
  const absl::StatusOr<tools::NamedTensor> largest = ReadFloats(bytes);
  if (!Accepted(largest)) return;
  Require(BytesOf(largest->tensor) > 0 && BytesOf(largest->tensor) < bytes.size());
  const absl::StatusOr<tools::NamedTensor> named = ReadFloats(bytes + "more", largest->name);
  Require(named.ok() && Same(named->tensor, largest->tensor));
}

}  // namespace

void Fuzz(const std::string& bytes) {
  Read(bytes);
  Read(WithMendedLength(bytes));
}

}  // namespace kvcache::fuzz
