#pragma once

// A pool's calls of its store.

#include <atomic>

#include "kvcache/offload_pool.h"
#include "tiers/store_link.h"
#include "tiers/work_queue.h"

namespace kvcache::internal {

// What a pool shares with its tasks, which may outlive it.
struct BlockStore {
  explicit BlockStore(std::shared_ptr<RecordStore> store) : link(std::move(store)) {}

  StoreLink link;
  std::vector<RecordFormat> formats;  // By group.
  // Only a task that runs touches the pages, and the pool waits for those.
  uint8_t* host = nullptr;
  int64_t page_bytes = 0;
  std::atomic<bool> closing = false;
  std::atomic<bool> answering = true;  // Its latest call answered a key, in time.
};

// Records pass through a buffer of the task's own, since a store's call cannot be interrupted and
// must not hold on to pages. So a few records at a time serve a prefix of any length.
class BlockTask final : public Task {
 public:
  BlockTask(std::shared_ptr<BlockStore> store, StoreOp op, int group, BlockKeys keys,
            std::span<const int32_t> pages);

  // Once this is true the flags are final, and no page is touched again.
  bool IsOver();
  void Cancel();
  std::span<const uint8_t> flags() const { return flags_; }

 private:
  void Run() override;
  // Gives no items if the task was settled meanwhile. With kExists there are no records.
  std::vector<StoreItem> Call(StoreOp op, std::span<const int64_t> indices,
                              uint8_t* records = nullptr);
  void Find();
  void Fetch();
  void Save();
  // Runs `change` unless the task is over.
  template <class Change>
  bool WhilePending(const Change& change);
  // Calls copy(a page, its part of `record`, bytes) for each page of a block.
  template <class CopyPart>
  void ForEachPage(int64_t index, uint8_t* record, const CopyPart& copy) const;
  Entry EntryOf(int64_t index) const { return {EntryKind::kBlock, keys_[index]}; }
  int64_t record_bytes() const { return format_.RecordBytes(EntryKind::kBlock); }

  const std::shared_ptr<BlockStore> store_;
  const RecordFormat& format_;
  const StoreOp op_;
  std::vector<PrefixKey> keys_;
  const std::vector<int32_t> pages_;

  std::mutex mutex_;  // Held while the flags or the pages are in use.
  std::vector<uint8_t> flags_;
  bool counted_ = false;
};

}  // namespace kvcache::internal
