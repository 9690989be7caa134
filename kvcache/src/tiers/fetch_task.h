#pragma once

#include "kvcache/allocator/hit_rule.h"
#include "kvcache/store_tier.h"
#include "tiers/fetch_memory.h"
#include "tiers/store_link.h"
#include "tiers/work_queue.h"

namespace kvcache::internal {

// Which of a prompt's entries are somewhere, by block. A list is empty if the model has no entries
// of its kind.
struct Holdings {
  static Holdings Of(const PageAllocator& allocator, const RecordFormat& format,
                     std::span<const PrefixKey> keys);

  Reach reach() const;

  int64_t count = 0;
  std::vector<bool> blocks;
  std::vector<bool> checkpoints;
};

// Good records of one kind: row i is that of block indices[i].
struct Arrived {
  std::shared_ptr<RecordRows> rows;
  std::vector<int64_t> indices;
};

struct Arrivals {
  Arrived blocks;       // From first to last.
  Arrived checkpoints;  // From last to first.
};

// Asks the store which records it has, and then gets and checks those that lengthen the hit.
class FetchTask final : public Task {
 public:
  struct Plan {
    std::shared_ptr<const RecordSpace> space;
    std::vector<PrefixKey> keys;
    Holdings cached;
    int64_t block_tokens = 0;
    int64_t checkpoints = 1;  // How many to get, from the last.
    int64_t longest_hit = 0;  // In blocks. The cache has no room for those past it.
    bool may_ask_for_more = true;
  };

  FetchTask(std::shared_ptr<StoreLink> link, std::shared_ptr<FetchMemory> memory, Plan plan);

  const StoreLink* link() const { return link_.get(); }
  std::span<const PrefixKey> keys() const { return plan_.keys; }
  // How far the cache had every block when the fetch began.
  int64_t unbroken_before() const { return plan_.cached.reach().unbroken; }
  // False once the cache has been invalidated. Its records must then not be imported.
  bool IsCurrent() const { return plan_.space->weights.IsCurrent(); }

  StoreFetch::Progress Progress();
  // Records that it is waiting for, to count if it is given up.
  int64_t Awaited();

  // Cancels the rest, and hands over what has arrived; nothing the second time. The worker may
  // still be writing rows past those, so it too holds the memory until it returns.
  std::optional<Arrivals> End();

 private:
  void Run() override;
  // These give nothing if the task was settled meanwhile.
  std::vector<StoreItem> Call(StoreOp op, EntryKind kind, std::span<const int64_t> indices,
                              const RecordRows* rows = nullptr, int64_t first_row = 0);
  std::vector<int64_t> Stored(EntryKind kind, std::span<const int64_t> indices);
  // Returns how many records, from the first, were good.
  int64_t Get(EntryKind kind, std::span<const int64_t> indices,
              const std::shared_ptr<RecordRows>& rows, int64_t first_row);
  void GetRecords(Holdings offered, std::vector<int64_t> checkpoints);
  void GetBlocks(std::span<const int64_t> indices);
  void GetCheckpoints(std::span<const int64_t> indices, const std::shared_ptr<RecordRows>& rows);
  void RanOutOfMemory(int64_t records);

  const std::shared_ptr<StoreLink> link_;
  const std::shared_ptr<FetchMemory> memory_;
  const Plan plan_;

  std::mutex mutex_;
  std::optional<Arrivals> arrivals_{std::in_place};
  Holdings at_hand_;  // Cached or arrived. Only the worker changes it.
  int64_t awaited_ = 0;
  bool more_ = false;
};

}  // namespace kvcache::internal
