#pragma once

#include <algorithm>
#include <vector>

#include "kvcache/allocator/prefix.h"

namespace kvcache::internal {

// A bounded queue of events, which drops new ones while it is full.
class EventLog {
 public:
  explicit EventLog(size_t capacity) : capacity_(capacity) { waiting_.reserve(capacity); }

  // Never allocates. Returns false if it drops the event.
  bool Add(bool stored, Tier tier, const Entry& entry, const PrefixKey* parent = nullptr) {
    if (capacity_ == 0) return true;
    const uint64_t number = next_++;
    if (waiting_.size() == capacity_) return false;
    waiting_.push_back({number, stored, tier, entry});
    if (parent != nullptr) waiting_.back().parent = *parent;
    return true;
  }

  // Goes on from another log. It never allocates, and returns how many events it has no room for.
  int64_t TakeOver(const EventLog& other) {
    const size_t kept = std::min(other.waiting_.size(), capacity_);
    waiting_.assign(other.waiting_.begin(), other.waiting_.begin() + kept);
    next_ = other.next_;
    return static_cast<int64_t>(other.waiting_.size() - kept);
  }

  std::vector<PrefixEvent> Take() {
    std::vector<PrefixEvent> taken = waiting_;
    waiting_.clear();
    return taken;
  }

 private:
  size_t capacity_;
  std::vector<PrefixEvent> waiting_;
  uint64_t next_ = 0;
};

}  // namespace kvcache::internal
