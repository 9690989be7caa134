#include "tiers/fetch_memory.h"

namespace kvcache::internal {

class FetchMemory::Overflow final : public RecordRows {
 public:
  Overflow(std::shared_ptr<FetchMemory> owner, Tensor memory, int64_t record_bytes, int64_t count)
      : RecordRows(memory.data<uint8_t>(), record_bytes, count),
        owner_(std::move(owner)),
        memory_(std::move(memory)) {}
  ~Overflow() override {
    const int64_t bytes = std::exchange(memory_, {}).view().elements();
    const std::scoped_lock lock(owner_->mutex_);
    owner_->overflow_bytes_ -= bytes;
  }

  bool is_pinned() const override { return false; }

 private:
  std::shared_ptr<FetchMemory> owner_;
  Tensor memory_;
};

std::shared_ptr<RecordRows> FetchMemory::Take(int64_t record_bytes, int64_t count) {
  if (std::shared_ptr<RecordRows> all = staging_->Take(record_bytes, count, count)) return all;
  std::shared_ptr<RecordRows> overflow = TakeOverflow(record_bytes, count);
  const int64_t granted = overflow != nullptr ? overflow->count() : 0;
  std::shared_ptr<RecordRows> longer = staging_->Take(record_bytes, count, granted + 1);
  return longer != nullptr ? longer : overflow;
}

std::shared_ptr<RecordRows> FetchMemory::TakeOverflow(int64_t record_bytes, int64_t count) {
  const std::scoped_lock lock(mutex_);
  count = std::min(count, (most_overflow_bytes_ - overflow_bytes_) / 2 / record_bytes);
  if (count == 0) return nullptr;
  absl::StatusOr<Tensor> memory = Tensor::Empty(DType::kUint8, {count, record_bytes});
  if (!memory.ok()) return nullptr;
  auto rows =
      std::make_shared<Overflow>(shared_from_this(), *std::move(memory), record_bytes, count);
  overflow_bytes_ += count * record_bytes;
  return rows;
}

int64_t FetchMemory::overflow_bytes() const {
  const std::scoped_lock lock(mutex_);
  return overflow_bytes_;
}

}  // namespace kvcache::internal
