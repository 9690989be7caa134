#pragma once

/// @file
/// Records: entries of the prefix cache in a form that can leave the process. A record is a header
/// with a checksum, followed by the entry's pages. docs/records.md describes its bytes.

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kvcache/allocator/prefix.h"
#include "kvcache/quant/tensor.h"

namespace kvcache {

class Cache;

/// The size of a record's header. The payload follows it directly.
inline constexpr int64_t kRecordHeaderBytes = 96;

/// Identifies the model and rank that produced a record, so that only the same model and rank
/// import it. The adapter and the tenant's salt are not here, because each prefix key covers them.
struct RecordOrigin {
  /// A name that must not be empty. It should identify the weights, and everything else that
  /// changes a page's contents but not its layout: global scales, rotations and RoPE settings.
  std::string model;
  int rank = 0;   ///< This process's rank, from 0 to `ranks - 1`.
  int ranks = 1;  ///< How many ranks each hold a part of a token's rows, as in tensor parallelism.
};

/// The fields of a record's header, as `ParseRecord` returns them.
struct RecordHeader {
  Entry entry;         ///< The block or checkpoint that the record holds.
  uint32_t rank = 0;   ///< The writer's `RecordOrigin::rank`.
  uint32_t ranks = 1;  ///< The writer's `RecordOrigin::ranks`.
  /// The writer's `Cache::Fingerprint`, or for an `OffloadPool` a hash of its layers and format.
  uint64_t fingerprint = 0;
  std::array<uint8_t, 16> model{};  ///< A digest of the writer's `RecordOrigin::model`.
  int64_t payload_bytes = 0;        ///< The bytes of pages that follow the header.

  /// Two headers are equal if every field is.
  friend bool operator==(const RecordHeader&, const RecordHeader&) = default;
};

/// Verifies the record at the start of `bytes`, and returns its header. Any bytes after the record
/// are ignored. Fails with `kInvalidArgument` if the bytes are not a record of this version, are
/// cut short, or do not match their checksum.
KVCACHE_API absl::StatusOr<RecordHeader> ParseRecord(std::span<const uint8_t> bytes);

/// Writes one record for each of `entries`, at the start of its row of `records`, for a transport
/// of your own. It copies on `stream` and blocks until the stream has finished, because the host
/// computes the checksums.
///
/// `records` is host memory, uint8 `[entries, width]`. `width` is at least `kRecordHeaderBytes`
/// plus the `Cache::PayloadBytes` of each entry. The pointer and the row stride are multiples of
/// 16, and the memory is pinned if the cache is on a GPU.
///
/// Fails with `kInvalidArgument` for a bad `origin` or `records`, with `kNotFound` unless every
/// entry is on the device, and otherwise as `Cache::Export` does.
KVCACHE_API absl::Status ExportRecords(Cache& cache, const RecordOrigin& origin,
                                       std::span<const Entry> entries, const TensorView& records,
                                       Stream stream = nullptr);

/// Verifies the records that `ExportRecords` wrote, one in each row of `records`, and adds their
/// entries to the cache. It copies on `stream`, and blocks until the stream has finished. `records`
/// has the shape, alignment and pinning that `ExportRecords` needs.
///
/// It imports nothing, and fails with `kInvalidArgument`, unless each row is an intact record of
/// its entry, of `origin`, and of this cache's fingerprint. Fails with `kResourceExhausted` if the
/// entries do not fit, and otherwise as `Cache::Import` does.
KVCACHE_API absl::Status ImportRecords(Cache& cache, const RecordOrigin& origin,
                                       std::span<const Entry> entries, const TensorView& records,
                                       Stream stream = nullptr);

}  // namespace kvcache
