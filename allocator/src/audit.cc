// PageAllocator::Audit. It recounts every reference from the sequences, steps and entries, and
// compares the totals with the counts in the pools and indices.

#include <map>

#include "state.h"

#define ALLOCATOR_EXPECT(condition, ...)                                           \
  do {                                                                             \
    const bool is_so = (condition);                                                \
    if (!is_so) return Error(absl::StatusCode::kInternal, "audit: ", __VA_ARGS__); \
  } while (false)

namespace kvcache {
namespace internal {
namespace {

class Auditor {
 public:
  explicit Auditor(AllocatorState& state) : state_(state), cache_(state.cache) {
    for (const Group& group : cache_.groups) {
      for (const PagePool* pool : {&group.device, &group.host}) counts_[pool].resize(pool->size());
      if (group.is_recurrent()) counts_[&group.device][0].live = 1;
    }
    for (const PrefixIndex& index : cache_.indices()) holds_[&index].resize(index.capacity());
  }

  absl::Status Run() {
    std::vector<int> open(state_.sequences.size());
    for (uint64_t number = state_.oldest_step; number < state_.next_step; ++number) {
      const OpenStep& step = state_.StepAt(number);
      for (const OpenStep::Member& member : step.members) ++open[member.sequence];
      for (const OpenStep::Replaced& old : step.replaced) {
        if (old.page >= 0) ++counts_[&cache_.groups[old.group].device][old.page].live;
      }
    }
    int64_t live = 0;
    int64_t suspended = 0;
    for (size_t index = 0; index < open.size(); ++index) {
      const Sequence& sequence = state_.sequences[index];
      const bool valid = sequence.IsLive();
      ALLOCATOR_EXPECT(sequence.open_steps == open[index], "sequence ", index,
                       " miscounts its steps");
      ALLOCATOR_EXPECT(sequence.tables.empty() == (!valid && open[index] == 0), "sequence ", index,
                       " outlives its release");
      live += valid ? 1 : 0;
      suspended += sequence.suspended ? 1 : 0;
      if (!sequence.tables.empty()) KVCACHE_RETURN_IF_ERROR(CountSequence(index, sequence));
    }
    ALLOCATOR_EXPECT(live == state_.live_sequences && suspended == state_.suspended_sequences,
                     "sequences are miscounted");
    for (const PrefixIndex& index : cache_.indices()) KVCACHE_RETURN_IF_ERROR(CountEntries(index));
    for (size_t group = 0; group < cache_.groups.size(); ++group) {
      KVCACHE_RETURN_IF_ERROR(Compare(group, cache_.groups[group].device));
      KVCACHE_RETURN_IF_ERROR(Compare(group, cache_.groups[group].host));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status CountSnapshots(size_t number, const Sequence& sequence) {
    const std::vector<int32_t>& lengths = sequence.snapshots;
    ALLOCATOR_EXPECT(std::ranges::adjacent_find(lengths, std::greater_equal{}) == lengths.end() &&
                         (lengths.empty() || lengths.back() <= sequence.reserved),
                     "sequence ", number, " has snapshots out of order");
    for (const int index : state_.state_groups) {
      const std::vector<PageId>& pages = sequence.tables[index].pages;
      const Tier tier = sequence.suspended ? Tier::kHost : Tier::kDevice;
      auto& counts = counts_[&cache_.groups[index].pool(tier)];
      ALLOCATOR_EXPECT(pages.size() == lengths.size(), "sequence ", number,
                       " has a snapshot with no page");
      for (const PageId page : pages) {
        ALLOCATOR_EXPECT(page >= (sequence.suspended ? 0 : 1) && page < std::ssize(counts),
                         "sequence ", number, " has slot ", page, " in group ", index);
        ++counts[page].live;
      }
    }
    return absl::OkStatus();
  }

  absl::Status CountSequence(size_t number, const Sequence& sequence) {
    ALLOCATOR_EXPECT(sequence.open_steps > 0 ? sequence.committed <= sequence.reserved
                                             : sequence.committed == sequence.reserved,
                     "sequence ", number, " has tokens that no step reserved");
    ALLOCATOR_EXPECT((state_.in_place && sequence.open_steps > 0) ||
                         state_.Retains(sequence, sequence.committed),
                     "sequence ", number, " lost its window or its state");
    KVCACHE_RETURN_IF_ERROR(CountSnapshots(number, sequence));
    for (const int index : state_.row_groups) {
      Group& group = cache_.groups[index];
      const Table& table = sequence.tables[index];
      auto& counts = counts_[&group.pool(sequence.suspended ? Tier::kHost : Tier::kDevice)];
      ALLOCATOR_EXPECT(std::ssize(table.pages) == group.PagesFor(sequence.reserved), "sequence ",
                       number, " has a table of the wrong size");
      ALLOCATOR_EXPECT(sequence.suspended || table.own_until <= sequence.reserved ||
                           (table.pages.back() >= 0 && !group.device.IsShared(table.pages.back())),
                       "sequence ", number, " would write to a shared page");
      const int64_t needed_from = group.page_tokens.Floor(table.valid_from);
      const int64_t needed_to =
          table.valid_from < sequence.committed ? group.PagesFor(sequence.committed) : 0;
      for (int64_t entry = 0; entry < std::ssize(table.pages); ++entry) {
        const PageId page = table.pages[entry];
        const bool kept = entry < group.first_pages;
        ALLOCATOR_EXPECT(page >= 0 ? (kept || entry >= table.first) && page < std::ssize(counts)
                                   : !kept && (entry < needed_from || entry >= needed_to),
                         "sequence ", number, " has ", page, " at entry ", entry, " of group ",
                         index);
        if (page >= 0) ++counts[page].live;
      }
    }
    const int64_t ready =
        std::min(state_.block_tokens.Floor(sequence.committed), std::ssize(sequence.ids.keys()));
    ALLOCATOR_EXPECT(std::ssize(sequence.blocks) == (sequence.suspended ? 0 : ready), "sequence ",
                     number, " has published the wrong number of blocks");
    const PrefixIndex& blocks = cache_.index(EntryKind::kBlock);
    for (size_t block = 0; block < sequence.blocks.size(); ++block) {
      const int32_t entry = sequence.blocks[block];
      if (entry < 0) continue;
      ALLOCATOR_EXPECT(!sequence.outdated && blocks.KeyOf(entry) == sequence.ids.keys()[block],
                       "sequence ", number, " holds another's block");
      ALLOCATOR_EXPECT(
          blocks.IsClaimed(entry) && blocks.OwnerOf(entry) == sequence.ids.terms().owner,
          "sequence ", number, " holds a block with another owner");
      ++holds_[&blocks][entry];
    }
    if (sequence.checkpoint >= 0)
      ++holds_[&cache_.index(EntryKind::kCheckpoint)][sequence.checkpoint];
    return absl::OkStatus();
  }

  absl::Status CountEntries(const PrefixIndex& index) {
    int32_t size = 0;
    int32_t idle = 0;
    for (int32_t entry = 0; entry < index.capacity(); ++entry) {
      const int32_t holds = holds_[&index][entry];
      ALLOCATOR_EXPECT(index.HoldsOf(entry) == holds && (holds == 0 || index.Exists(entry)),
                       "entry ", entry, " miscounts its holds");
      if (!index.Exists(entry)) continue;
      ++size;
      idle += holds == 0 ? 1 : 0;
      ALLOCATOR_EXPECT(index.Find(index.KeyOf(entry)) == entry &&
                           cache_.Find({index.kind(), index.KeyOf(entry)}) == index.tier(),
                       "entry ", entry, " cannot be found, or is there twice");
      for (size_t place = 0; place < index.slots().size(); ++place) {
        const PageId page = index.PagesOf(entry)[place];
        if (page < 0) continue;
        PagePool::Page& count = counts_[index.slots()[place].pool][page];
        ++count.cached;
        count.live += holds > 0 ? 1 : 0;
      }
    }
    ALLOCATOR_EXPECT(size == index.size() && idle == index.idle(), "entries are miscounted");
    return absl::OkStatus();
  }

  absl::Status Compare(size_t group, const PagePool& pool) {
    std::vector<int> listed(pool.size());
    for (int32_t place = 0; place < pool.free(); ++place) ++listed[pool.FreeAt(place)];
    const std::vector<PagePool::Page>& counts = counts_[&pool];
    int32_t idle = 0;
    for (PageId page = 0; page < pool.size(); ++page) {
      const PagePool::Page& count = counts[page];
      ALLOCATOR_EXPECT(pool[page].live == count.live && pool[page].cached == count.cached, "page ",
                       page, " of group ", group, " miscounts its references");
      ALLOCATOR_EXPECT(listed[page] == (count.live + count.cached == 0 ? 1 : 0), "page ", page,
                       " of group ", group, " is lost, or free while in use");
      idle += count.live == 0 && count.cached > 0 ? 1 : 0;
    }
    ALLOCATOR_EXPECT(idle == pool.idle(), "group ", group, " miscounts its cached pages");
    return absl::OkStatus();
  }

  AllocatorState& state_;
  PrefixCache& cache_;
  std::map<const PagePool*, std::vector<PagePool::Page>> counts_;
  std::map<const PrefixIndex*, std::vector<int32_t>> holds_;
};

}  // namespace
}  // namespace internal

absl::Status PageAllocator::Audit() const {
  return internal::CatchNoMemory([&] { return internal::Auditor(*state_).Run(); });
}

}  // namespace kvcache
