#pragma once

#include "tiers/work_queue.h"

namespace kvcache::internal {

bool IsStoreKey(std::string_view key);

// It never throws: with no memory for `error`, the item says that instead.
void Fail(StoreItem& item, KeyStatus status, std::string_view error);

// Ends a get whose value is in memory.
void Deliver(StoreItem& item, std::span<const uint8_t> value);

// One call of a store, as a task.
class StoreCall : public Task {
 public:
  // If it throws, `items` are still the caller's.
  StoreCall(std::shared_ptr<RecordStore> store, StoreOp op, std::vector<StoreItem>&& items,
            std::shared_ptr<void> owner);

  // Waits until the task is settled.
  std::span<const StoreItem> Results();

 protected:
  void Run() override { CallStore(*store_, op_, items_); }

 private:
  std::shared_ptr<RecordStore> store_;
  StoreOp op_;
  std::vector<StoreItem> items_;  // The worker's, unless the task finished in time.
  std::shared_ptr<void> owner_;
  std::once_flag made_unanswered_;
  std::vector<StoreItem> unanswered_;  // The results otherwise.
};

}  // namespace kvcache::internal
