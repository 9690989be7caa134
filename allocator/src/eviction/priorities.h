#pragma once

#include <optional>
#include <vector>

#include "eviction/queues.h"
#include "kvcache/allocator/prefix.h"
#include "terms.h"

namespace kvcache::internal {

// The priorities and deadlines of one index's entries. The eviction policy orders the idle entries
// of priority 0, and this class keeps the others in one LRU queue for each priority. It keeps the
// deadlines of both. Only the constructor allocates.
class Priorities {
 public:
  // An idle entry whose deadline has passed.
  struct Due {
    int32_t entry;
    // True if the lifetime ended. False if the priority dropped to 0: hand the entry to the policy.
    bool expired;
  };

  explicit Priorities(int32_t capacity);

  // Change the result only while the entry is in use, since it decides an idle entry's queue.
  Keeping& KeepingOf(int32_t entry) { return entries_[entry].keeping; }
  const Keeping& KeepingOf(int32_t entry) const { return entries_[entry].keeping; }

  // Records that an entry became idle at time `since`, and schedules its deadline. Returns true if
  // its priority is 0, in which case the caller must hand it to the policy.
  bool Idle(int32_t entry, int64_t since);
  // Records that an entry is no longer idle, and cancels its deadline. Returns true if its priority
  // is 0, in which case the policy has it.
  bool Remove(int32_t entry);

  // The oldest idle entry of the lowest priority, or -1 if that priority is 0 and the policy should
  // choose. `idle_entries` counts the policy's too. The entry stays queued until Remove.
  int32_t Lowest(int32_t idle_entries) const;

  // Pops the earliest deadline that has passed, if there is one.
  std::optional<Due> NextDue(int64_t now);

 private:
  struct Entry {
    Keeping keeping;
    // The serial number of the entry's current deadline, or 0 if it has none.
    uint32_t turn = 0;
  };
  // Ordered by time and then by `turn`, so a prefix's end, which became idle first, expires first.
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
  // A min-heap with lazy deletion: a cancelled deadline stays until it reaches the top, or until
  // the heap is full and Schedule purges it.
  std::vector<Deadline> deadlines_;
  uint32_t turns_ = 0;
};

}  // namespace kvcache::internal
