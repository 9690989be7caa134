// Reserve, commit and abort.

#include "state.h"

namespace kvcache {
namespace internal {
namespace {

using Member = OpenStep::Member;

// The rows that a step writes in one group: from a position, on the table's entries [begin, end).
struct Written {
  int64_t position;
  int64_t begin;
  int64_t end;
  int64_t rows;  // That the sequence then has.
};

inline Written WrittenBy(const Member& member, const Group& group) {
  const int64_t position = group.tail_only
                               ? std::max<int64_t>(member.start, group.FirstNeeded(member.settled))
                               : member.start;
  const int64_t first_row = group.ratio.Floor(position);
  const int64_t rows = group.ratio.Floor(member.end);
  const int64_t end = group.rows_per_page.Ceil(rows);
  return {position, first_row < rows ? group.rows_per_page.Floor(first_row) : end, end, rows};
}

[[gnu::cold]] absl::Status Explain(AllocatorState& state, const Growth& growth) {
  ALLOCATOR_TRY(state.CheckOnDevice(growth.sequence));
  const Sequence& sequence = state[growth.sequence];
  const auto id = static_cast<uint64_t>(growth.sequence);
  if (sequence.last_batch == state.batches) {
    return BadArgument("batch: got sequence ", id, " twice, needs each once");
  }
  if (sequence.open_drafts) {
    return BadArgument("batch: got sequence ", id,
                       ", whose drafts are in an open step; needs that committed first");
  }
  ALLOCATOR_TRY(
      CheckRange("tokens", growth.tokens, 0, PageAllocator::kMaxLength - sequence.reserved));
  return CheckRange("drafts", growth.drafts, 0, growth.tokens);
}

absl::Status ListMembers(AllocatorState& state, std::span<const Growth> batch, OpenStep& step) {
  ++state.batches;
  step.members.resize(batch.size());
  const bool checkpoints = state.cache.Has(EntryKind::kCheckpoint);
  for (size_t i = 0; i < batch.size(); ++i) {
    const Growth& growth = batch[i];
    if (!state.IsValid(growth.sequence)) return Explain(state, growth);
    Sequence& sequence = state[growth.sequence];
    if (sequence.suspended || sequence.open_drafts || sequence.last_batch == state.batches ||
        growth.drafts < 0 || growth.drafts > growth.tokens ||
        growth.tokens > PageAllocator::kMaxLength - sequence.reserved) {
      return Explain(state, growth);
    }
    sequence.last_batch = state.batches;
    const auto end = static_cast<int32_t>(sequence.reserved + growth.tokens);
    const auto sure = static_cast<int32_t>(end - growth.drafts);
    Member& member =
        step.members[i] = {state.IndexOf(growth.sequence), sequence.reserved, end, sure, sure};
    if (!checkpoints) continue;
    const int64_t boundary = state.block_tokens.Floor(sure) * state.block_tokens.value();
    if (boundary > member.start && sequence.ids.length() > 0) {
      member.settled = static_cast<int32_t>(boundary);
    }
  }
  return absl::OkStatus();
}

// Checks that the pages are there, and allocates all the memory that Grow needs.
absl::Status Prepare(AllocatorState& state, OpenStep& step, Demand& demand) {
  const size_t groups = state.cache.groups.size();
  for (size_t index = 0; index < groups; ++index) {
    const Group& group = state.cache.groups[index];
    int64_t needed = 0;
    for (const Member& member : step.members) {
      std::vector<PageId>& pages = state.sequences[member.sequence].tables[index].pages;
      const Written written = WrittenBy(member, group);
      needed += written.end - written.begin;
      if (written.begin < std::ssize(pages)) {
        const PageId page = pages[written.begin];
        if (page >= 0 && !group.device.IsShared(page)) --needed;
      }
      if (needed <= group.device.available()) MakeCapacity(pages, written.end);
    }
    demand[index] = needed;
  }
  ALLOCATOR_TRY(state.cache.CheckRoom(demand, Tier::kDevice));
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

void Grow(AllocatorState& state, OpenStep& step, int index) {
  Group& group = state.cache.groups[index];
  StepPlan::Group& planned = state.plan.groups[index];
  planned.tables.resize(step.members.size());
  planned.clears.clear();
  planned.copy_from.clear();
  planned.copy_to.clear();
  Ticket after = state.plan.after;
  for (size_t i = 0; i < step.members.size(); ++i) {
    const Member& member = step.members[i];
    Table& table = state.sequences[member.sequence].tables[index];
    const Written written = WrittenBy(member, group);
    const int64_t old_size = std::ssize(table.pages);
    int64_t changed = std::min<int64_t>(table.changed, old_size);
    if (written.end > old_size) table.pages.resize(written.end, -1);
    for (int64_t entry = written.begin; entry < written.end; ++entry) {
      const PageId old = table.pages[entry];
      if (old >= 0) {
        after = std::max(after, group.device[old].ticket);
        if (!group.device.IsShared(old)) continue;
      }
      const PageId page = table.pages[entry] = group.device.Allocate();
      after = std::max(after, group.device[page].ticket);
      changed = std::min(changed, entry);
      if (entry < old_size) {
        step.replaced.push_back({member.sequence, index, static_cast<int32_t>(entry), old});
      }
      if (old < 0) {
        planned.clears.push_back(page);
      } else {
        planned.copy_from.push_back(old);
        planned.copy_to.push_back(page);
      }
    }
    table.changed = static_cast<int32_t>(written.end);
    planned.tables[i] = {table.pages.data(),
                         table.first,
                         table.changed,
                         std::max(table.first, static_cast<int32_t>(changed)),
                         static_cast<int32_t>(written.rows),
                         static_cast<int32_t>(written.position)};
  }
  state.plan.after = after;
  state.cache.counters.copied_pages += std::ssize(planned.copy_to);
}

absl::Status CheckStep(AllocatorState& state, StepId id, bool oldest) {
  const uint64_t needed = oldest ? state.oldest_step : state.next_step - 1;
  for (uint64_t number = state.oldest_step; number < state.next_step; ++number) {
    if (state.StepAt(number).id != id) continue;
    if (number == needed) return absl::OkStatus();
    return BadArgument("step: got ", static_cast<uint64_t>(id), ", needs the ",
                       oldest ? "oldest" : "newest", " open one, ",
                       static_cast<uint64_t>(state.StepAt(needed).id));
  }
  return BadArgument("step: got ", static_cast<uint64_t>(id),
                     ", which has ended or never began; needs an open one");
}

absl::Status CheckAccepted(const OpenStep& step, std::span<const int64_t> accepted) {
  if (!accepted.empty() && accepted.size() != step.members.size()) {
    return BadArgument("accepted: got ", accepted.size(), " counts, needs one for each of ",
                       step.members.size(), " sequences");
  }
  for (size_t i = 0; i < accepted.size(); ++i) {
    const Member& member = step.members[i];
    ALLOCATOR_TRY(
        CheckRange("accepted", accepted[i], member.sure - member.start, member.end - member.start));
  }
  return absl::OkStatus();
}

// Rows that a tail-only group did not write leave a gap, and nothing before a gap is of use.
void NoteGaps(const AllocatorState& state, Sequence& sequence, const Member& member) {
  for (size_t index = 0; index < sequence.tables.size(); ++index) {
    const Group& group = state.cache.groups[index];
    if (!group.tail_only) continue;
    if (const int64_t first = group.FirstNeeded(member.settled); first > member.start) {
      sequence.tables[index].valid_from = static_cast<int32_t>(first);
    }
  }
}

void Slide(AllocatorState& state, Sequence& sequence, int64_t length) {
  for (size_t index = 0; index < sequence.tables.size(); ++index) {
    Group& group = state.cache.groups[index];
    if (!group.slides()) continue;
    Table& table = sequence.tables[index];
    for (const int64_t first = group.page_tokens.Floor(group.FirstNeeded(length));
         table.first < first;) {
      group.device.Unuse(std::exchange(table.pages[table.first++], -1));
      table.valid_from =
          std::max(table.valid_from, static_cast<int32_t>(table.first * group.page_tokens.value()));
    }
  }
}

void Leave(AllocatorState& state, const Member& member) {
  Sequence& sequence = state.sequences[member.sequence];
  if (member.sure < member.end) sequence.open_drafts = false;
  if (--sequence.open_steps == 0 && sequence.generation % 2 == 0) state.Destroy(member.sequence);
}

}  // namespace
}  // namespace internal

using internal::AllocatorState;
using internal::CatchNoMemory;
using internal::OpenStep;
using internal::Sequence;

absl::StatusOr<const StepPlan*> PageAllocator::Reserve(std::span<const Growth> batch) {
  return CatchNoMemory([&]() -> absl::StatusOr<const StepPlan*> {
    AllocatorState& state = *state_;
    if (state.next_step - state.oldest_step == kMaxOpenSteps) {
      return internal::BadArgument("batch: got one more with ", kMaxOpenSteps,
                                   " steps open; each needs committing or aborting");
    }
    OpenStep& step = state.StepAt(state.next_step);
    internal::Demand demand{};
    ALLOCATOR_TRY(internal::ListMembers(state, batch, step));
    ALLOCATOR_TRY(internal::Prepare(state, step, demand));

    state.cache.BeginTransfers();
    state.cache.MakeRoom(demand, Tier::kDevice);
    ++state.next_step;
    StepPlan& plan = state.plan;
    plan.id = step.id = StepId{++state.last_step_id};
    plan.after = 0;
    step.replaced.clear();
    for (int group = 0; group < std::ssize(plan.groups); ++group)
      internal::Grow(state, step, group);
    plan.sequences.resize(batch.size());
    plan.tokens = 0;
    plan.loads = 0;
    for (size_t i = 0; i < batch.size(); ++i) {
      const OpenStep::Member& member = step.members[i];
      Sequence& sequence = state.sequences[member.sequence];
      sequence.reserved = member.end;
      ++sequence.open_steps;
      sequence.open_drafts = member.sure < member.end;
      plan.sequences[i] = {batch[i].sequence, static_cast<int32_t>(member.sequence), member.start,
                           member.end, member.end - member.settled};
      plan.tokens += batch[i].tokens;
      plan.loads = std::max(plan.loads, sequence.loads);
    }
    return &plan;
  });
}

absl::Status PageAllocator::Commit(StepId id, std::span<const int64_t> accepted) {
  return CatchNoMemory([&]() -> absl::Status {
    AllocatorState& state = *state_;
    ALLOCATOR_TRY(internal::CheckStep(state, id, true));
    const OpenStep& step = state.StepAt(state.oldest_step);
    ALLOCATOR_TRY(internal::CheckAccepted(step, accepted));

    for (const OpenStep::Replaced& old : step.replaced)
      state.cache.groups[old.group].device.Unuse(old.page);
    const bool slides = std::ranges::any_of(state.cache.groups, &internal::Group::slides);
    for (size_t i = 0; i < step.members.size(); ++i) {
      const OpenStep::Member& member = step.members[i];
      Sequence& sequence = state.sequences[member.sequence];
      sequence.committed =
          accepted.empty() ? member.end : static_cast<int32_t>(member.start + accepted[i]);
      if (sequence.committed < member.end) {
        state.Shorten(sequence, sequence.committed);
        sequence.ids.Truncate(sequence.committed);
      }
      // Checkpoints take their pages before the windows let go of them. Windows still cover the
      // drafts, for a caller that commits first and truncates later.
      const bool moved = slides && member.end > member.start;
      if (moved) internal::NoteGaps(state, sequence, member);
      if (state.block_tokens.Floor(sequence.committed) > std::ssize(sequence.blocks)) {
        state.Publish(sequence);
      }
      if (moved) {
        state.UnholdCheckpoint(sequence);
        internal::Slide(state, sequence, member.sure);
      }
      internal::Leave(state, member);
    }
    ++state.oldest_step;
    ++state.cache.counters.committed_steps;
    return absl::OkStatus();
  });
}

absl::Status PageAllocator::Abort(StepId id) {
  return CatchNoMemory([&]() -> absl::Status {
    AllocatorState& state = *state_;
    ALLOCATOR_TRY(internal::CheckStep(state, id, false));
    const OpenStep& step = state.StepAt(--state.next_step);
    for (const OpenStep::Replaced& old : step.replaced) {
      internal::Table& table = state.sequences[old.sequence].tables[old.group];
      state.cache.groups[old.group].device.Unuse(std::exchange(table.pages[old.entry], old.page));
      table.changed = std::min(table.changed, old.entry);
    }
    for (size_t i = step.members.size(); i-- > 0;) {
      state.Shorten(state.sequences[step.members[i].sequence], step.members[i].start);
      internal::Leave(state, step.members[i]);
    }
    ++state.cache.counters.aborted_steps;
    return absl::OkStatus();
  });
}

}  // namespace kvcache
