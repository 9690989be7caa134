#pragma once

#include <utility>

#include "absl/status/statusor.h"
#include "kvcache/quant/fault_counts.h"
#include "kvcache/quant/memory.h"

namespace kvcache {

namespace internal {
struct FaultAccess;
}

// Counters in device memory that operations add to. The address never changes, so a captured graph
// keeps reporting here. It must outlive the work that was given it.
class KVCACHE_API FaultRecord {
 public:
  static absl::StatusOr<FaultRecord> Create(Device device);

  // Waits for `stream`, and returns the counts since creation or the last Reset.
  absl::StatusOr<FaultCounts> Read(Stream stream = nullptr) const;

  // As Read, but any fault is an error that describes them all.
  absl::Status Check(Stream stream = nullptr) const;

  // Only enqueues.
  absl::Status Reset(Stream stream = nullptr);

  Device device() const { return counts_.view().device; }

 private:
  friend struct internal::FaultAccess;
  explicit FaultRecord(Tensor counts) : counts_(std::move(counts)) {}

  Tensor counts_;
};

}  // namespace kvcache
