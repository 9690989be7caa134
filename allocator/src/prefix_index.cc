#include "prefix_index.h"

#include "key_words.h"

namespace kvcache::internal {

PrefixIndex::PrefixIndex(std::span<Group> groups, EntryKind kind, Tier tier,
                         const EvictionFactory& eviction)
    : kind_(kind), tier_(tier) {
  // No two entries share their last page in a group, so the smallest pool bounds their number.
  int32_t capacity = INT32_MAX;
  for (int index = 0; index < std::ssize(groups); ++index) {
    Group& group = groups[index];
    if (group.entry_kind() != kind || group.entry_pages == 0) continue;
    capacity = std::min(capacity, group.pool(tier).size());
    for (int64_t back = group.entry_pages; back > 0; --back) {
      slots_.push_back({index, back, &group.pool(tier)});
    }
  }
  if (slots_.empty()) capacity = 0;
  keys_.resize(capacity);
  states_.resize(capacity);
  pages_.resize(capacity * slots_.size());
  LinkUnused();
  buckets_.resize(size_t{2} * capacity + 1);
  policy_ = capacity > 0 ? eviction(capacity) : MakeLru(0);
}

void PrefixIndex::LinkUnused() {
  first_unused_ = -1;
  for (int32_t entry = capacity(); entry-- > 0;) {
    if (!Exists(entry)) states_[entry].next_unused = std::exchange(first_unused_, entry);
  }
}

size_t PrefixIndex::HomeOf(const PrefixKey& key) const {
  return (WordAt<uint32_t>(key, 0) * buckets_.size()) >> 32;
}

int32_t PrefixIndex::Find(const PrefixKey& key) const {
  uint32_t distance = 0;
  for (size_t at = HomeOf(key); buckets_[at].entry >= 0; at = After(at)) {
    const Bucket bucket = buckets_[at];
    if (bucket.distance == distance && keys_[bucket.entry] == key) return bucket.entry;
    distance = std::min(distance + 1, Bucket::kFar);
  }
  return -1;
}

void PrefixIndex::Place(int32_t entry, size_t bucket, size_t distance) {
  buckets_[bucket] = {entry, static_cast<uint32_t>(std::min<size_t>(distance, Bucket::kFar))};
}

void PrefixIndex::Link(int32_t entry, const PrefixKey& key, int32_t parent) {
  const size_t home = HomeOf(key);
  size_t bucket = home;
  while (buckets_[bucket].entry >= 0) bucket = After(bucket);
  Place(entry, bucket, Distance(home, bucket));
  keys_[entry] = key;
  states_[entry] = {};
  states_[entry].holds = 1;
  states_[entry].exists = 1;
  ++size_;
  if (priorities_.has_value()) priorities_->KeepingOf(entry) = {};
  policy_->Add(entry, WordAt<uint64_t>(key, 8), parent);
}

void PrefixIndex::Prepare(const Terms& terms) {
  if (terms.owner != Owner{}) owners_.resize(capacity());
  if (terms.keeping != Keeping{} && !priorities_.has_value()) priorities_.emplace(capacity());
}

void PrefixIndex::PrepareLike(const PrefixIndex& other) {
  if (!other.owners_.empty()) owners_.resize(capacity());
  if (other.priorities_.has_value() && !priorities_.has_value()) priorities_.emplace(capacity());
}

void PrefixIndex::Claim(int32_t entry, const Terms& terms) {
  if (!owners_.empty()) owners_[entry] = terms.owner;
  if (priorities_.has_value()) {
    Keeping& keeping = priorities_->KeepingOf(entry);
    if (!IsClaimed(entry)) keeping = terms.keeping;
    keeping.Merge(terms.keeping);
  }
  states_[entry].claimed = 1;
}

void PrefixIndex::CopyTerms(int32_t entry, const PrefixIndex& other, int32_t original) {
  if (!other.IsClaimed(original)) return;
  Claim(entry,
        {other.OwnerOf(original),
         other.priorities_.has_value() ? other.priorities_->KeepingOf(original) : Keeping{}});
}

void PrefixIndex::TakeOver(PrefixIndex& other) {
  now_ = other.now_;
  for (int32_t entry = 0; entry < other.capacity(); ++entry) {
    if (!other.Exists(entry)) continue;
    Link(entry, other.keys_[entry], -1);
    CopyTerms(entry, other, entry);
    states_[entry] = other.states_[entry];
  }
  std::ranges::copy(other.pages_, pages_.begin());
  LinkUnused();
  // Draining `other` in its eviction order rebuilds the same order here.
  while (other.idle() > 0) {
    int32_t next = other.ChooseVictim();
    Queue({&next, 1}, IdleTimeOf(next));
  }
}

void PrefixIndex::Hold(int32_t entry) {
  states_[entry].reused = 1;
  if (states_[entry].holds++ > 0) return;
  --idle_;
  if (!priorities_.has_value() || priorities_->Remove(entry)) policy_->Reuse(entry);
  for (size_t slot = 0; slot < slots_.size(); ++slot) slots_[slot].pool->Use(PagesOf(entry)[slot]);
}

void PrefixIndex::Unhold(std::span<int32_t> entries, int64_t idle_time) {
  // Queue the prefix's end first, so that it is evicted before the blocks that it depends on.
  std::ranges::reverse(entries);
  size_t idled = 0;
  for (const int32_t entry : entries) {
    if (entry < 0 || --states_[entry].holds > 0) continue;
    entries[idled++] = entry;
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      slots_[slot].pool->Unuse(PagesOf(entry)[slot]);
    }
  }
  Queue(entries.first(idled), idle_time);
}

