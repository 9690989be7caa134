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
  // Again with the length mended, so that a header can grow and shrink.
  uint64_t length = bytes.rfind("}}");
  if (length == std::string::npos || length < sizeof(length)) return;
  length -= sizeof(length) - 2;
  std::string mended = bytes;
  std::memcpy(mended.data(), &length, sizeof(length));
  Read(mended);
}

}  // namespace kvcache::fuzz
