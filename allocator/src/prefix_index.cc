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
  buckets_.assign(size_t{2} * capacity + 1, -1);
  policy_ = capacity > 0 ? eviction(capacity) : MakeLru(0);
}

size_t PrefixIndex::HomeOf(const PrefixKey& key) const {
  return ((WordOf(key, 0) & UINT32_MAX) * buckets_.size()) >> 32;
}

int32_t PrefixIndex::Find(const PrefixKey& key) const {
  size_t bucket = HomeOf(key);
  while (buckets_[bucket] >= 0 && keys_[buckets_[bucket]] != key) bucket = After(bucket);
  return buckets_[bucket];
}

int32_t PrefixIndex::Link(const PrefixKey& key, int32_t parent) {
  const int32_t entry = unused_.back();
  unused_.pop_back();
  size_t bucket = HomeOf(key);
  while (buckets_[bucket] >= 0) bucket = After(bucket);
  buckets_[bucket] = entry;
  keys_[entry] = key;
  states_[entry] = {.holds = 1, .exists = 1};
  policy_->Add(entry, WordOf(key, 1), parent);
  return entry;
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
  while (buckets_[hole] != entry) hole = After(hole);
  // Later entries of the run move back, unless that would put them before their home.
  for (size_t bucket = After(hole); buckets_[bucket] >= 0; bucket = After(bucket)) {
    const size_t home = HomeOf(keys_[buckets_[bucket]]);
    if (hole < bucket ? home <= hole || home > bucket : home <= hole && home > bucket) {
      buckets_[hole] = buckets_[bucket];
      hole = bucket;
    }
  }
  buckets_[hole] = -1;
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    slots_[slot].pool->Uncache(PagesOf(entry)[slot]);
  }
  states_[entry] = {};
  unused_.push_back(entry);
  --idle_;
}

}  // namespace kvcache::internal
