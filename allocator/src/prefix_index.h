#pragma once

#include <memory>
#include <span>
#include <vector>

#include "eviction/priorities.h"
#include "group.h"

namespace kvcache::internal {

// A hash table of the entries of one kind in one tier. It maps each key to an entry number, and
// each entry to its pages in the groups of that kind. It allocates only in its constructor, Prepare
// and PrepareLike.
//
// A hold is a counted reference to an entry. An entry with holds is in use. One with none is idle,
// and may be evicted. The index owns a cached reference to each page of every entry, and also a
// live reference while the entry is in use.
class PrefixIndex {
 public:
  // One of the pages that every entry has. `back` counts from the entry's last page in that group,
  // which is 1.
  struct Slot {
    int group;
    int64_t back;
    PagePool* pool;
  };

  // The index keeps pointers to the groups' pools, so `groups` must not move.
  PrefixIndex(std::span<Group> groups, EntryKind kind, Tier tier, const EvictionFactory& eviction);

  // The number of the entry with this key, or -1.
  int32_t Find(const PrefixKey& key) const;
  // Prefetches the bucket that a Find, Insert or Erase of this key will read first.
  void Prefetch(const PrefixKey& key) const { __builtin_prefetch(&buckets_[HomeOf(key)]); }

  // Adds an entry for a key that is not in the index, and returns it with one hold. `page_of(i)`
  // gives the page for `slots()[i]`, or -1, and passes a live reference to the entry.
  //
  // The index cannot be full, provided that no two entries have the same last page in a group.
  template <class PageOf>
  int32_t Insert(const PrefixKey& key, int32_t parent, const PageOf& page_of) {
    const int32_t entry = std::exchange(first_unused_, states_[first_unused_].next_unused);
    Link(entry, key, parent);
    Attach(entry, page_of);
    return entry;
  }

  // Gives an entry other pages with the same contents. The entry must have exactly one hold, and
  // `page_of` works as it does for Insert.
  template <class PageOf>
  void Replace(int32_t entry, const PageOf& page_of) {
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      slots_[slot].pool->Uncache(PagesOf(entry)[slot]);
      slots_[slot].pool->Unuse(PagesOf(entry)[slot]);
    }
    Attach(entry, page_of);
  }

  // Allocates the arrays of owners and priorities, the first time that a prompt's terms need them.
  void Prepare(const Terms& terms);
  // Allocates whichever of the arrays of owners and priorities `other` has.
  void PrepareLike(const PrefixIndex& other);
  // Merges a sequence's terms into those of an entry in use. A new entry has no terms, and is
  // unclaimed, until Claim or CopyTerms.
  void Claim(int32_t entry, const Terms& terms);
  // Claims `entry` with the terms of the entry `original` of `other`, if that one has any.
  void CopyTerms(int32_t entry, const PrefixIndex& other, int32_t original);
  bool IsClaimed(int32_t entry) const { return states_[entry].claimed != 0; }
  Owner OwnerOf(int32_t entry) const { return owners_.empty() ? Owner{} : owners_[entry]; }

  // Times are in milliseconds.
  void SetTime(int64_t now) { now_ = now; }
  int64_t now() const { return now_; }
  // How long an idle entry has been idle. The count wraps after 49 days, which exceeds any
  // deadline.
  int64_t IdleTimeOf(int32_t entry) const {
    return static_cast<uint32_t>(now_) - states_[entry].idle_since;
  }
  // Resets the priorities that have run out to 0. Returns an idle entry whose lifetime has run out,
  // which the caller must Withdraw and Erase, or -1.
  int32_t NextExpired();

  // Adds a hold, and marks the entry as reused. The first hold makes the entry's pages live.
  void Hold(int32_t entry);
  // Drops one hold on each entry of a prefix, listed from its start. It skips -1, and uses
  // `entries` as scratch space. Entries that become idle count as having been so for `idle_time`
  // already.
  void Unhold(std::span<int32_t> entries, int64_t idle_time = 0);
  void Unhold(int32_t entry, int64_t idle_time = 0) { Unhold({&entry, 1}, idle_time); }