void PrefixIndex::Queue(std::span<int32_t> entries, int64_t idle_time) {
  const int64_t since = now_ - idle_time;
  size_t for_policy = 0;
  for (const int32_t entry : entries) {
    states_[entry].idle_since = static_cast<uint32_t>(since);
    if (!priorities_.has_value() || priorities_->Idle(entry, since)) entries[for_policy++] = entry;
  }
  idle_ += static_cast<int32_t>(entries.size());
  if (for_policy > 0) policy_->Idle(entries.first(for_policy));
}

int32_t PrefixIndex::ChooseVictim() {
  int32_t victim = priorities_.has_value() ? priorities_->Lowest(idle_) : -1;
  if (victim >= 0) {
    Withdraw(victim);
    return victim;
  }
  victim = policy_->Evict();
  if (priorities_.has_value()) priorities_->Remove(victim);
  --idle_;
  return victim;
}

void PrefixIndex::Withdraw(int32_t entry) {
  // The policy is never told that an entry with a priority other than 0 is idle. Tell it now, since
  // EvictionPolicy::Remove takes only idle entries.
  if (priorities_.has_value() && !priorities_->Remove(entry)) policy_->Idle({&entry, 1});
  policy_->Remove(entry);
  --idle_;
}

int32_t PrefixIndex::NextExpired() {
  if (!priorities_.has_value()) return -1;
  while (const std::optional<Priorities::Due> due = priorities_->NextDue(now_)) {
    if (due->expired) return due->entry;
    policy_->Idle({&due->entry, 1});
  }
  return -1;
}

void PrefixIndex::Erase(int32_t entry) {
  size_t hole = HomeOf(keys_[entry]);
  while (buckets_[hole].entry != entry) hole = After(hole);
  // Backward-shift deletion, which leaves no tombstone: each later entry of the probe run moves
  // into the hole, unless that would put it before its home bucket.
  for (size_t at = After(hole); buckets_[at].entry >= 0; at = After(at)) {
    const Bucket later = buckets_[at];
    const size_t distance =
        later.distance < Bucket::kFar ? later.distance : Distance(HomeOf(keys_[later.entry]), at);
    if (const size_t back = Distance(hole, at); back <= distance) {
      Place(later.entry, hole, distance - back);
      hole = at;
    }
  }
  buckets_[hole] = {};
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    slots_[slot].pool->Uncache(PagesOf(entry)[slot]);
  }
  states_[entry] = {};
  states_[entry].next_unused = std::exchange(first_unused_, entry);
  --size_;
}

}  // namespace kvcache::internal
