#pragma once

#include <memory>
#include <vector>

#include "keys.h"
#include "kvcache/allocator/page_allocator.h"

namespace kvcache::internal {

// A bounded queue of PrefixEvents, which drops new events while it is full. Only the constructor
// and Take allocate.
class EventLog {
 public:
  EventLog(const AllocatorOptions& options, int64_t block_tokens);

  bool is_detailed() const { return detailed_; }

  // Queues a store or an eviction. `user` supplies a block's parent, tokens and adapter. Returns
  // the number of events dropped: 1 if the queue is full, and otherwise 0.
  int64_t Add(bool stored, Tier tier, const Entry& entry, const EntryUser* user = nullptr) {
    return capacity_ == 0 ? 0 : Push(stored, tier, entry, user);
  }
  // Queues a `cleared` event, which is never dropped: it supersedes all earlier events, so a full
  // queue is emptied for it. Returns the number of events dropped.
  int64_t AddCleared();
  // Copies the waiting events and the numbering of `other`. Returns the number of events dropped.
  int64_t TakeOver(const EventLog& other);

  std::vector<PrefixEvent> Take();

 private:
  // A queued event. Its tokens and adapter stay outside `event` until Take, so Add never allocates.
  struct Waiting {
    PrefixEvent event;
    // The event's token ids are the next `block_tokens_` of `tokens_`.
    bool has_tokens = false;
    std::shared_ptr<const std::string> adapter{};
  };

  int64_t Push(bool stored, Tier tier, const Entry& entry, const EntryUser* user);
  void Clear();

  size_t capacity_;
  bool detailed_;
  int64_t block_tokens_;
  std::vector<Waiting> waiting_;
  std::vector<Token> tokens_;
  uint64_t next_ = 0;
};

}  // namespace kvcache::internal
