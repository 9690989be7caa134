#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvcache::internal {

// FIFO queues of the entries 0 to capacity - 1, as doubly linked lists in one array. An entry is in
// at most one queue. Only the constructor allocates.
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

  // The entry at the front of the queue, or -1 if the queue is empty.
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
  // A link for each entry, and then a sentinel for each queue, which closes its circular list.
  std::vector<Link> links_;
};

}  // namespace kvcache::internal
