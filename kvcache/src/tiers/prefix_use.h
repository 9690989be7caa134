#pragma once

// A prefix is of no use past its first missing block, so a store that evicts what was used least
// recently must see its start used last.

#include <mutex>
#include <shared_mutex>

#include "tiers/store_link.h"

namespace kvcache::internal {

// Uses the records of a prefix from its end to its start, and each checkpoint before its block.
// Returns the blocks that the store says it lacks, from last to first. It is only a hint, so
// failures are not counted.
std::vector<int64_t> TouchPrefix(RecordStore& store, const RecordFormat& format,
                                 std::span<const PrefixKey> keys);

// A prefix while its records are put. They go from first to last, so that a save which is cut short
// is still of use. That leaves its start the oldest, so it is touched whenever it has grown by an
// eighth, and at the end. Any thread may use it.
class GrowingPrefix {
 public:
  // `stored` says which blocks the store has. `puts` records are to come.
  GrowingPrefix(std::vector<PrefixKey> keys, std::vector<bool> stored, int64_t puts)
      : keys_(std::move(keys)), was_stored_(std::move(stored)), puts_left_(puts) {}

  struct Record {
    EntryKind kind;
    int64_t block;
  };
  Entry EntryOf(Record record) const { return {record.kind, keys_[record.block]}; }

  // Whether the store has lost a block before it, as one does that is smaller than the prefix.
  // Putting the record would then only push out more.
  bool IsPastGap(Record record) const;

  // Hold it during a put, if several threads put. A touch then waits: an eviction in its midst
  // would take the block that it was about to reach.
  std::shared_lock<std::shared_mutex> LockForPut();
  // One record will not be put after all.
  void Skip();
  // After a put of these, whatever came of it. It may call the store.
  void AfterPut(RecordStore& store, const RecordFormat& format, std::span<const Record> records);

 private:
  const std::vector<PrefixKey> keys_;

  std::mutex turnstile_;  // A touch that waits holds it, so that new puts cannot starve it.
  std::shared_mutex store_calls_;

  mutable std::mutex mutex_;  // For the rest.
  std::vector<bool> was_stored_;
  int64_t puts_left_;
  int64_t puts_since_touch_ = 0;
  int64_t reached_ = 0;  // The blocks up to the last that was put.
  int64_t gap_ = INT64_MAX;
};

}  // namespace kvcache::internal
