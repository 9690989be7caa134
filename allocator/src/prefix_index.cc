#include "prefix_index.h"

#include <cstring>
#include <numeric>

namespace kvcache::internal {
namespace {

uint64_t WordOf(const PrefixKey& key, int index) {
  uint64_t word = 0;
  std::memcpy(&word, &key.bytes[8 * index], sizeof(word));
  return word;
}

}  // namespace

PrefixIndex::PrefixIndex(std::span<Group> groups, EntryKind kind, Tier tier,
                         const EvictionFactory& eviction)
    : kind_(kind), tier_(tier) {
  // An entry's last page in each group is its own, so the smallest pool bounds their number.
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
  unused_.resize(capacity);
  std::iota(unused_.rbegin(), unused_.rend(), 0);
  buckets_.resize(size_t{2} * capacity + 1);
  policy_ = capacity > 0 ? eviction(capacity) : MakeLru(0);
}

size_t PrefixIndex::HomeOf(const PrefixKey& key) const {
  return ((WordOf(key, 0) & UINT32_MAX) * buckets_.size()) >> 32;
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
  states_[entry] = {.holds = 1, .exists = 1};
  policy_->Add(entry, WordOf(key, 1), parent);
}

void PrefixIndex::TakeOver(PrefixIndex& other) {
  for (int32_t entry = 0; entry < other.capacity(); ++entry) {
    if (!other.Exists(entry)) continue;
    Link(entry, other.keys_[entry], -1);
    states_[entry] = other.states_[entry];
  }
  std::ranges::copy(other.pages_, pages_.begin());
  std::erase_if(unused_, [&](int32_t entry) { return Exists(entry); });
  for (; idle_ < other.idle_; ++idle_) {
    const int32_t next = other.policy_->Evict();
    policy_->Idle({&next, 1});
  }
}

void PrefixIndex::Hold(int32_t entry) {
  states_[entry].reused = 1;
  if (states_[entry].holds++ > 0) return;
  --idle_;
  policy_->Reuse(entry);
  for (size_t slot = 0; slot < slots_.size(); ++slot) slots_[slot].pool->Use(PagesOf(entry)[slot]);
}

void PrefixIndex::Unhold(std::span<int32_t> entries) {
  std::ranges::reverse(entries);
  size_t idled = 0;
  for (const int32_t entry : entries) {
    if (entry < 0 || --states_[entry].holds > 0) continue;
    entries[idled++] = entry;
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      slots_[slot].pool->Unuse(PagesOf(entry)[slot]);
    }
  }
  idle_ += static_cast<int32_t>(idled);
  if (idled > 0) policy_->Idle(entries.first(idled));
}

void PrefixIndex::Erase(int32_t entry) {
  size_t hole = HomeOf(keys_[entry]);
  while (buckets_[hole].entry != entry) hole = After(hole);
  // Later entries of the run move back, unless that would put them before their home.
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
  unused_.push_back(entry);
  --idle_;
}

}  // namespace kvcache::internal
