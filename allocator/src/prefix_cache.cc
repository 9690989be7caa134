#include "prefix_cache.h"

#include "errors.h"
#include "shortfall.h"

namespace kvcache::internal {
namespace {

// With a host tier, eviction frees an extra 1/32 of a device pool. Later steps then get pages whose
// offloads have already ended, and need not wait for them.
constexpr int32_t kHeadroomDivisor = 32;

// An EvictionLog has this many places for each entry that fits in the cache, within two bounds.
constexpr size_t kLoggedEvictions = 4;
constexpr size_t kLeastLoggedEvictions = 4096;
constexpr size_t kMostLoggedEvictions = size_t{1} << 19;

}  // namespace

PrefixCache::PrefixCache(std::span<const PoolSpec> specs, int64_t block_tokens,
                         const AllocatorOptions& options)
    : events(options, block_tokens) {
  groups.reserve(specs.size());
  for (const PoolSpec& spec : specs) {
    groups.emplace_back(spec, block_tokens);
    Transfers::Group& moves = transfers.groups.emplace_back();
    moves.offloads.reserve(spec.host_pages);
    moves.onloads.reserve(std::min(spec.host_pages, spec.num_pages));
  }
  indices_.reserve(4);
  indices_.emplace_back(groups, EntryKind::kBlock, Tier::kDevice, options.eviction);
  indices_.emplace_back(groups, EntryKind::kCheckpoint, Tier::kDevice, MakeLru);
  indices_.emplace_back(groups, EntryKind::kBlock, Tier::kHost, MakeLru);
  indices_.emplace_back(groups, EntryKind::kCheckpoint, Tier::kHost, MakeLru);
  for (const EntryKind kind : {EntryKind::kBlock, EntryKind::kCheckpoint}) {
    const size_t entries = index(kind).capacity() + index(kind, Tier::kHost).capacity();
    evicted_.emplace_back(
        std::clamp(kLoggedEvictions * entries, kLeastLoggedEvictions, kMostLoggedEvictions));
  }
}

std::optional<Tier> PrefixCache::Find(const Entry& entry) const {
  for (const Tier tier : {Tier::kDevice, Tier::kHost}) {
    if (index(entry.kind, tier).Find(entry.key) >= 0) return tier;
  }
  return std::nullopt;
}

absl::Status PrefixCache::CheckRoom(const Demand& demand, Tier tier) {
  for (size_t group = 0; group < groups.size(); ++group) {
    const int32_t available = groups[group].pool(tier).available();
    if (demand[group] <= available) continue;
    absl::Status refusal =
        Error(absl::StatusCode::kResourceExhausted,
              tier == Tier::kHost ? "out of host pages" : "out of pages", ": it needs ",
              demand[group], " in group ", group, ", and ", available, " are free");
    // Building the message ran out of host memory, so `refusal` is that error instead.
    if (!absl::IsResourceExhausted(refusal)) return refusal;
    Demand lacking{};
    for (size_t each = 0; each < groups.size(); ++each)
      lacking[each] = ShortfallIn(each, demand, tier);
    AttachShortfall(refusal, std::span(lacking).first(groups.size()));
    ++counters.out_of_pages;
    return refusal;
  }
  return absl::OkStatus();
}

int64_t PrefixCache::ShortfallIn(size_t group, const Demand& demand, Tier tier) {
  return std::max<int64_t>(demand[group] - groups[group].pool(tier).available(), 0);
}

bool PrefixCache::HasRoom(const Demand& demand, Tier tier) {
  for (size_t group = 0; group < groups.size(); ++group) {
    if (ShortfallIn(group, demand, tier) > 0) return false;
  }
  return true;
}

void PrefixCache::AddDemand(const PrefixIndex& index, Demand& demand) {
  for (const PrefixIndex::Slot& slot : index.slots()) ++demand[slot.group];
}

// NOLINTNEXTLINE(misc-no-recursion): once, from the device to the host.
void PrefixCache::MakeRoom(const Demand& demand, Tier tier) {
  const bool offloads = tier == Tier::kDevice && has_host();
  for (size_t group = 0; group < groups.size(); ++group) {
    if (demand[group] == 0) continue;
    const PagePool& pool = groups[group].pool(tier);
    PrefixIndex& entries = index(groups[group].entry_kind(), tier);
    EvictionLog& log = evicted_[static_cast<size_t>(entries.kind())];
    const int64_t wanted = std::min<int64_t>(
        demand[group] + (offloads ? pool.size() / kHeadroomDivisor : 0), pool.available());
    while (pool.free() < wanted) {
      // Each victim frees at most `pages` pages, so a batch of this size never evicts too many.
      // Choosing a batch before erasing it lets the prefetches overlap their CPU cache misses.
      std::array<int32_t, 8> chosen;
      const int64_t pages = groups[group].entry_pages;
      const std::span victims = std::span(chosen).first(
          std::min((wanted - pool.free() + pages - 1) / pages, std::ssize(chosen)));
      for (int32_t& victim : victims) {
        victim = entries.ChooseVictim();
        entries.Prefetch(entries.KeyOf(victim));
        log.Prefetch(entries.KeyOf(victim));
      }
      for (const int32_t victim : victims) {
        if (offloads && !entries.IsSpare(victim)) CopyToHost(entries, victim);
        log.Add(entries.KeyOf(victim), static_cast<int>(group));
        counters.evicted_idle_milliseconds += eviction_age[static_cast<size_t>(tier)] =
            entries.IdleTimeOf(victim);
        Erase(entries, victim);
        ++counters.evicted_entries;
      }
    }
  }
}

// Gives a device victim an idle copy in the host tier, unless the host has no room even after
// evicting. The copy keeps the victim's terms and idle time.
// NOLINTNEXTLINE(misc-no-recursion)
void PrefixCache::CopyToHost(const PrefixIndex& device, int32_t entry) {
  Demand demand{};
  AddDemand(device, demand);
  if (!HasRoom(demand, Tier::kHost)) return;
  MakeRoom(demand, Tier::kHost);
  PrefixIndex& host = index(device.kind(), Tier::kHost);
  const int32_t copy = host.Insert(device.KeyOf(entry), -1, [&](size_t slot) {
    const PageId from = device.PagesOf(entry)[slot];
    if (from < 0) return -1;
    const PageId to = host.slots()[slot].pool->Allocate();
    Offload(host.slots()[slot].group, from, to);
    return to;
  });
  host.CopyTerms(copy, device, entry);
  host.Unhold(copy, device.IdleTimeOf(entry));
  Log(true, Tier::kHost, {device.kind(), device.KeyOf(entry)});
}

int32_t PrefixCache::Load(EntryKind kind, int32_t host_entry, int32_t parent,
                          const EntryUser& user) {
  PrefixIndex& host = index(kind, Tier::kHost);
  const Entry entry{kind, host.KeyOf(host_entry)};
  const int32_t loaded = Insert(entry, parent, &user, [&](size_t slot) {
    const PageId from = host.PagesOf(host_entry)[slot];
    if (from < 0) return -1;
    const int group = host.slots()[slot].group;
    const PageId to = groups[group].device.Allocate();
    Onload(group, to, from);
    return to;
  });
  host.Unhold(host_entry);
  Forget(entry, Tier::kHost);
  return loaded;
}

bool PrefixCache::BlameEviction(const Entry& entry) {
  const std::optional<int> group =
      evicted_[static_cast<size_t>(entry.kind)].GroupThatEvicted(entry.key);
  if (group.has_value()) ++groups[*group].hits_cut_short;
  return group.has_value();
}

void PrefixCache::Prepare(const Terms& terms) {
  for (PrefixIndex& entries : indices_) entries.Prepare(terms);
}

void PrefixCache::PrepareLike(const PrefixCache& other) {
  for (size_t index = 0; index < indices_.size(); ++index)
    indices_[index].PrepareLike(other.indices_[index]);
}

void PrefixCache::Claim(EntryKind kind, int32_t entry, const EntryUser& user) {
  PrefixIndex& device = index(kind);
  if (kind == EntryKind::kBlock && events.is_detailed() && !device.IsClaimed(entry))
    Log(true, Tier::kDevice, {kind, device.KeyOf(entry)}, &user);
  device.Claim(entry, user.ids.terms());
}

void PrefixCache::SetTime(int64_t time) {
  for (PrefixIndex& entries : indices_) {
    entries.SetTime(time);
    for (int32_t entry = entries.NextExpired(); entry >= 0; entry = entries.NextExpired()) {
      entries.Withdraw(entry);
      Erase(entries, entry);
      ++counters.expired_entries;
    }
  }
}

void PrefixCache::Forget(const Entry& entry, Tier tier) {
  PrefixIndex& entries = index(entry.kind, tier);
  const int32_t found = entries.Find(entry.key);
  if (found < 0 || entries.HoldsOf(found) > 0) return;
  entries.Withdraw(found);
  Erase(entries, found);
}

void PrefixCache::DropIdle() {
  const bool one_event =
      events.is_detailed() && std::ranges::all_of(indices_, [](const PrefixIndex& entries) {
        return entries.idle() == entries.size();
      });
  for (PrefixIndex& entries : indices_) {
    while (entries.idle() > 0) {
      const int32_t victim = entries.ChooseVictim();
      one_event ? entries.Erase(victim) : Erase(entries, victim);
    }
  }
  if (one_event) counters.dropped_events += events.AddCleared();
  for (EvictionLog& log : evicted_) log.Clear();
}

void PrefixCache::DropIdle(absl::FunctionRef<bool(Owner)> matches) {
  for (PrefixIndex& entries : indices_) {
    for (int32_t entry = 0; entry < entries.capacity(); ++entry) {
      if (entries.Exists(entry) && (!entries.IsClaimed(entry) || matches(entries.OwnerOf(entry))))
        Forget({entries.kind(), entries.KeyOf(entry)}, entries.tier());
    }
  }
}

void PrefixCache::TakeOver(PrefixCache& other) {
  for (size_t group = 0; group < groups.size(); ++group) {
    groups[group].device.TakeOver(other.groups[group].device);
    groups[group].host.TakeOver(other.groups[group].host);
    groups[group].hits_cut_short = other.groups[group].hits_cut_short;
  }
  for (size_t index = 0; index < indices_.size(); ++index) {
    indices_[index].TakeOver(other.indices_[index]);
  }
  eviction_age = other.eviction_age;
  counters = other.counters;
  counters.dropped_events += events.TakeOver(other.events);
}

void PrefixCache::Erase(PrefixIndex& index, int32_t entry) {
  Log(false, index.tier(), {index.kind(), index.KeyOf(entry)});
  index.Erase(entry);
}

void PrefixCache::Log(bool stored, Tier tier, const Entry& entry, const EntryUser* user) {
  counters.dropped_events += events.Add(stored, tier, entry, user);
}

void PrefixCache::BeginTransfers() {
  if (transfers.ticket == 0) return;
  transfers.ticket = 0;
  for (Transfers::Group& moves : transfers.groups) {
    for (auto* list : {&moves.offloads, &moves.exports, &moves.onloads, &moves.imports}) {
      list->clear();
    }
  }
}

void PrefixCache::AddMove(std::vector<Transfers::Move> Transfers::Group::* list, int group,
                          Transfers::Move move, Tier tier) {
  if (transfers.ticket == 0) transfers.ticket = ++last_ticket_;
  if (tier == Tier::kDevice) groups[group].device.Stamp(move.device, transfers.ticket);
  (transfers.groups[group].*list).push_back(move);
}

void PrefixCache::Offload(int group, PageId device, PageId host) {
  // One call can offload to a host page, evict that copy, and offload to the same page again. Two
  // copies to one page would race, so the later one replaces the earlier.
  std::vector<Transfers::Move>& offloads = transfers.groups[group].offloads;
  int32_t& place = groups[group].offload_places[host];
  if (place < std::ssize(offloads) && offloads[place].far == host) {
    offloads[place].device = device;
    return groups[group].device.Stamp(device, transfers.ticket);
  }
  place = static_cast<int32_t>(offloads.size());
  AddMove(&Transfers::Group::offloads, group, {device, host});
  ++counters.offloaded_pages;
}

void PrefixCache::Onload(int group, PageId device, PageId host) {
  AddMove(&Transfers::Group::onloads, group, {device, host});
  ++counters.onloaded_pages;
}

}  // namespace kvcache::internal
