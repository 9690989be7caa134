#pragma once

#include "tiers/record_pool.h"

namespace kvcache::internal {

// Where fetched records wait to be imported. Those that fit go in pinned staging. The others
// overflow to pageable memory, which a worker can allocate, and so leave the staging to shorter
// fetches. Any thread may use it.
class FetchMemory : public std::enable_shared_from_this<FetchMemory> {
 public:
  // A fetch gets at most half of the overflow that is free, so none takes it all, and one alone
  // gets `longest_fetch_bytes`.
  FetchMemory(std::shared_ptr<RecordPool> staging, int64_t longest_fetch_bytes)
      : staging_(std::move(staging)), most_overflow_bytes_(2 * longest_fetch_bytes) {}

  // As many of `count` records as there is memory for, or null for none.
  std::shared_ptr<RecordRows> Take(int64_t record_bytes, int64_t count);

  const RecordPool& staging() const { return *staging_; }
  int64_t overflow_bytes() const;

 private:
  class Overflow;
  std::shared_ptr<RecordRows> TakeOverflow(int64_t record_bytes, int64_t count);

  const std::shared_ptr<RecordPool> staging_;
  const int64_t most_overflow_bytes_;
  mutable std::mutex mutex_;
  int64_t overflow_bytes_ = 0;
};

}  // namespace kvcache::internal
