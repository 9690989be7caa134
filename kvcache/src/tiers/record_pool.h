#pragma once

#include <map>
#include <mutex>

#include "kvcache/quant/memory.h"

namespace kvcache::internal {

class RecordRows;

// A fixed piece of pinned memory that lends runs of records to any thread.
class RecordPool : public std::enable_shared_from_this<RecordPool> {
 public:
  static absl::StatusOr<std::shared_ptr<RecordPool>> Create(int64_t bytes, Device peer);

  // As many of `count` records as fit side by side, or null for fewer than `least`.
  std::shared_ptr<RecordRows> Take(int64_t record_bytes, int64_t count, int64_t least = 1);

  int64_t bytes() const { return memory_.view().shape[0]; }
  int64_t lent_bytes() const;

 private:
  class Loan;

  Tensor memory_;
  mutable std::mutex mutex_;
  std::map<int64_t, int64_t> lent_;  // From start to end.
};

// Records side by side, in memory that is lent for as long as this lives.
class RecordRows {
 public:
  RecordRows(const RecordRows&) = delete;
  RecordRows& operator=(const RecordRows&) = delete;
  virtual ~RecordRows() = default;

  int64_t count() const { return count_; }
  // Only then can the device reach them.
  virtual bool is_pinned() const = 0;
  std::span<uint8_t> operator[](int64_t row) const {
    return {start_ + row * record_bytes_, static_cast<size_t>(record_bytes_)};
  }
  TensorView Payloads(int64_t first, int64_t count) const;

 protected:
  RecordRows(uint8_t* start, int64_t record_bytes, int64_t count)
      : start_(start), record_bytes_(record_bytes), count_(count) {}

 private:
  uint8_t* start_;
  int64_t record_bytes_;
  int64_t count_;
};

// How many records go in one call of a store: enough to hide its latency, and few enough that a
// time-out loses little.
inline int64_t RecordsInCall(int64_t record_bytes) {
  return std::max<int64_t>(1, (int64_t{8} << 20) / record_bytes);
}

}  // namespace kvcache::internal
