#pragma once

#include "store/work_queue.h"

namespace kvcache::internal {

bool IsStoreKey(std::string_view key);

inline void Fail(StoreItem& item, KeyStatus status, std::string error) {
  item.status = status;
  item.error = std::move(error);
}

// Ends a get whose value is in memory.
void Deliver(StoreItem& item, std::span<const uint8_t> value);

// One call of a store, as a task.
class StoreCall : public Task {
 public:
  StoreCall(std::shared_ptr<RecordStore> store, StoreOp op, std::vector<StoreItem> items,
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
