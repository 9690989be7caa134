#include "tiers/prefix_use.h"

namespace kvcache::internal {

std::vector<int64_t> TouchPrefix(RecordStore& store, const RecordFormat& format,
                                 std::span<const PrefixKey> keys) {
  std::vector<StoreItem> items;
  std::vector<int64_t> blocks;  // Of each item, or -1 for a checkpoint.
  for (int64_t block = std::ssize(keys) - 1; block >= 0; --block) {
    for (const EntryKind kind : {EntryKind::kCheckpoint, EntryKind::kBlock}) {
      if (!format.Has(kind)) continue;
      items.push_back({format.KeyOf({kind, keys[block]})});
      blocks.push_back(kind == EntryKind::kBlock ? block : -1);
    }
  }
  CallStore(store, StoreOp::kExists, items);
  std::vector<int64_t> lacking;
  for (size_t i = 0; i < items.size(); ++i) {
    if (blocks[i] >= 0 && items[i].status == KeyStatus::kMissing) lacking.push_back(blocks[i]);
  }
  return lacking;
}

bool GrowingPrefix::IsPastGap(Record record) const {
  const std::scoped_lock lock(mutex_);
  return record.block > gap_;
}

std::shared_lock<std::shared_mutex> GrowingPrefix::LockForPut() {
  const std::scoped_lock in_turn(turnstile_);
  return std::shared_lock(store_calls_);
}

void GrowingPrefix::Skip() {
  const std::scoped_lock lock(mutex_);
  --puts_left_;
}

void GrowingPrefix::AfterPut(RecordStore& store, const RecordFormat& format,
                             std::span<const Record> records) {
  // So a save touches at most this many blocks for each record that it puts, and then all once.
  constexpr int64_t kTouchesForPut = 8;
  std::unique_lock lock(mutex_);
  int64_t end = 0;
  for (const Record record : records) {
    end = std::max(end, record.block + 1);
    if (record.kind != EntryKind::kBlock) continue;
    was_stored_[record.block] = true;
    reached_ = std::max(reached_, record.block + 1);
  }
  puts_left_ -= std::ssize(records);
  puts_since_touch_ += std::ssize(records);
  end = puts_left_ == 0 ? std::ssize(keys_) : std::max(end, reached_);
  if (puts_left_ > 0 && puts_since_touch_ * kTouchesForPut < end) return;
  puts_since_touch_ = 0;
  // Another thread's put may land after the store has answered for its block.
  const std::vector<bool> expected = was_stored_;

  lock.unlock();
  const std::scoped_lock in_turn(turnstile_);
  const std::scoped_lock alone(store_calls_);
  const std::vector<int64_t> lacking = TouchPrefix(store, format, std::span(keys_).first(end));
  lock.lock();
  for (const int64_t block : lacking) {
    if (expected[block]) gap_ = std::min(gap_, block);
  }
}

}  // namespace kvcache::internal
