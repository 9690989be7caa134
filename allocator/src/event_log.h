#pragma once

#include <memory>
#include <vector>

#include "keys.h"
#include "kvcache/allocator/page_allocator.h"

namespace kvcache::internal {

// A bounded queue of events, which drops new ones while it is full. Only making one and Take
// allocate.
class EventLog {
 public:
  EventLog(const AllocatorOptions& options, int64_t block_tokens);

  bool is_detailed() const { return detailed_; }

  // These three return how many events they drop.
  int64_t Add(bool stored, Tier tier, const Entry& entry, const EntryUser* user = nullptr) {
    return capacity_ == 0 ? 0 : Push(stored, tier, entry, user);
  }
  // A full queue is emptied for it, since it outdates them all.
  int64_t AddCleared();
  // Goes on from another log.
  int64_t TakeOver(const EventLog& other);

  std::vector<PrefixEvent> Take();

 private:
  // `event` has neither tokens nor adapter.
  struct Waiting {
    PrefixEvent event;
    bool has_tokens = false;  // They are the next block of `tokens_`.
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
