// A sequence's life outside steps: its id, Fork, Truncate and Release.

#include "absl/strings/str_join.h"
#include "state.h"

namespace kvcache {
namespace internal {

absl::Status AllocatorState::Check(SequenceId id) const {
  if (IsValid(id)) return absl::OkStatus();
  return Invalid("sequence: got ", static_cast<uint64_t>(id),
                 ", which was released or never added; needs a live one");
}

absl::Status AllocatorState::CheckOnDevice(SequenceId id) const {
  KVCACHE_RETURN_IF_ERROR(Check(id));
  if (!sequences[IndexOf(id)].suspended) return absl::OkStatus();
  return Invalid("sequence: got ", static_cast<uint64_t>(id),
                 ", which is suspended; needs resuming first");
}

absl::Status AllocatorState::CheckAtRest(SequenceId id) const {
  KVCACHE_RETURN_IF_ERROR(CheckOnDevice(id));
  if (sequences[IndexOf(id)].open_steps == 0) return absl::OkStatus();
  return Invalid("sequence: got ", static_cast<uint64_t>(id),
                 ", which is in an open step; needs that committed or aborted first");
}

absl::Status AllocatorState::CheckGroup(int group) const {
  if (static_cast<size_t>(group) < cache.groups.size()) return absl::OkStatus();
  return Invalid("group: got ", group, ", needs one under ", cache.groups.size());
}

bool AllocatorState::Retains(const Sequence& sequence, int64_t length) const {
  if (has_state && length > 0 && std::ranges::count(sequence.snapshots, length) == 0) return false;
  for (const int group : row_groups) {
    const int64_t first = cache.groups[group].FirstNeeded(length);
    if (first < length && first < sequence.tables[group].valid_from) return false;
  }
  return true;
}

void AllocatorState::PrepareToAdopt() {
  if (!unused.empty()) return;
  MakeCapacity(unused, sequences.size() + 1);
  sequences.emplace_back();
  unused.push_back(static_cast<uint32_t>(sequences.size() - 1));
}

SequenceId AllocatorState::Adopt(Sequence&& sequence) {
  const uint32_t index = unused.back();
  unused.pop_back();
  sequence.generation = sequences[index].generation + 1;
  sequence.arrival = ++arrivals;
  sequence.arrival_time = cache.now();
  sequences[index] = std::move(sequence);
  ++live_sequences;
  return IdAt(index);
}

void AllocatorState::Shorten(Sequence& sequence, int64_t length) {
  if (const size_t kept = block_tokens.Floor(length); kept < sequence.blocks.size()) {
    cache.index(EntryKind::kBlock).Unhold(std::span(sequence.blocks).subspan(kept));
    sequence.blocks.resize(kept);
    sequence.passing = 0;
  }
  std::erase_if(sequence.snapshots, [&](int32_t taken_at) { return taken_at > length; });
  for (size_t index = 0; index < cache.groups.size(); ++index) {
    Group& group = cache.groups[index];
    Table& table = sequence.tables[index];
    PagePool& pool = group.pool(sequence.suspended ? Tier::kHost : Tier::kDevice);
    const size_t size = group.is_recurrent() ? sequence.snapshots.size() : group.PagesFor(length);
    // Drop the last page first, so that undoing a step restores the order of the free list.
    for (; table.pages.size() > size; table.pages.pop_back()) pool.Unuse(table.pages.back());
    table.own_until = -1;
    table.valid_from = static_cast<int32_t>(std::min<int64_t>(table.valid_from, length));
    if (const auto current = static_cast<int32_t>(group.page_tokens.Floor(length));
        current < table.first) {
      table.first = current;
      table.changed = std::min(table.changed, current);
    }
  }
  sequence.reserved = static_cast<int32_t>(length);
  sequence.committed = std::min(sequence.committed, sequence.reserved);
}

void AllocatorState::Destroy(uint32_t index) {
  Sequence& sequence = sequences[index];
  UnholdCheckpoint(sequence);
  Shorten(sequence, 0);
  sequence = {.generation = sequence.generation};
  // Retire an index whose generation has wrapped round, or an old id would become valid again.
  if (sequence.generation != 0) unused.push_back(index);
}

namespace {

// Checks that Fork or Truncate can go back to `length`. If not, the error says which lengths work.
absl::Status CheckRewind(const AllocatorState& state, SequenceId id, int64_t length) {
  const Sequence& sequence = state.sequences[AllocatorState::IndexOf(id)];
  if (length < 0 || length > sequence.committed) {
    return Invalid("length: got ", length, ", needs 0 to the sequence's ", sequence.committed);
  }
  if (state.Retains(sequence, length)) return absl::OkStatus();
  if (state.has_state) {
    std::vector<int32_t> lengths = sequence.snapshots;
    std::erase_if(lengths, [&](int32_t other) { return !state.Retains(sequence, other); });
    return OutOfRange("length: got ", length,
                      ", but recurrent state cannot go back, and has no snapshot there; needs 0, ",
                      absl::StrJoin(lengths, ", "));
  }
  int64_t least = 0;
  for (size_t index = 0; index < sequence.tables.size(); ++index) {
    const Group& group = state.cache.groups[index];
    if (const int64_t from = sequence.tables[index].valid_from; from > 0) {
      least = std::max(least, group.LeastLengthFrom(from));
    }
  }
  return Error(absl::StatusCode::kOutOfRange, "length: got ", length,
               ", which the sequence's windows no longer retain; needs 0, or ",
               std::min<int64_t>(least, sequence.committed), " to ", sequence.committed);
}

void Rewind(AllocatorState& state, Sequence& sequence, int64_t length) {
  if (length < sequence.committed) state.UnholdCheckpoint(sequence);
  state.Shorten(sequence, length);
  sequence.ids.Truncate(length);
}

}  // namespace
}  // namespace internal

using internal::CatchNoMemory;
using internal::Sequence;

absl::StatusOr<SequenceId> PageAllocator::Fork(SequenceId sequence, std::optional<int64_t> length) {
  return CatchNoMemory([&]() -> absl::StatusOr<SequenceId> {
    internal::AllocatorState& state = *state_;
    KVCACHE_RETURN_IF_ERROR(state.CheckAtRest(sequence));
    const int64_t position = length.value_or(state[sequence].committed);
    KVCACHE_RETURN_IF_ERROR(internal::CheckRewind(state, sequence, position));
    Sequence child = state[sequence];
    child.blocks.reserve(child.ids.keys().size());
    state.PrepareToAdopt();

    // Nothing below can fail. The copy owns no references yet, so take them all, and then rewind.
    child.checkpoint = -1;
    child.passing = 0;
    child.kind = Sequence::Kind::kForked;
    for (const int32_t block : child.blocks) {
      if (block >= 0) state.cache.index(EntryKind::kBlock).Hold(block);
    }
    for (size_t group = 0; group < child.tables.size(); ++group) {
      child.tables[group].changed = 0;
      state[sequence].tables[group].own_until = -1;
      for (const PageId page : child.tables[group].pages)
        state.cache.groups[group].device.Use(page);
    }
    internal::Rewind(state, child, position);
    return state.Adopt(std::move(child));
  });
}

absl::Status PageAllocator::Truncate(SequenceId sequence, int64_t length) {
  return CatchNoMemory([&]() -> absl::Status {
    KVCACHE_RETURN_IF_ERROR(state_->CheckAtRest(sequence));
    KVCACHE_RETURN_IF_ERROR(internal::CheckRewind(*state_, sequence, length));
    internal::Rewind(*state_, (*state_)[sequence], length);
    return absl::OkStatus();
  });
}

absl::Status PageAllocator::Release(SequenceId sequence) {
  return CatchNoMemory([&]() -> absl::Status {
    KVCACHE_RETURN_IF_ERROR(state_->Check(sequence));
    Sequence& released = (*state_)[sequence];
    ++released.generation;
    --state_->live_sequences;
    if (released.suspended) --state_->suspended_sequences;
    if (released.open_steps == 0) state_->Destroy(state_->IndexOf(sequence));
    return absl::OkStatus();
  });
}

}  // namespace kvcache
