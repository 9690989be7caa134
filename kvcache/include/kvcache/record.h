#pragma once

// A block or a checkpoint in a form that can leave the process. docs/records.md has its bytes.

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kvcache/allocator/prefix.h"
#include "kvcache/quant/tensor.h"

namespace kvcache {

class Cache;

inline constexpr int64_t kRecordHeaderBytes = 96;

// Whose pages these are. The adapter and the tenant's salt are in each prefix key.
struct RecordOrigin {
  // Not empty. Name the weights, and all else that changes a page but is not in its layout: global
  // scales, rotations, RoPE settings.
  std::string model;
  int rank = 0;  // Among the `ranks` that each hold a part of a token's rows.
  int ranks = 1;
};

struct RecordHeader {
  Entry entry;
  uint32_t rank = 0;
  uint32_t ranks = 1;
  uint64_t fingerprint = 0;         // Cache::Fingerprint.
  std::array<uint8_t, 16> model{};  // A digest of RecordOrigin::model.
  int64_t payload_bytes = 0;

  friend bool operator==(const RecordHeader&, const RecordHeader&) = default;
};

// The header of the record that starts `bytes`, if all of it is there and its checksum is right.
KVCACHE_API absl::StatusOr<RecordHeader> ParseRecord(std::span<const uint8_t> bytes);

// These two are for a transport of your own. `records` is host memory, uint8 [entries, at least
// kRecordHeaderBytes + PayloadBytes of each], aligned and pinned as Cache::Export needs. Each row
// starts with a record. Both wait for the stream, since the host computes the checksums.
KVCACHE_API absl::Status ExportRecords(Cache& cache, const RecordOrigin& origin,
                                       std::span<const Entry> entries, const TensorView& records,
                                       Stream stream = nullptr);

// Imports nothing unless each record is whole, and is that entry of this origin and layout.
KVCACHE_API absl::Status ImportRecords(Cache& cache, const RecordOrigin& origin,
                                       std::span<const Entry> entries, const TensorView& records,
                                       Stream stream = nullptr);

}  // namespace kvcache
