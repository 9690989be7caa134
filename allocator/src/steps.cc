// Reserve, commit and abort. snapshots.cc handles the pages of recurrent groups, and trees.cc the
// drafts that branch.
//
// Loops over a batch keep spans and sums in local variables. The compiler must assume that a store
// to a sequence may alias any field of the state, and would otherwise reload them for each member.

#include "snapshots.h"
#include "trees.h"

namespace kvcache {
namespace internal {
namespace {

using Member = OpenStep::Member;

// The first position that the step writes, `keep_first` rows aside.
inline int64_t FirstWritten(const Member& member, const Group& group) {
  return group.tail_only ? std::max<int64_t>(member.start, group.FirstNeeded(member.settled))
                         : member.start;
}

// The range of page-table elements that a step writes to. `end` is also the table's new size. A
// tail-only group skips `gap` elements right after its `keep_first` pages.
struct Written {
  int64_t begin;
  int64_t end;
  int64_t gap = 0;
};

inline Written WrittenBy(const Member& member, const Group& group) {
  const int64_t first_row = group.ratio.Floor(FirstWritten(member, group));
  const int64_t end = group.PagesFor(member.end);
  if (member.start < group.keep_first && member.start < first_row) {
    return {group.rows_per_page.Floor(member.start), end,
            std::max<int64_t>(group.rows_per_page.Floor(first_row) - group.first_pages, 0)};
  }
  return {first_row < group.ratio.Floor(member.end) ? group.rows_per_page.Floor(first_row) : end,
          end};
}

// Builds the error for a Growth that ListMembers has refused, away from the hot loop.
[[gnu::cold]] absl::Status Explain(AllocatorState& state, const Growth& growth, int64_t most) {
  KVCACHE_RETURN_IF_ERROR(state.CheckOnDevice(growth.sequence));
  const Sequence& sequence = state[growth.sequence];
  const auto id = static_cast<uint64_t>(growth.sequence);
  if (sequence.last_batch == state.batches) {
    return Invalid("batch: got sequence ", id, " twice, needs each once");
  }
  if (sequence.open_drafts) {
    return Invalid("batch: got sequence ", id,
                   ", whose drafts are in an open step; needs that committed first");
  }
  if (growth.tokens < 0) return Invalid("tokens: got ", growth.tokens, ", needs 0 or more");
  if (growth.tokens > most - sequence.reserved) {
    return Invalid("tokens: got ", growth.tokens, " more for a sequence of ", sequence.reserved,
                   ", but max_sequence_tokens is ", most);
  }
  KVCACHE_RETURN_IF_ERROR(CheckRange("drafts", growth.drafts, 0, growth.tokens));
  return Invalid("drafts: got ", growth.drafts, ", needs at most ", PageAllocator::kMaxStateDrafts,
                 " with recurrent state");
}

// Lowers each member's `settled`, so that tail-only groups also write the rows for a checkpoint at
// the step's last block boundary. With `near_end`, they also write the rows for every checkpoint at
// the prompt's end.
void Settle(const AllocatorState& state, OpenStep& step, bool near_end) {
  for (Member& member : step.members) {
    const Sequence& sequence = state.sequences[member.sequence];
    const int64_t first = state.block_tokens.Floor(member.start) + 1;
    int64_t blocks = state.block_tokens.Floor(member.sure);
    if (blocks < first || sequence.ids.length() == 0) continue;
    if (near_end && blocks <= sequence.prompt_end)
      blocks = std::clamp<int64_t>(sequence.prompt_near, first, blocks);
    member.settled = static_cast<int32_t>(blocks * state.block_tokens.value());
  }
}

// Checks the batch, and lists its members in the ring's next step, without opening that step.
// `most` is the longest that a sequence may become.
absl::Status ListMembers(AllocatorState& state, std::span<const Growth> batch, int64_t most) {
  if (state.next_step - state.oldest_step == PageAllocator::kMaxOpenSteps) {
    return Invalid("batch: got one more with ", PageAllocator::kMaxOpenSteps,
                   " steps open; each needs committing or aborting");
  }
  OpenStep& step = state.StepAt(state.next_step);
  most = std::clamp<int64_t>(most, 0, PageAllocator::kMaxLength);
  const uint64_t this_batch = ++state.batches;
  step.members.resize(batch.size());
  Member* next = step.members.data();
  const int64_t most_drafts = state.has_state ? PageAllocator::kMaxStateDrafts : INT64_MAX;
  for (const Growth& growth : batch) {
    if (!state.IsValid(growth.sequence)) return Explain(state, growth, most);
    Sequence& sequence = state[growth.sequence];
    if (sequence.suspended || sequence.open_drafts || sequence.last_batch == this_batch ||
        growth.drafts < 0 || growth.drafts > std::min(growth.tokens, most_drafts) ||
        growth.tokens > most - sequence.reserved) {
      return Explain(state, growth, most);
    }
    sequence.last_batch = this_batch;
    const auto end = static_cast<int32_t>(sequence.reserved + growth.tokens);
    const auto sure = static_cast<int32_t>(end - growth.drafts);
    *next++ = {state.IndexOf(growth.sequence), sequence.reserved, end, sure, sure};
  }
  return absl::OkStatus();
}

// Counts the new pages that the step needs in each group of rows, copy-on-write included. It also
// reserves the tables' capacity, unless the step is already too large to succeed.
Demand RowDemand(AllocatorState& state, const OpenStep& step) {
  Demand demand{};
  for (const int index : state.row_groups) {
    const Group& group = state.cache.groups[index];
    int64_t needed = 0;
    for (const Member& member : step.members) {
      Table& table = state.sequences[member.sequence].tables[index];
      if (member.end <= table.own_until) continue;
      std::vector<PageId>& pages = table.pages;
      const Written written = WrittenBy(member, group);
      needed += written.end - written.begin - written.gap;
      if (written.begin < std::ssize(pages)) {
        const PageId page = pages[written.begin];
        if (page >= 0 && !group.device.IsShared(page)) --needed;
      }
      if (needed <= group.device.available()) MakeCapacity(pages, written.end);
    }
    demand[index] = needed;
  }
  return demand;
}

// Sets `demand` to the pages that the step will allocate. Returns the pages that must be available
// now: `demand`, less the outdated snapshots that the step drops before it allocates.
Demand NetDemand(AllocatorState& state, OpenStep& step, Demand& demand) {
  if (state.cache.Has(EntryKind::kCheckpoint)) Settle(state, step, state.has_tails);
  demand = RowDemand(state, step);
  // If pages are short, give up the extra checkpoints at a prompt's end, and not the whole step.
  if (state.has_tails && !state.cache.HasRoom(demand, Tier::kDevice)) {
    Settle(state, step, false);
    demand = RowDemand(state, step);
  }
  Demand outdated{};
  if (state.has_state) PrepareSnapshots(state, step, demand, outdated);
  Demand net = demand;
  for (const int group : state.state_groups) net[group] -= outdated[group];
  return net;
}

// Checks that enough pages are available, and reserves the memory of the step and its plan, so that
// taking the pages cannot fail.
absl::Status Prepare(AllocatorState& state, OpenStep& step, Demand& demand) {
  KVCACHE_RETURN_IF_ERROR(state.cache.CheckRoom(NetDemand(state, step, demand), Tier::kDevice));
  const size_t groups = state.cache.groups.size();
  const size_t count = step.members.size();
  MakeCapacity(step.replaced, count * groups);
  MakeCapacity(state.plan.sequences, count);
  for (size_t index = 0; index < groups; ++index) {
    StepPlan::Group& planned = state.plan.groups[index];
    MakeCapacity(planned.tables, count);
    MakeCapacity(planned.clears, demand[index]);
    MakeCapacity(planned.copy_from, count);
    MakeCapacity(planned.copy_to, count);
  }
  return absl::OkStatus();
}

// Gives each table element that the member writes an unshared page: a cleared one where there was
// none, and a copy where the page was shared. Not inlined, to leave the registers to Grow's loop.
[[gnu::noinline]] void TakePages(AllocatorState& state, OpenStep& step, const Member& member,
                                 int index) {
  Group& group = state.cache.groups[index];
  StepPlan::Group& planned = state.plan.groups[index];
  Table& table = state.sequences[member.sequence].tables[index];
  const Written written = WrittenBy(member, group);
  const auto old_size = static_cast<int32_t>(table.pages.size());
  table.changed = std::min(table.changed, old_size);
  table.pages.resize(written.end, -1);
  for (auto entry = static_cast<int32_t>(written.begin); entry < written.end; ++entry) {
    if (entry == group.first_pages) entry += static_cast<int32_t>(written.gap);
    const PageId old = table.pages[entry];
    if (old >= 0) {
      state.plan.after = std::max(state.plan.after, group.device[old].ticket);
      if (!group.device.IsShared(old)) continue;
    }
    const PageId page = table.pages[entry] = group.device.Allocate();
    state.plan.after = std::max(state.plan.after, group.device[page].ticket);
    table.changed = std::min(table.changed, entry);
    if (entry < old_size) step.replaced.push_back({member.sequence, index, entry, old});
    if (old < 0) {
      planned.clears.push_back(page);
    } else {
      planned.copy_from.push_back(old);
      planned.copy_to.push_back(page);
    }
  }
  if (written.begin < written.end) {
    table.own_until = static_cast<int32_t>(
        std::min(written.end * group.page_tokens.value(), PageAllocator::kMaxLength));
  }
}

// Extends every member's table in one group of rows, and writes that group's part of the plan. Not
// inlined, so that its loop does not compete for registers with Open.
[[gnu::noinline]] void Grow(AllocatorState& state, OpenStep& step, int index) {
  const Group& group = state.cache.groups[index];
  StepPlan::Group& planned = state.plan.groups[index];
  planned.tables.resize(step.members.size());
  planned.clears.clear();
  planned.copy_from.clear();
  planned.copy_to.clear();
  StepPlan::Table* next = planned.tables.data();
  const std::span<Sequence> sequences = state.sequences;
  const Divisor ratio = group.ratio;
  for (const Member& member : step.members) {
    Table& table = sequences[member.sequence].tables[index];
    if (member.end > table.own_until) TakePages(state, step, member, index);
    const auto end = static_cast<int32_t>(table.pages.size());
    *next++ = {table.pages.data(),
               table.first,
               end,
               std::max(table.first, std::exchange(table.changed, end)),
               static_cast<int32_t>(ratio.Floor(member.end)),
               static_cast<int32_t>(FirstWritten(member, group))};
  }
  state.cache.counters.copied_pages += std::ssize(planned.copy_to);
}

// Marks the members as being in an open step, and lists them in the plan.
void Join(AllocatorState& state, const OpenStep& step, std::span<const Growth> batch) {
  state.plan.sequences.resize(batch.size());
  const std::span<Sequence> sequences = state.sequences;
  const std::span<const Member> members = step.members;
  const std::span<StepPlan::Sequence> planned = state.plan.sequences;
  int64_t tokens = 0;
  Ticket loads = 0;
  for (size_t i = 0; i < batch.size(); ++i) {
    const Member& member = members[i];
    Sequence& sequence = sequences[member.sequence];
    sequence.reserved = member.end;
    ++sequence.open_steps;
    sequence.open_drafts = member.sure < member.end;
    planned[i] = {batch[i].sequence, static_cast<int32_t>(member.sequence), member.start,
                  member.end, member.end - member.settled};
    tokens += batch[i].tokens;
    loads = std::max(loads, sequence.loads);
  }
  state.plan.tokens = tokens;
  state.plan.loads = loads;
}

absl::Status CheckAccepted(const OpenStep& step, std::span<const int64_t> accepted) {
  if (!accepted.empty() && accepted.size() != step.members.size()) {
    return Invalid("accepted: got ", accepted.size(), " counts, needs one for each of ",
                   step.members.size(), " sequences");
  }
  for (size_t i = 0; i < accepted.size(); ++i) {
    const Member& member = step.members[i];
    KVCACHE_RETURN_IF_ERROR(
        CheckRange("accepted", accepted[i], member.sure - member.start, member.end - member.start));
  }
  return step.tree_mask.empty() ? absl::OkStatus() : RefuseBranches(step, accepted);
}

// Rows that a tail-only group skipped leave a gap. A window cannot span one, so `valid_from` moves
// past it.
void NoteGaps(const AllocatorState& state, Sequence& sequence, const Member& member) {
  for (size_t index = 0; index < sequence.tables.size(); ++index) {
    const Group& group = state.cache.groups[index];
    if (!group.tail_only) continue;
    if (const int64_t first = group.FirstNeeded(member.settled); first > member.start) {
      sequence.tables[index].valid_from = static_cast<int32_t>(first);
    }
  }
}

// Advances each sliding window to `length`, and drops the pages that it leaves behind.
void Slide(AllocatorState& state, Sequence& sequence, int64_t length) {
  for (size_t index = 0; index < sequence.tables.size(); ++index) {
    Group& group = state.cache.groups[index];
    if (!group.slides()) continue;
    Table& table = sequence.tables[index];
    for (const int64_t first = group.page_tokens.Floor(group.FirstNeeded(length));
         table.first < first;) {
      const int32_t left = table.first++;
      if (left < group.first_pages) continue;
      group.device.Unuse(std::exchange(table.pages[left], -1));
      table.valid_from =
          std::max(table.valid_from, static_cast<int32_t>(table.first * group.page_tokens.value()));
    }
  }
}

// Takes a member out of a step that has ended. A released sequence goes with its last open step.
void Leave(AllocatorState& state, Sequence& sequence, const Member& member) {
  if (member.sure < member.end) sequence.open_drafts = false;
  if (--sequence.open_steps == 0 && !sequence.IsLive()) state.Destroy(member.sequence);
}

// Undoes the newest open step: Abort with `may_have_run`, and Cancel without.
absl::Status Undo(AllocatorState& state, StepId id, bool may_have_run) {
  KVCACHE_RETURN_IF_ERROR(state.CheckStep(id, false));
  const OpenStep& step = state.StepAt(state.next_step - 1);
  if (may_have_run && std::ranges::any_of(step.members, [&](const Member& member) {
        return member.overwrites && state.sequences[member.sequence].IsLive();
      })) {
    return OutOfRange("step: got ", static_cast<uint64_t>(id),
                      ", which overwrites recurrent state in place, and that cannot go back; needs "
                      "committing, its sequences released first, or cancelling if it never ran");
  }
  --state.next_step;
  for (const OpenStep::Replaced& old : step.replaced) {
    Table& table = state.sequences[old.sequence].tables[old.group];
    state.cache.groups[old.group].device.Unuse(std::exchange(table.pages[old.entry], old.page));
    table.changed = std::min(table.changed, old.entry);
  }
  for (size_t i = step.members.size(); i-- > 0;) {
    const Member& member = step.members[i];
    Sequence& sequence = state.sequences[member.sequence];
    if (member.overwrites) {
      std::ranges::replace(sequence.snapshots, member.sure, member.start);
      // The slot's state may be overwritten. An older open step still refers to the slot, so drop
      // the ids that would let its commit publish that state as a checkpoint.
      if (may_have_run) sequence.ids.Truncate(sequence.committed);
    }
    state.Shorten(sequence, member.start);
    Leave(state, sequence, member);
  }
  ++state.cache.counters.aborted_steps;
  return absl::OkStatus();
}

// Reserve and ReserveTrees. If `parents` is null, every sequence's drafts form a chain.
absl::StatusOr<const StepPlan*> Open(AllocatorState& state, std::span<const Growth> batch,
                                     const std::span<const int32_t>* parents, int64_t most) {
  KVCACHE_RETURN_IF_ERROR(ListMembers(state, batch, most));
  OpenStep& step = state.StepAt(state.next_step);
  if (parents != nullptr) KVCACHE_RETURN_IF_ERROR(CheckParents(state, step, *parents));
  Demand demand{};
  KVCACHE_RETURN_IF_ERROR(Prepare(state, step, demand));
  step.tree_mask.clear();
  if (parents != nullptr) MakeTreeMask(step, *parents);
  state.plan.tree_mask = step.tree_mask;

  // Nothing below can fail.
  state.cache.BeginTransfers();
  if (state.has_state) DropOutdatedSnapshots(state, step);
  state.cache.MakeRoom(demand, Tier::kDevice);
  ++state.next_step;
  StepPlan& plan = state.plan;
  plan.id = step.id = StepId{++state.last_step_id};
  plan.after = 0;
  step.replaced.clear();
  for (const int group : state.row_groups) Grow(state, step, group);
  if (state.has_state) TakeSnapshots(state, step);
  Join(state, step, batch);
  return &plan;
}

}  // namespace

absl::Status AllocatorState::CheckStep(StepId id, bool oldest) {
  const uint64_t needed = oldest ? oldest_step : next_step - 1;
  for (uint64_t number = oldest_step; number < next_step; ++number) {
    if (StepAt(number).id != id) continue;
    if (number == needed) return absl::OkStatus();
    return Invalid("step: got ", static_cast<uint64_t>(id), ", needs the ",
                   oldest ? "oldest" : "newest", " open one, ",
                   static_cast<uint64_t>(StepAt(needed).id));
  }
  return Invalid("step: got ", static_cast<uint64_t>(id),
                 ", which has ended or never began; needs an open one");
}

void AllocatorState::Finish(std::span<const int64_t> accepted) {
  const OpenStep& step = StepAt(oldest_step);
  for (const OpenStep::Replaced& old : step.replaced)
    cache.groups[old.group].device.Unuse(old.page);
  const bool forgets = !std::ranges::all_of(cache.groups, &Group::keeps_all);
  auto count = accepted.begin();
  for (const OpenStep::Member& member : step.members) {
    Sequence& sequence = sequences[member.sequence];
    sequence.committed = member.end;
    if (count != accepted.end()) {
      sequence.committed = static_cast<int32_t>(member.start + *count++);
      if (sequence.committed < member.end) {
        Shorten(sequence, sequence.committed);
        sequence.ids.Truncate(sequence.committed);
      }
    }
    // Publish before sliding, so that checkpoints take their references before the windows drop the
    // pages. Windows slide only to `sure`, so a caller can commit drafts and truncate them later.
    const bool moved = forgets && member.end > member.start;
    if (moved) NoteGaps(*this, sequence, member);
    if (block_tokens.Floor(sequence.committed) > std::ssize(sequence.blocks)) {
      Publish(sequence);
    }
    if (moved) {
      UnholdCheckpoint(sequence);
      Slide(*this, sequence, member.sure);
      DropSnapshotsBefore(*this, sequence, member.sure);
    }
    Leave(*this, sequence, member);
  }
  ++oldest_step;
  ++cache.counters.committed_steps;
}

}  // namespace internal

using internal::CatchNoMemory;

absl::StatusOr<const StepPlan*> PageAllocator::Reserve(std::span<const Growth> batch,
                                                       int64_t max_sequence_tokens) {
  return CatchNoMemory(
      [&] { return internal::Open(*state_, batch, nullptr, max_sequence_tokens); });
}

absl::StatusOr<const StepPlan*> PageAllocator::ReserveTrees(std::span<const Growth> batch,
                                                            std::span<const int32_t> parents,
                                                            int64_t max_sequence_tokens) {
  return CatchNoMemory(
      [&] { return internal::Open(*state_, batch, &parents, max_sequence_tokens); });
}

absl::StatusOr<std::vector<PageNeed>> PageAllocator::DryRun(std::span<const Growth> batch,
                                                            int64_t max_sequence_tokens) {
  return CatchNoMemory([&]() -> absl::StatusOr<std::vector<PageNeed>> {
    internal::AllocatorState& state = *state_;
    KVCACHE_RETURN_IF_ERROR(internal::ListMembers(state, batch, max_sequence_tokens));
    internal::Demand demand{};
    const internal::Demand net = internal::NetDemand(state, state.StepAt(state.next_step), demand);
    std::vector<PageNeed> needs(state.cache.groups.size());
    for (size_t group = 0; group < needs.size(); ++group) {
      needs[group] = {std::max<int64_t>(net[group], 0),
                      state.cache.ShortfallIn(group, net, Tier::kDevice)};
    }
    return needs;
  });
}

absl::Status PageAllocator::Commit(StepId id, std::span<const int64_t> accepted) {
  return CatchNoMemory([&]() -> absl::Status {
    KVCACHE_RETURN_IF_ERROR(state_->CheckStep(id, true));
    KVCACHE_RETURN_IF_ERROR(internal::CheckAccepted(state_->StepAt(state_->oldest_step), accepted));
    state_->Finish(accepted);
    return absl::OkStatus();
  });
}

absl::Status PageAllocator::Abort(StepId id) {
  return CatchNoMemory([&] { return internal::Undo(*state_, id, true); });
}

absl::Status PageAllocator::Cancel(StepId id) {
  return CatchNoMemory([&] { return internal::Undo(*state_, id, false); });
}

}  // namespace kvcache
