// PageAllocator::TakeOver, which moves an allocator's whole state into one with larger pools.

#include "state.h"

namespace kvcache {
namespace {

using internal::AllocatorState;
using internal::Invalid;

absl::Status CheckTakeOver(const AllocatorState& to, const AllocatorState& from) {
  if (&to == &from) return Invalid("other: got the same one, needs another");
  if (!to.sequences.empty() || to.last_step_id != 0 || to.cache.counters.stored_entries != 0) {
    return Invalid("other: only one that has never been used can take it over");
  }
  if (from.oldest_step != from.next_step) {
    return Invalid("other: got one with an open step, needs that committed or aborted first");
  }
  if (from.specs.size() != to.specs.size()) {
    return Invalid("other: got ", from.specs.size(), " groups, needs ", to.specs.size());
  }
  for (size_t group = 0; group < to.specs.size(); ++group) {
    const PoolSpec& larger = to.specs[group];
    const PoolSpec& smaller = from.specs[group];
    if (smaller.rows_per_page != larger.rows_per_page || smaller.ratio != larger.ratio ||
        smaller.window != larger.window) {
      return Invalid("other: got other rows a page, another ratio or another window in group ",
                     group, ", needs the same");
    }
    if (smaller.recurrence != larger.recurrence)
      return Invalid("other: got another recurrence in group ", group, ", needs the same");
    if (smaller.num_pages > larger.num_pages || smaller.host_pages > larger.host_pages) {
      return Invalid("other: got ", smaller.num_pages, " pages and ", smaller.host_pages,
                     " on the host in group ", group, ", needs at most ", larger.num_pages, " and ",
                     larger.host_pages);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status PageAllocator::TakeOver(PageAllocator& other) {
  return internal::CatchNoMemory([&]() -> absl::Status {
    AllocatorState& to = *state_;
    AllocatorState& from = *other.state_;
    KVCACHE_RETURN_IF_ERROR(CheckTakeOver(to, from));
    KVCACHE_ASSIGN_OR_RETURN(PageAllocator emptied, Create(from.specs, from.options));
    to.cache.PrepareLike(from.cache);

    // Nothing below can fail.
    to.cache.TakeOver(from.cache);
    to.sequences = std::move(from.sequences);
    to.unused = std::move(from.unused);
    to.live_sequences = from.live_sequences;
    to.suspended_sequences = from.suspended_sequences;
    to.last_step_id = from.last_step_id;
    to.batches = from.batches;
    to.arrivals = from.arrivals;
    to.clock = from.clock;
    // Tickets start again. The runner of this allocator's plans has no copy of any table yet, so
    // mark every table as wholly changed.
    for (internal::Sequence& sequence : to.sequences) {
      sequence.loads = 0;
      for (internal::Table& table : sequence.tables) table.changed = 0;
    }
    other = std::move(emptied);
    return absl::OkStatus();
  });
}

}  // namespace kvcache
