#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvcache::internal {

// First-in, first-out queues over the entries 0 to capacity - 1, each in at most one of them.
class Queues {
 public:
  Queues(int32_t capacity, int queues)
      : capacity_(capacity), links_(size_t{0} + capacity + queues) {
    for (int32_t end = capacity; end < capacity + queues; ++end) links_[end] = {end, end};
  }

  void Push(int queue, int32_t entry) {
    const int32_t end = capacity_ + queue;
    links_[entry] = {links_[end].previous, end};
    links_[links_[end].previous].next = entry;
    links_[end].previous = entry;
  }

  void Remove(int32_t entry) {
    const Link link = links_[entry];
    links_[link.previous].next = link.next;
    links_[link.next].previous = link.previous;
  }

  // -1 if the queue is empty.
  int32_t Oldest(int queue) const {
    const int32_t entry = links_[capacity_ + queue].next;
    return entry < capacity_ ? entry : -1;
  }

 private:
  struct Link {
    int32_t previous;
    int32_t next;
  };

  int32_t capacity_;
  std::vector<Link> links_;  // Each queue is a ring through one more link, after the entries'.
};

}  // namespace kvcache::internal
