#include <algorithm>
#include <cstring>
#include <vector>

#include "fuzz.h"
#include "tiers/record_format.h"

// The target has a checksum of its own, so that it can get past the parser's.
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace kvcache::fuzz {
namespace {

// A record that is accepted is the only one with its header and payload, and needs all its bytes.
void Parse(std::span<const uint8_t> bytes) {
  const absl::StatusOr<RecordHeader> header = ParseRecord(bytes);
  if (!Accepted(header)) return;
  Require(header->payload_bytes >= 0 && header->rank < header->ranks &&
          header->payload_bytes <= std::ssize(bytes) - kRecordHeaderBytes);
  bytes = bytes.first(kRecordHeaderBytes + header->payload_bytes);
  std::vector<uint8_t> again(bytes.begin(), bytes.end());
  internal::Seal(*header, again);
  Require(std::ranges::equal(again, bytes));
  Require(!ParseRecord(bytes.first(bytes.size() - 1)).ok());
}

}  // namespace

void Fuzz(const std::string& bytes) {
  std::vector<uint8_t> record(bytes.begin(), bytes.end());
  Parse(record);
  if (record.size() < kRecordHeaderBytes) return;
  uint64_t payload = 0;
  std::memcpy(&payload, &record[40], sizeof(payload));
  const size_t end =
      kRecordHeaderBytes + std::min<uint64_t>(payload, record.size() - kRecordHeaderBytes);
  const uint64_t checksum = XXH3_64bits(&record[16], end - 16);
  std::memcpy(&record[8], &checksum, sizeof(checksum));
  Parse(record);
}

}  // namespace kvcache::fuzz
