#pragma once

#include <array>

#include "absl/functional/function_ref.h"
#include "event_log.h"
#include "eviction_log.h"
#include "prefix_index.h"

namespace kvcache::internal {

// A count of pages for each group.
using Demand = std::array<int64_t, PageAllocator::kMaxGroups>;

// The pools of all groups and the entries in them, in both tiers: what stays, what moves and what
// goes. It knows no sequences. A key is in at most one tier, and only errors and Prepare
// allocate.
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
  bool Has(EntryKind kind) const { return !index(kind).slots().empty(); }
  bool has_host() const { return groups[0].host.size() > 0; }
  std::optional<Tier> Find(const Entry& entry) const;

  // kResourceExhausted unless that many pages are free or idle.
  absl::Status CheckRoom(const Demand& demand, Tier tier);
  bool HasRoom(const Demand& demand, Tier tier);
  int64_t ShortfallIn(size_t group, const Demand& demand, Tier tier);
  static void AddDemand(const PrefixIndex& index, Demand& demand);  // Of one entry.
  // Evicts until that many are free, which needs room. Device entries move to the host if it has
  // any.
  void MakeRoom(const Demand& demand, Tier tier);

  // PrefixIndex::Insert on the device. Any copy in the host tier goes. An import has no user.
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

  // Moves a host entry with one hold to the device, where it has that hold. Needs free pages.
  int32_t Load(EntryKind kind, int32_t host_entry, int32_t parent, const EntryUser& user);

  // For a prompt that would have hit further with this entry. If a pool evicted it lately, that
  // group's count rises, and the result is true.
  bool BlameEviction(const Entry& entry);

  // Makes room for a new sequence's terms, or for all that another cache has.
  void Prepare(const Terms& terms);
  void PrepareLike(const PrefixCache& other);
  // A sequence has taken a hold on this device entry, and adds its terms.
  void Claim(EntryKind kind, int32_t entry, const EntryUser& user);
  // In milliseconds. It erases the entries whose lifetime is over.
  void SetTime(int64_t time);
  int64_t now() const { return indices_[0].now(); }

  // Erases an entry if it is there and idle.
  void Forget(const Entry& entry, Tier tier);
  void DropIdle();
  // Erases the idle entries that have such an owner, or none yet.
  void DropIdle(absl::FunctionRef<bool(Owner)> matches);
  // For PageAllocator::TakeOver. `other` is then fit only to be destroyed.
  void TakeOver(PrefixCache& other);

  // Each call that may transfer begins with this. Within it, all offloads come before any onload.
  void BeginTransfers();
  void Offload(int group, PageId device, PageId host);
  void Onload(int group, PageId device, PageId host);
  // Stamps a device page with the call's ticket. Only transfers use host pages, and in order.
  void AddMove(std::vector<Transfers::Move> Transfers::Group::* list, int group,
               Transfers::Move move, Tier tier = Tier::kDevice);

  std::vector<Group> groups;
  Transfers transfers;
  Counters counters;
  EventLog events;
  std::array<int64_t, 2> eviction_age{};  // By tier: how long the latest victim had been idle.

 private:
  static size_t At(EntryKind kind, Tier tier) {
    return 2 * static_cast<size_t>(tier) + static_cast<size_t>(kind);
  }

  void Log(bool stored, Tier tier, const Entry& entry, const EntryUser* user = nullptr);
  void Erase(PrefixIndex& index, int32_t entry);
  void CopyToHost(const PrefixIndex& device, int32_t entry);

  std::vector<PrefixIndex> indices_;
  std::vector<EvictionLog> evicted_;  // By kind.
  Ticket last_ticket_ = 0;
};

}  // namespace kvcache::internal
