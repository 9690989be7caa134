#pragma once

#include <array>

#include "absl/functional/function_ref.h"
#include "event_log.h"
#include "eviction_log.h"
#include "prefix_index.h"

namespace kvcache::internal {

// A number of pages for each group.
using Demand = std::array<int64_t, PageAllocator::kMaxGroups>;

// Owns every group's pools and the four PrefixIndex objects: blocks and checkpoints, on the device
// and on the host. It evicts entries, moves them between the tiers, and lists the transfers and
// events that result. It knows no sequences.
//
// A key is in at most one tier. After construction, only Prepare, PrepareLike and errors allocate.
class PrefixCache {
 public:
  PrefixCache(std::span<const PoolSpec> specs, int64_t block_tokens,
              const AllocatorOptions& options);
  PrefixCache(const PrefixCache&) = delete;
  PrefixCache& operator=(const PrefixCache&) = delete;
  ~PrefixCache() = default;

  PrefixIndex& index(EntryKind kind, Tier tier = Tier::kDevice) { return indices_[At(kind, tier)]; }
  const PrefixIndex& index(EntryKind kind, Tier tier = Tier::kDevice) const {
    return indices_[At(kind, tier)];
  }
  std::span<const PrefixIndex> indices() const { return indices_; }
  // Whether any group makes entries of this kind.
  bool Has(EntryKind kind) const { return !index(kind).slots().empty(); }
  bool has_host() const { return groups[0].host.size() > 0; }
  std::optional<Tier> Find(const Entry& entry) const;

  // Returns kResourceExhausted, with each group's shortfall, unless `demand` pages are free or
  // idle.
  absl::Status CheckRoom(const Demand& demand, Tier tier);
  bool HasRoom(const Demand& demand, Tier tier);
  int64_t ShortfallIn(size_t group, const Demand& demand, Tier tier);
  // Adds the pages of one entry of `index` to `demand`.
  static void AddDemand(const PrefixIndex& index, Demand& demand);
  // Evicts idle entries until `demand` pages are free. CheckRoom or HasRoom must have passed.
  // Victims on the device move to the host tier if there is one with room, except spare
  // checkpoints.
  void MakeRoom(const Demand& demand, Tier tier);

  // PrefixIndex::Insert on the device, with its counter and event. An idle copy in the host tier is
  // removed. `user` is the sequence that stores the entry, or null for an import.
  template <class PageOf>
  int32_t Insert(const Entry& entry, int32_t parent, const EntryUser* user, const PageOf& page_of) {
    PrefixIndex& device = index(entry.kind);
    const int32_t added = device.Insert(entry.key, parent, page_of);
    const PrefixIndex& host = index(entry.kind, Tier::kHost);
    if (const int32_t copy = host.Find(entry.key); copy >= 0) {
      if (user != nullptr) device.CopyTerms(added, host, copy);
      Forget(entry, Tier::kHost);
    }
    if (user != nullptr) device.Claim(added, user->ids.terms());
    ++counters.stored_entries;
    Log(true, Tier::kDevice, entry, user);
    return added;
  }

  // Moves a host entry to the device, plans its onloads, and returns its device number. The caller
  // must own the host entry's only hold, and gets the new entry's. Enough device pages must be
  // free.
  int32_t Load(EntryKind kind, int32_t host_entry, int32_t parent, const EntryUser& user);

  // Call it with an entry whose absence cut a hit short. If the entry was evicted recently, it
  // counts that against the group that needed the room, and returns true.
  bool BlameEviction(const Entry& entry);

  // Allocates what the indices need to record a new sequence's terms. It may throw.
  void Prepare(const Terms& terms);
  // Allocates what TakeOver needs to copy the terms of `other`. It may throw.
  void PrepareLike(const PrefixCache& other);
  // Adds a sequence's terms to a device entry that the sequence has just held.
  void Claim(EntryKind kind, int32_t entry, const EntryUser& user);
  // Sets the time in milliseconds, and erases the idle entries whose lifetime has run out.
  void SetTime(int64_t time);
  int64_t now() const { return indices_[0].now(); }

  // Erases an entry if it is in that tier and idle.
  void Forget(const Entry& entry, Tier tier);
  // Erases every idle entry in both tiers.
  void DropIdle();
  // Erases the idle entries whose owner matches, and the imported ones that have no owner yet.
  void DropIdle(absl::FunctionRef<bool(Owner)> matches);
  // For PageAllocator::TakeOver, after PrepareLike. `other` may then only be destroyed.
  void TakeOver(PrefixCache& other);

  // Empties `transfers`. Each call that may transfer pages calls this once it can no longer fail.
  // It must then plan all offloads before any onload, since the caller runs them in that order.
  void BeginTransfers();
  void Offload(int group, PageId device, PageId host);
  void Onload(int group, PageId device, PageId host);
  // Appends a copy to one list of `transfers`, and stamps its device page with the ticket. `tier`
  // is the tier of `move.device`. Host pages need no stamp: only transfers touch them, and in
  // order.
  void AddMove(std::vector<Transfers::Move> Transfers::Group::* list, int group,
               Transfers::Move move, Tier tier = Tier::kDevice);

  std::vector<Group> groups;
  Transfers transfers;
  Counters counters;
  EventLog events;
  // For each tier, the milliseconds for which its latest victim had been idle.
  std::array<int64_t, 2> eviction_age{};

 private:
  static size_t At(EntryKind kind, Tier tier) {
    return 2 * static_cast<size_t>(tier) + static_cast<size_t>(kind);
  }

  void Log(bool stored, Tier tier, const Entry& entry, const EntryUser* user = nullptr);
  void Erase(PrefixIndex& index, int32_t entry);
  void CopyToHost(const PrefixIndex& device, int32_t entry);

  std::vector<PrefixIndex> indices_;
  // One log for each kind of entry.
  std::vector<EvictionLog> evicted_;
  Ticket last_ticket_ = 0;
};

}  // namespace kvcache::internal
