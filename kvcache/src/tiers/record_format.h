#pragma once

#include "kvcache/record.h"

namespace kvcache::internal {

// Writes the header in front of a payload that is in place, and which fills the rest of `record`.
void Seal(const RecordHeader& header, std::span<uint8_t> record);

// The records of one cache and origin. Any thread may use it.
class RecordFormat {
 public:
  // `payload_bytes` is by EntryKind.
  static absl::StatusOr<RecordFormat> Create(const RecordOrigin& origin, uint64_t fingerprint,
                                             std::array<int64_t, 2> payload_bytes);

  // 0 for a kind that the model does not have.
  int64_t RecordBytes(EntryKind kind) const;
  bool Has(EntryKind kind) const { return RecordBytes(kind) != 0; }

  RecordHeader HeaderOf(const Entry& entry) const;
  // Its key in a store, which differs for each origin, layout and version.
  std::string KeyOf(const Entry& entry) const;
  // Whether `bytes` start with that entry's record.
  absl::Status Check(const Entry& entry, std::span<const uint8_t> bytes) const;

 private:
  RecordHeader shared_;
  std::array<int64_t, 2> payload_bytes_{};
  std::string key_prefix_;
};

absl::StatusOr<RecordFormat> FormatOf(const Cache& cache, const RecordOrigin& origin);

// Rows of records, less their headers.
inline TensorView PayloadsOf(TensorView records) {
  records.data = static_cast<uint8_t*>(records.data) + kRecordHeaderBytes;
  records.shape[1] -= kRecordHeaderBytes;
  return records;
}

}  // namespace kvcache::internal
