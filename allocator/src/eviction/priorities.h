#pragma once

#include <optional>
#include <vector>

#include "eviction/queues.h"
#include "kvcache/allocator/prefix.h"
#include "terms.h"

namespace kvcache::internal {

// The priorities and deadlines of one index's entries. Idle entries of priority 0 are the eviction
// policy's, and the others wait here in LRU order. It allocates only when it is made.
class Priorities {
 public:
  // An idle entry whose time is up.
  struct Due {
    int32_t entry;
    bool expired;  // Else its priority has become 0, and it is the policy's from now on.
  };

  explicit Priorities(int32_t capacity);

  // Change it only while the entry is in use.
  Keeping& KeepingOf(int32_t entry) { return entries_[entry].keeping; }
  const Keeping& KeepingOf(int32_t entry) const { return entries_[entry].keeping; }

  // An entry becomes idle, and stops being so. Both return whether it is the policy's.
  bool Idle(int32_t entry, int64_t since);
  bool Remove(int32_t entry);

  // The idle entry to evict, or -1 if the policy should choose. It stays until Remove.
  int32_t Lowest(int32_t idle_entries) const;

  std::optional<Due> NextDue(int64_t now);

 private:
  struct Entry {
    Keeping keeping;
    uint32_t turn = 0;  // That of its deadline, or 0 if it has none.
  };
  // Of equal times, the one that became idle first comes first, and so a prefix's tail.
  struct Deadline {
    int64_t time;
    uint32_t turn;
    int32_t entry;

    friend auto operator<=>(const Deadline&, const Deadline&) = default;
  };

  static int QueueOf(int priority) { return priority + Prompt::kMaxPriority; }
  bool IsStale(const Deadline& deadline) const {
    return entries_[deadline.entry].turn != deadline.turn;
  }
  void Schedule(int32_t entry, int64_t since);

  std::vector<Entry> entries_;
  Queues waiting_;
  int32_t waiting_count_ = 0;
  std::vector<Deadline> deadlines_;  // A heap. Stale ones stay until they surface or it is full.
  uint32_t turns_ = 0;
};

}  // namespace kvcache::internal
