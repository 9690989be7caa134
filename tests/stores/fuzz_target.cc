// The target of scripts/fuzz. It is built from the parsers' own sources.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "store/record_format.h"
#include "store/url.h"

// The target has a checksum of its own, so that it can get past the parser's.
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace {

using namespace kvcache;

void Require(bool condition) {
  if (!condition) std::abort();
}

// A record that is accepted is the only one with its header and payload, and needs all its bytes.
void Parse(std::span<const uint8_t> bytes) {
  const absl::StatusOr<RecordHeader> header = ParseRecord(bytes);
  if (!header.ok()) return;
  Require(header->payload_bytes >= 0 && header->rank < header->ranks &&
          header->payload_bytes <= std::ssize(bytes) - kRecordHeaderBytes);
  bytes = bytes.first(kRecordHeaderBytes + header->payload_bytes);
  std::vector<uint8_t> again(bytes.begin(), bytes.end());
  internal::Seal(*header, again);
  Require(std::ranges::equal(again, bytes));
  Require(!ParseRecord(bytes.first(bytes.size() - 1)).ok());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Parse({data, size});

  if (size >= kRecordHeaderBytes) {
    std::vector<uint8_t> mended(data, data + size);
    uint64_t payload = 0;
    std::memcpy(&payload, data + 40, sizeof(payload));
    const size_t end = kRecordHeaderBytes + std::min<uint64_t>(payload, size - kRecordHeaderBytes);
    const uint64_t checksum = XXH3_64bits(data + 16, end - 16);
    std::memcpy(&mended[8], &checksum, sizeof(checksum));
    Parse(mended);
  }

  if (const auto url = internal::Url::Parse({reinterpret_cast<const char*>(data), size});
      url.ok()) {
    Require(url->path.find('\0') == std::string::npos);
  }
  return 0;
}
