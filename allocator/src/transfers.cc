// The calls with which the caller moves pages off the device and back: Suspend, Resume, Export and
// Import. Transfers that come from evictions and hits are planned in prefix_cache.cc.

#include "state.h"

namespace kvcache {
namespace {

using internal::AllocatorState;
using internal::CatchNoMemory;
using internal::Demand;
using internal::PrefixCache;
using internal::PrefixIndex;
using internal::Sequence;
using MoveList = std::vector<Transfers::Move> Transfers::Group::*;

constexpr int64_t kMaxEntries = int64_t{1} << 20;

// Adds an entry's idle pages to `demand`. They count as available now, but holding the entry makes
// them live, so a check for room must allow for them.
void AddIdlePages(const PrefixIndex& index, int32_t entry, Demand& demand) {
  for (size_t place = 0; place < index.slots().size(); ++place) {
    const PrefixIndex::Slot& slot = index.slots()[place];
    const PageId page = index.PagesOf(entry)[place];
    if (page >= 0 && (*slot.pool)[page].live == 0) ++demand[slot.group];
  }
}

// Counts the pages in a sequence's tables, leaving out those of its first `blocks` blocks.
Demand PagesOf(const AllocatorState& state, const Sequence& sequence, int64_t blocks) {
  Demand demand{};
  for (size_t index = 0; index < sequence.tables.size(); ++index) {
    const internal::Group& group = state.cache.groups[index];
    demand[index] =
        std::ranges::count_if(sequence.tables[index].pages, [](PageId page) { return page >= 0; }) -
        (group.keeps_all() ? blocks * group.entry_pages : 0);
  }
  return demand;
}

// Checks the entries of an Export or an Import, and reserves room for their moves in `list`.
absl::Status PrepareMoves(PrefixCache& cache, std::span<const Entry> entries, MoveList list) {
  KVCACHE_RETURN_IF_ERROR(internal::CheckRange("entries", std::ssize(entries), 0, kMaxEntries));
  for (const Entry& entry : entries) {
    if (entry.kind > EntryKind::kCheckpoint || !cache.Has(entry.kind)) {
      return internal::Invalid("entries: got one of a kind that this model does not have");
    }
  }
  for (size_t group = 0; group < cache.groups.size(); ++group) {
    const int64_t pages = std::ssize(entries) * cache.groups[group].entry_pages;
    KVCACHE_RETURN_IF_ERROR(internal::CheckRange("the entries' pages", pages, 0, INT32_MAX));
    internal::MakeCapacity(cache.transfers.groups[group].*list, pages);
  }
  return absl::OkStatus();
}

void AddMove(PrefixCache& cache, MoveList list, size_t entry, const PrefixIndex::Slot& slot,
             PageId page, Tier tier = Tier::kDevice) {
  const int64_t pages = cache.groups[slot.group].entry_pages;
  cache.AddMove(list, slot.group, {page, static_cast<int32_t>(entry * pages + pages - slot.back)},
                tier);
}

}  // namespace

absl::Status PageAllocator::Suspend(SequenceId id) {
  return CatchNoMemory([&]() -> absl::Status {
    PrefixCache& cache = state_->cache;
    KVCACHE_RETURN_IF_ERROR(state_->CheckAtRest(id));
    if (!cache.has_host()) return internal::Invalid("host_pages: got none, and Suspend needs some");
    Sequence& sequence = (*state_)[id];
    const Demand demand = PagesOf(*state_, sequence, 0);
    KVCACHE_RETURN_IF_ERROR(cache.CheckRoom(demand, Tier::kHost));

    cache.BeginTransfers();
    cache.MakeRoom(demand, Tier::kHost);
    for (int index = 0; index < std::ssize(cache.groups); ++index) {
      internal::Group& group = cache.groups[index];
      for (PageId& page : sequence.tables[index].pages) {
        if (page < 0) continue;
        const PageId device = std::exchange(page, group.host.Allocate());
        cache.Offload(index, device, page);
        group.device.Unuse(device);
      }
    }
    state_->UnholdCheckpoint(sequence);
    cache.index(EntryKind::kBlock).Unhold(sequence.blocks);
    sequence.blocks.clear();
    sequence.passing = 0;
    sequence.suspended = true;
    ++state_->suspended_sequences;
    return absl::OkStatus();
  });
}

absl::Status PageAllocator::Resume(SequenceId id) {
  return CatchNoMemory([&]() -> absl::Status {
    PrefixCache& cache = state_->cache;
    KVCACHE_RETURN_IF_ERROR(state_->Check(id));
    Sequence& sequence = (*state_)[id];
    if (!sequence.suspended) {
      return internal::Invalid("sequence: got ", static_cast<uint64_t>(id),
                               ", needs a suspended one");
    }
    // Leading blocks that are still cached on the device need no copy. An outdated sequence shares
    // none, because they may have been computed with other weights.
    PrefixIndex& blocks = cache.index(EntryKind::kBlock);
    const std::span<const PrefixKey> keys = sequence.ids.keys();
    const int64_t most = std::min(state_->block_tokens.Floor(sequence.committed), std::ssize(keys));
    int64_t kept = 0;
    while (!sequence.outdated && kept < most && blocks.Find(keys[kept]) >= 0) ++kept;
    const Demand demand = PagesOf(*state_, sequence, kept);
    Demand with_holds = demand;
    for (int64_t block = 0; block < kept; ++block)
      AddIdlePages(blocks, blocks.Find(keys[block]), with_holds);
    KVCACHE_RETURN_IF_ERROR(cache.CheckRoom(with_holds, Tier::kDevice));

    cache.BeginTransfers();
    for (int64_t block = 0; block < kept; ++block) {
      sequence.blocks.push_back(blocks.Find(keys[block]));
      blocks.Hold(sequence.blocks.back());
      cache.Claim(EntryKind::kBlock, sequence.blocks.back(), {sequence.ids, block});
    }
    cache.MakeRoom(demand, Tier::kDevice);
    for (int index = 0; index < std::ssize(cache.groups); ++index) {
      internal::Group& group = cache.groups[index];
      std::vector<PageId>& pages = sequence.tables[index].pages;
      const int64_t shared = group.keeps_all() ? kept * group.entry_pages : 0;
      for (int64_t entry = 0; entry < std::ssize(pages); ++entry) {
        if (pages[entry] < 0) continue;
        const PageId host =
            std::exchange(pages[entry], entry < shared ? -1 : group.device.Allocate());
        if (entry >= shared) cache.Onload(index, pages[entry], host);
        group.host.Unuse(host);
      }
      sequence.tables[index].changed = 0;
      sequence.tables[index].own_until = -1;
    }
    sequence.loads = cache.transfers.ticket;
    for (int64_t block = 0; block < kept; ++block) {
      state_->Attach(sequence, EntryKind::kBlock, sequence.blocks[block],
                     (block + 1) * block_tokens());
    }
    sequence.suspended = false;
    --state_->suspended_sequences;
    state_->Publish(sequence);
    return absl::OkStatus();
  });
}

absl::Status PageAllocator::Export(std::span<const Entry> entries) {
  return internal::ExportFrom(*this, Tier::kDevice, entries);
}

absl::Status internal::ExportFrom(PageAllocator& allocator, Tier tier,
                                  std::span<const Entry> entries) {
  return CatchNoMemory([&]() -> absl::Status {
    PrefixCache& cache = allocator.state_->cache;
    KVCACHE_RETURN_IF_ERROR(PrepareMoves(cache, entries, &Transfers::Group::exports));
    for (size_t i = 0; i < entries.size(); ++i) {
      if (cache.Find(entries[i]) == tier) continue;
      return internal::Error(absl::StatusCode::kNotFound, "entries: got one at index ", i,
                             " that is not on the ", tier == Tier::kHost ? "host" : "device");
    }
    cache.BeginTransfers();
    for (size_t i = 0; i < entries.size(); ++i) {
      const PrefixIndex& index = cache.index(entries[i].kind, tier);
      const std::span<const PageId> pages = index.PagesOf(index.Find(entries[i].key));
      for (size_t place = 0; place < pages.size(); ++place) {
        // A checkpoint of a short prefix lacks some of its window's pages. Export the entry's next
        // page in their place: those bytes are never read, but must not be the buffer's old
        // contents.
        size_t present = place;
        while (pages[present] < 0) ++present;
        AddMove(cache, &Transfers::Group::exports, i, index.slots()[place], pages[present], tier);
      }
    }
    return absl::OkStatus();
  });
}

absl::Status PageAllocator::Import(std::span<const Entry> entries) {
  return CatchNoMemory([&]() -> absl::Status {
    PrefixCache& cache = state_->cache;
    KVCACHE_RETURN_IF_ERROR(PrepareMoves(cache, entries, &Transfers::Group::imports));
    // Entries that the device already has are held during the call, so that making room for the
    // rest of their prefix does not evict them. There is one list for each kind of entry.
    std::array<std::vector<int32_t>, 2> held;
    for (std::vector<int32_t>& list : held) list.reserve(entries.size());
    Demand demand{};
    Demand with_holds{};
    for (const Entry& entry : entries) {
      const PrefixIndex& index = cache.index(entry.kind);
      if (const int32_t found = index.Find(entry.key); found >= 0) {
        AddIdlePages(index, found, with_holds);
      } else {
        cache.AddDemand(index, demand);
        cache.AddDemand(index, with_holds);
      }
    }
    KVCACHE_RETURN_IF_ERROR(cache.CheckRoom(with_holds, Tier::kDevice));

    cache.BeginTransfers();
    for (const Entry& entry : entries) {
      PrefixIndex& index = cache.index(entry.kind);
      const int32_t found = index.Find(entry.key);
      if (found >= 0) index.Hold(found);
      held[static_cast<size_t>(entry.kind)].push_back(found);
    }
    cache.MakeRoom(demand, Tier::kDevice);
    std::array<size_t, 2> next{};
    for (size_t i = 0; i < entries.size(); ++i) {
      const auto kind = static_cast<size_t>(entries[i].kind);
      const size_t at = next[kind]++;
      const PrefixIndex& index = cache.index(entries[i].kind);
      if (index.Find(entries[i].key) >= 0) continue;
      held[kind][at] =
          cache.Insert(entries[i], at > 0 ? held[kind][at - 1] : -1, nullptr, [&](size_t place) {
            const PageId page = index.slots()[place].pool->Allocate();
            AddMove(cache, &Transfers::Group::imports, i, index.slots()[place], page);
            return page;
          });
    }
    for (size_t kind = 0; kind < held.size(); ++kind)
      cache.index(static_cast<EntryKind>(kind)).Unhold(held[kind]);
    return absl::OkStatus();
  });
}

}  // namespace kvcache
