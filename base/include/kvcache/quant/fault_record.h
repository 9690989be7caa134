#pragma once

/// @file
/// `FaultRecord`, in which kernels report bad input without making the host wait.

#include <utility>

#include "absl/status/statusor.h"
#include "kvcache/quant/fault_counts.h"
#include "kvcache/quant/memory.h"

namespace kvcache {

namespace internal {
struct FaultAccess;
}

/// Owns a `FaultCounts` in device memory. Pass the record in `Launch::faults`, and an operation
/// adds the bad input that it finds, such as a slot past the end.
///
/// The counters' address never changes, so a captured CUDA graph keeps reporting here. The record
/// must outlive all work that was given it.
class KVCACHE_API FaultRecord {
 public:
  /// Allocates zeroed counters on `device`, and waits for its default stream. Fails with
  /// `kUnavailable` if memory runs out, and with `kFailedPrecondition` for a GPU that does not
  /// exist.
  static absl::StatusOr<FaultRecord> Create(Device device);

  /// Blocks until `stream` has finished, and returns the counts since creation or the last `Reset`.
  absl::StatusOr<FaultCounts> Read(Stream stream = nullptr) const;

  /// Blocks until `stream` has finished, and returns `kDataLoss` if any fault has been counted. The
  /// message lists each kind of fault with its count. Clipped values are not faults, and the
  /// counters are not reset.
  absl::Status Check(Stream stream = nullptr) const;

  /// Enqueues zeroing all counters on `stream`, without waiting.
  absl::Status Reset(Stream stream = nullptr);

  /// Returns the device of the counters. Only operations on that device can use the record.
  Device device() const { return counts_.view().device; }

 private:
  friend struct internal::FaultAccess;
  explicit FaultRecord(Tensor counts) : counts_(std::move(counts)) {}

  Tensor counts_;
};

}  // namespace kvcache
