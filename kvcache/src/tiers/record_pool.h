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

  // As many of `count` records as fit side by side, or null for none.
  std::shared_ptr<RecordRows> Take(int64_t record_bytes, int64_t count);

  int64_t bytes() const { return memory_.view().shape[0]; }
  int64_t lent_bytes() const;

 private:
  friend class RecordRows;

  Tensor memory_;
  mutable std::mutex mutex_;
  std::map<int64_t, int64_t> lent_;  // From start to end.
};

// A loan from a pool, which ends with it.
class RecordRows {
 public:
  RecordRows(std::shared_ptr<RecordPool> pool, int64_t start, int64_t record_bytes, int64_t count)
      : pool_(std::move(pool)), start_(start), record_bytes_(record_bytes), count_(count) {}
  RecordRows(const RecordRows&) = delete;
  RecordRows& operator=(const RecordRows&) = delete;
  ~RecordRows();

  int64_t count() const { return count_; }
  std::span<uint8_t> operator[](int64_t row) const {
    return {pool_->memory_.data<uint8_t>() + start_ + row * record_bytes_,
            static_cast<size_t>(record_bytes_)};
  }
  TensorView Payloads(int64_t first, int64_t count) const;

 private:
  std::shared_ptr<RecordPool> pool_;
  int64_t start_;
  int64_t record_bytes_;
  int64_t count_;
};

// How many records go in one call of a store: enough to hide its latency, and few enough that a
// time-out loses little.
inline int64_t RecordsInCall(int64_t record_bytes) {
  return std::max<int64_t>(1, (int64_t{8} << 20) / record_bytes);
}

}  // namespace kvcache::internal
