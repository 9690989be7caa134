#include "eviction/priorities.h"

#include <algorithm>
#include <functional>

namespace kvcache::internal {

Priorities::Priorities(int32_t capacity)
    : entries_(capacity), waiting_(capacity, QueueOf(Prompt::kMaxPriority) + 1) {
  deadlines_.reserve(size_t{2} * capacity);
}

void Priorities::Schedule(int32_t entry, int64_t since) {
  const Keeping& keeping = KeepingOf(entry);
  const uint32_t wait = std::min(keeping.priority_for, keeping.lifetime);
  if (wait == Keeping::kForever) return;
  if (deadlines_.size() == deadlines_.capacity()) {
    std::erase_if(deadlines_, [&](const Deadline& deadline) { return IsStale(deadline); });
    std::ranges::make_heap(deadlines_, std::greater{});
  }
  entries_[entry].turn = turns_ = turns_ % UINT32_MAX + 1;
  deadlines_.push_back({since + wait, turns_, entry});
  std::ranges::push_heap(deadlines_, std::greater{});
}

bool Priorities::Idle(int32_t entry, int64_t since) {
  Schedule(entry, since);
  const int priority = KeepingOf(entry).priority;
  if (priority == 0) return true;
  waiting_.Push(QueueOf(priority), entry);
  ++waiting_count_;
  return false;
}

bool Priorities::Remove(int32_t entry) {
  entries_[entry].turn = 0;
  if (KeepingOf(entry).priority == 0) return true;
  waiting_.Remove(entry);
  --waiting_count_;
  return false;
}

int32_t Priorities::Lowest(int32_t idle_entries) const {
  const int most = idle_entries > waiting_count_ ? -1 : Prompt::kMaxPriority;
  for (int priority = -Prompt::kMaxPriority; priority <= most; ++priority) {
    if (const int32_t entry = waiting_.Oldest(QueueOf(priority)); entry >= 0) return entry;
  }
  return -1;
}

std::optional<Priorities::Due> Priorities::NextDue(int64_t now) {
  while (!deadlines_.empty() && deadlines_.front().time <= now) {
    const Deadline due = deadlines_.front();
    std::ranges::pop_heap(deadlines_, std::greater{});
    deadlines_.pop_back();
    if (IsStale(due)) continue;
    Keeping& keeping = KeepingOf(due.entry);
    if (keeping.lifetime <= keeping.priority_for) return Due{due.entry, true};
    const int64_t since = due.time - keeping.priority_for;
    Remove(due.entry);
    keeping = {.lifetime = keeping.lifetime};
    Schedule(due.entry, since);
    return Due{due.entry, false};
  }
  return std::nullopt;
}

}  // namespace kvcache::internal
