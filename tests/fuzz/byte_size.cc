#include "kvcache/byte_size.h"

#include "absl/strings/ascii.h"
#include "fuzz.h"

namespace kvcache::fuzz {

void Fuzz(const std::string& bytes) {
  const absl::StatusOr<int64_t> size = ParseByteSize(bytes);
  Require(size.value_or(-1) == ParseByteSize(absl::AsciiStrToUpper(bytes)).value_or(-1));
  if (!Accepted(size)) return;
  Require(*size >= 0 && *size <= int64_t{1} << 50);
  Require(ParseByteSize(std::to_string(*size)).value_or(-1) == *size);
  // What takes one more unit had none.
  if (const absl::StatusOr<int64_t> more = ParseByteSize(bytes + "KiB"); more.ok()) {
    Require(*more == *size * 1024);
  }
}

}  // namespace kvcache::fuzz
