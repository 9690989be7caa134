#include "snapshots.h"

namespace kvcache::internal {
namespace {

// The length of the member's first new snapshot. A step leaves one at every length from there to
// its end, because the commit may keep any of those lengths.
int32_t FirstSnapshotOf(const OpenStep::Member& member) {
  return std::max(member.sure, member.start + 1);
}

int32_t NewSnapshotsOf(const OpenStep::Member& member) {
  return member.end + 1 - FirstSnapshotOf(member);
}

// Whether the snapshot at `length` may still become a checkpoint, once its token ids are known.
bool AwaitsPublishing(const AllocatorState& state, const Sequence& sequence, int64_t length) {
  const int64_t blocks = state.block_tokens.Floor(length);
  return blocks * state.block_tokens.value() == length && sequence.MayPublish() &&
         blocks > std::ssize(sequence.blocks) &&
         blocks >= state.block_tokens.Floor(sequence.committed);
}

bool IsOutdated(const AllocatorState& state, const Sequence& sequence, size_t snapshot,
                int64_t length) {
  const int32_t taken_at = sequence.snapshots[snapshot];
  return taken_at < length && !AwaitsPublishing(state, sequence, taken_at);
}

// Whether the step may write over the sequence's latest snapshot. It may only if nothing else can
// need that state: no fork or checkpoint, and no commit that rejects every new token.
bool MayOverwrite(const AllocatorState& state, const Sequence& sequence,
                  const OpenStep::Member& member) {
  if (!state.in_place || member.start == 0 || member.sure == member.start ||
      AwaitsPublishing(state, sequence, member.start)) {
    return false;
  }
  return std::ranges::none_of(state.state_groups, [&](int group) {
    return state.cache.groups[group].device.IsShared(sequence.tables[group].pages.back());
  });
}

// TakeSnapshots for one member in one group. An in-place kernel reads the slot that it writes, so a
// state that must survive is first copied into the new slot.
void TakeInGroup(AllocatorState& state, const OpenStep::Member& member, int index) {
  PagePool& pool = state.cache.groups[index].device;
  StepPlan::Group& planned = state.plan.groups[index];
  std::vector<PageId>& pages = state.sequences[member.sequence].tables[index].pages;
  const int32_t count = NewSnapshotsOf(member);
  PageId read = member.start > 0 ? pages.back() : -1;
  for (int32_t taken = member.overwrites ? 1 : 0; taken < count; ++taken)
    pages.push_back(pool.Allocate());
  const std::span<const PageId> written = std::span(pages).last(count);
  for (const PageId page : written)
    state.plan.after = std::max(state.plan.after, pool[page].ticket);
  if (count > 0 && read < 0) {
    planned.clears.push_back(read = written[0]);
  } else if (count > 0 && state.in_place && !member.overwrites) {
    state.plan.after = std::max(state.plan.after, pool[read].ticket);
    planned.copy_from.push_back(read);
    planned.copy_to.push_back(read = written[0]);
    ++state.cache.counters.copied_pages;
  }
  planned.reads.push_back(read);
  planned.tables.push_back({written.data(), 0, count, 0, count, FirstSnapshotOf(member) - 1});
}

}  // namespace

PageId SnapshotAt(const Sequence& sequence, int group, int64_t length) {
  const auto found = std::ranges::find(sequence.snapshots, length);
  if (found == sequence.snapshots.end()) return -1;
  return sequence.tables[group].pages[found - sequence.snapshots.begin()];
}

void PrepareSnapshots(AllocatorState& state, OpenStep& step, Demand& demand, Demand& outdated) {
  for (OpenStep::Member& member : step.members) {
    if (member.end == member.start) continue;
    Sequence& sequence = state.sequences[member.sequence];
    member.overwrites = MayOverwrite(state, sequence, member);
    const size_t held = sequence.snapshots.size();
    const int32_t added = NewSnapshotsOf(member) - (member.overwrites ? 1 : 0);
    MakeCapacity(sequence.snapshots, held + added);
    for (const int group : state.state_groups) {
      std::vector<PageId>& pages = sequence.tables[group].pages;
      MakeCapacity(pages, held + added);
      demand[group] += added;
      for (size_t snapshot = 0; snapshot < held; ++snapshot) {
        if (IsOutdated(state, sequence, snapshot, sequence.committed) &&
            state.cache.groups[group].device[pages[snapshot]].live == 1) {
          ++outdated[group];
        }
      }
    }
  }
  for (const int group : state.state_groups)
    MakeCapacity(state.plan.groups[group].reads, step.members.size());
}

void DropOutdatedSnapshots(AllocatorState& state, const OpenStep& step) {
  for (const OpenStep::Member& member : step.members) {
    Sequence& sequence = state.sequences[member.sequence];
    if (member.end > member.start) DropSnapshotsBefore(state, sequence, sequence.committed);
  }
}

void TakeSnapshots(AllocatorState& state, const OpenStep& step) {
  for (const int group : state.state_groups) {
    StepPlan::Group& planned = state.plan.groups[group];
    planned.tables.clear();
    for (auto* list : {&planned.reads, &planned.clears, &planned.copy_from, &planned.copy_to})
      list->clear();
    for (const OpenStep::Member& member : step.members) TakeInGroup(state, member, group);
  }
  for (const OpenStep::Member& member : step.members) {
    std::vector<int32_t>& snapshots = state.sequences[member.sequence].snapshots;
    if (member.overwrites) snapshots.pop_back();
    for (int64_t length = FirstSnapshotOf(member); length <= member.end; ++length)
      snapshots.push_back(static_cast<int32_t>(length));
  }
}

void DropSnapshotsBefore(AllocatorState& state, Sequence& sequence, int64_t length) {
  for (auto snapshot = std::ssize(sequence.snapshots); snapshot-- > 0;) {
    if (!IsOutdated(state, sequence, snapshot, length)) continue;
    for (const int group : state.state_groups) {
      std::vector<PageId>& pages = sequence.tables[group].pages;
      state.cache.groups[group].device.Unuse(pages[snapshot]);
      pages.erase(pages.begin() + snapshot);
    }
    sequence.snapshots.erase(sequence.snapshots.begin() + snapshot);
  }
}

}  // namespace kvcache::internal