  // Moves every entry of an index that is no larger into this empty one, under the same numbers.
  // Call PrepareLike first. The pages' reference counts are left to PagePool::TakeOver.
  void TakeOver(PrefixIndex& other);

  // Picks the next idle entry to evict, and takes it out of the eviction queues. Erase must follow.
  int32_t ChooseVictim();
  // Takes a given idle entry out of the eviction queues. Erase must follow.
  void Withdraw(int32_t entry);
  // Removes an entry that ChooseVictim or Withdraw has taken out, and drops its cached references.
  void Erase(int32_t entry);

  const PrefixKey& KeyOf(int32_t entry) const { return keys_[entry]; }
  int32_t HoldsOf(int32_t entry) const { return states_[entry].holds; }
  bool Exists(int32_t entry) const { return states_[entry].exists != 0; }
  bool WasReused(int32_t entry) const { return states_[entry].reused != 0; }
  // Marks a checkpoint as spare, which it stays until it is reused; see checkpoint_rule.h.
  void MakeSpare(int32_t entry) { states_[entry].spare = 1; }
  bool IsSpare(int32_t entry) const { return states_[entry].spare != 0 && !WasReused(entry); }
  std::span<const PageId> PagesOf(int32_t entry) const {
    return std::span(pages_).subspan(entry * slots_.size(), slots_.size());
  }

  EntryKind kind() const { return kind_; }
  Tier tier() const { return tier_; }
  // The pages that make up an entry. It is empty if the model has no entries of this kind.
  std::span<const Slot> slots() const { return slots_; }
  bool has_policy() const { return policy_ != nullptr; }
  int32_t capacity() const { return static_cast<int32_t>(keys_.size()); }
  int32_t size() const { return size_; }
  int32_t idle() const { return idle_; }

 private:
  struct State {
    int32_t holds : 28 = 0;
    uint32_t exists : 1 = 0;
    uint32_t reused : 1 = 0;
    uint32_t spare : 1 = 0;
    uint32_t claimed : 1 = 0;
    union {
      uint32_t idle_since = 0;
      // The next number in the free list, while this number has no entry.
      int32_t next_unused;
    };
  };

  // A bucket records its probe distance from the entry's home bucket. A lookup compares keys only
  // where the distance matches, which saves a CPU cache miss for most other entries.
  struct Bucket {
    static constexpr uint32_t kFar = 7;

    int32_t entry : 29 = -1;
    // Saturates: kFar means kFar or more.
    uint32_t distance : 3 = 0;
  };

  template <class PageOf>
  void Attach(int32_t entry, const PageOf& page_of) {
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      const PageId page = pages_[entry * slots_.size() + slot] = page_of(slot);
      slots_[slot].pool->Cache(page);
    }
  }

  void Link(int32_t entry, const PrefixKey& key, int32_t parent);
  void LinkUnused();
  // Hands newly idle entries to the policy or to `priorities_`. It uses `entries` as scratch space.
  void Queue(std::span<int32_t> entries, int64_t idle_time);
  size_t HomeOf(const PrefixKey& key) const;
  void Place(int32_t entry, size_t bucket, size_t distance);
  size_t Distance(size_t from, size_t to) const {
    return to - from + (to < from ? buckets_.size() : 0);
  }
  size_t After(size_t bucket) const { return bucket + 1 == buckets_.size() ? 0 : bucket + 1; }

  EntryKind kind_;
  Tier tier_;
  std::vector<Slot> slots_;
  std::vector<PrefixKey> keys_;
  std::vector<State> states_;
  std::vector<PageId> pages_;
  int32_t first_unused_ = -1;
  int32_t size_ = 0;
  // Open addressing with linear probing, at most half full. Abseil's tables would not do: they
  // allocate to purge tombstones, and Commit and Release must not allocate.
  std::vector<Bucket> buckets_;
  std::unique_ptr<EvictionPolicy> policy_;
  // The entries with no hold, less those between ChooseVictim or Withdraw and Erase.
  int32_t idle_ = 0;
  std::vector<Owner> owners_;
  std::optional<Priorities> priorities_;
  int64_t now_ = 0;
};

}  // namespace kvcache::internal
