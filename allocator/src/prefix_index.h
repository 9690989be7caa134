#pragma once

#include <memory>
#include <span>
#include <vector>

#include "eviction/priorities.h"
#include "group.h"

namespace kvcache::internal {

// The entries of one kind in one tier: for each key, some pages of each group of that kind. It
// keeps the pools' references to them, and allocates only when it is made and in Prepare.
//
// An entry is in use while it has holds, and else idle, when the policy may choose it.
class PrefixIndex {
 public:
  // One page of an entry: the `back`-th from its last, in a group.
  struct Slot {
    int group;
    int64_t back;
    PagePool* pool;
  };

  // The groups must stay where they are.
  PrefixIndex(std::span<Group> groups, EntryKind kind, Tier tier, const EvictionFactory& eviction);

  // -1 if there is none.
  int32_t Find(const PrefixKey& key) const;
  // Starts the cache miss that finding, inserting or erasing this key would wait for.
  void Prefetch(const PrefixKey& key) const { __builtin_prefetch(&buckets_[HomeOf(key)]); }

  // Needs a new key. `page_of(slot's index)` gives -1, or a page with a live reference that the
  // entry takes over. It starts with one hold. There is always room, as long as no entry's last
  // page in a group is that of another.
  template <class PageOf>
  int32_t Insert(const PrefixKey& key, int32_t parent, const PageOf& page_of) {
    const int32_t entry = std::exchange(first_unused_, states_[first_unused_].next_unused);
    Link(entry, key, parent);
    Attach(entry, page_of);
    return entry;
  }

  // Gives an entry that has one hold other pages, with the same contents.
  template <class PageOf>
  void Replace(int32_t entry, const PageOf& page_of) {
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      slots_[slot].pool->Uncache(PagesOf(entry)[slot]);
      slots_[slot].pool->Unuse(PagesOf(entry)[slot]);
    }
    Attach(entry, page_of);
  }

  // Owners and priorities take memory only once a prompt has some. This makes room for them.
  void Prepare(const Terms& terms);
  void PrepareLike(const PrefixIndex& other);
  // Adds a sequence's terms to those of an entry in use. A new entry has none, until this or
  // CopyTerms.
  void Claim(int32_t entry, const Terms& terms);
  void CopyTerms(int32_t entry, const PrefixIndex& other, int32_t original);
  bool IsClaimed(int32_t entry) const { return states_[entry].claimed != 0; }
  Owner OwnerOf(int32_t entry) const { return owners_.empty() ? Owner{} : owners_[entry]; }

  // Times are in milliseconds.
  void SetTime(int64_t now) { now_ = now; }
  int64_t now() const { return now_; }
  // It wraps after 49 days, which is longer than any deadline.
  int64_t IdleTimeOf(int32_t entry) const {
    return static_cast<uint32_t>(now_) - states_[entry].idle_since;
  }
  // Ends the priorities that are over. Returns an idle entry whose lifetime is, or -1.
  int32_t NextExpired();

  void Hold(int32_t entry);
  // Of one prefix, head first. It skips -1, and overwrites `entries`.
  void Unhold(std::span<int32_t> entries, int64_t idle_time = 0);
  void Unhold(int32_t entry, int64_t idle_time = 0) { Unhold({&entry, 1}, idle_time); }

  // This index, which is empty, takes every entry of one that is no larger, under the same number.
  // The pools' references come with the pools. It needs PrepareLike first.
  void TakeOver(PrefixIndex& other);

  // An idle entry leaves in two calls: one of these, and then Erase.
  int32_t ChooseVictim();
  void Withdraw(int32_t entry);
  void Erase(int32_t entry);

  const PrefixKey& KeyOf(int32_t entry) const { return keys_[entry]; }
  int32_t HoldsOf(int32_t entry) const { return states_[entry].holds; }
  bool Exists(int32_t entry) const { return states_[entry].exists != 0; }
  bool WasReused(int32_t entry) const { return states_[entry].reused != 0; }
  // See checkpoint_rule.h.
  void MakeSpare(int32_t entry) { states_[entry].spare = 1; }
  bool IsSpare(int32_t entry) const { return states_[entry].spare != 0 && !WasReused(entry); }
  std::span<const PageId> PagesOf(int32_t entry) const {
    return std::span(pages_).subspan(entry * slots_.size(), slots_.size());
  }

  EntryKind kind() const { return kind_; }
  Tier tier() const { return tier_; }
  // None if the model has no entries of this kind.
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
      int32_t next_unused;  // While it does not exist.
    };
  };

  // How far an entry is from its home spares most looks at its key, each of them a cache miss.
  struct Bucket {
    static constexpr uint32_t kFar = 7;

    int32_t entry : 29 = -1;
    uint32_t distance : 3 = 0;  // kFar stands for any more, too.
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
  // Passes entries that have become idle to the policy or the priorities, and overwrites them.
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
  // Entries by key, with linear probing, at most half full. Abseil's tables allocate to purge
  // their tombstones, and Commit and Release must not.
  std::vector<Bucket> buckets_;
  std::unique_ptr<EvictionPolicy> policy_;
  int32_t idle_ = 0;  // Neither in use nor on their way out.
  std::vector<Owner> owners_;
  std::optional<Priorities> priorities_;
  int64_t now_ = 0;
};

}  // namespace kvcache::internal
