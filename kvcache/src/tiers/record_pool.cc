#include "tiers/record_pool.h"

#include "kvcache/quant/status_macros.h"
#include "tiers/record_format.h"

namespace kvcache::internal {

class RecordPool::Loan final : public RecordRows {
 public:
  Loan(std::shared_ptr<RecordPool> pool, int64_t offset, int64_t record_bytes, int64_t count)
      : RecordRows(pool->memory_.data<uint8_t>() + offset, record_bytes, count),
        pool_(std::move(pool)),
        offset_(offset) {}
  ~Loan() override {
    const std::scoped_lock lock(pool_->mutex_);
    pool_->lent_.erase(offset_);
  }

  bool is_pinned() const override { return true; }

 private:
  std::shared_ptr<RecordPool> pool_;
  int64_t offset_;
};

absl::StatusOr<std::shared_ptr<RecordPool>> RecordPool::Create(int64_t bytes, Device peer) {
  auto pool = std::make_shared<RecordPool>();
  KVCACHE_ASSIGN_OR_RETURN(pool->memory_, Tensor::Pinned(DType::kUint8, {bytes}, peer));
  return pool;
}

std::shared_ptr<RecordRows> RecordPool::Take(int64_t record_bytes, int64_t count, int64_t least) {
  int64_t best_start = 0;
  int64_t best_count = 0;
  const std::scoped_lock lock(mutex_);
  const auto consider = [&](int64_t start, int64_t end) {
    const int64_t fitting = std::min(count, (end - start) / record_bytes);
    if (fitting > best_count) std::tie(best_start, best_count) = std::pair(start, fitting);
  };
  int64_t gap = 0;
  for (const auto& [start, end] : lent_) consider(std::exchange(gap, end), start);
  consider(gap, bytes());
  if (best_count < least) return nullptr;
  lent_.emplace(best_start, best_start + best_count * record_bytes);
  try {
    return std::make_shared<Loan>(shared_from_this(), best_start, record_bytes, best_count);
  } catch (const std::bad_alloc&) {
    lent_.erase(best_start);
    throw;
  }
}

int64_t RecordPool::lent_bytes() const {
  const std::scoped_lock lock(mutex_);
  int64_t bytes = 0;
  for (const auto& [start, end] : lent_) bytes += end - start;
  return bytes;
}

TensorView RecordRows::Payloads(int64_t first, int64_t count) const {
  return PayloadsOf(TensorView((*this)[first].data(), DType::kUint8, {count, record_bytes_}));
}

}  // namespace kvcache::internal
