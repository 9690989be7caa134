#include "state.h"

namespace kvcache {
namespace {

int64_t CountPins(const internal::AllocatorState& state) {
  return std::ranges::count_if(state.sequences, [](const internal::Sequence& sequence) {
    return sequence.IsLive() && sequence.kind == internal::Sequence::Kind::kPinned;
  });
}

}  // namespace

absl::StatusOr<std::vector<SequenceInfo>> PageAllocator::Sequences() const try {
  std::vector<SequenceInfo> live;
  for (uint32_t index = 0; index < state_->sequences.size(); ++index) {
    const internal::Sequence& sequence = state_->sequences[index];
    if (!sequence.IsLive()) continue;
    int64_t pages = 0;
    for (const internal::Table& table : sequence.tables)
      pages += std::ssize(table.pages) - std::ranges::count(table.pages, -1);
    live.push_back({state_->IdAt(index), sequence.committed, sequence.reserved, pages,
                    static_cast<double>(state_->cache.now() - sequence.arrival_time) / 1000,
                    sequence.kind == internal::Sequence::Kind::kPinned, sequence.suspended});
  }
  std::ranges::sort(live, {},
                    [&](const SequenceInfo& one) { return (*state_)[one.sequence].arrival; });
  return live;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

std::vector<Metric> PageAllocator::Metrics() const {
  using enum EntryKind;
  const internal::PrefixCache& cache = state_->cache;
  const Counters& n = cache.counters;
  std::vector<Metric> metrics{
      {"prompt_tokens_total", "Tokens in the prompts of new requests.", n.prompt_tokens},
      {"hit_tokens_total", "Prompt tokens found in the cache.", n.hit_tokens},
      {"host_hit_tokens_total", "Of those, the ones owed to the host tier.", n.host_hit_tokens},
      {"uncheckpointed_tokens_total", "Prompt tokens in cached blocks, but past any checkpoint.",
       n.uncheckpointed_tokens},
      {"preempted_prompt_tokens_total", "Tokens in the prompts of requests that came back.",
       n.preempted_prompt_tokens},
      {"preempted_hit_tokens_total", "Of those, the ones found in the cache.",
       n.preempted_hit_tokens},
      {"committed_steps_total", "Steps committed.", n.committed_steps},
      {"aborted_steps_total", "Steps aborted.", n.aborted_steps},
      {"out_of_pages_total", "Calls refused for want of pages.", n.out_of_pages},
      {"copied_pages_total", "Shared pages copied before a write.", n.copied_pages},
      {"moved_tokens_total", "Accepted drafts of trees that changed place.", n.moved_tokens},
      {"stored_entries_total", "Blocks and checkpoints added to the device.", n.stored_entries},
      {"evicted_entries_total", "Entries evicted from either tier.", n.evicted_entries},
      {"evicted_idle_milliseconds_total", "How long those had been idle, by the caller's clock.",
       n.evicted_idle_milliseconds},
      {"eviction_age_milliseconds", "The same for the latest one evicted from the device.",
       cache.eviction_age[0]},
      {"host_eviction_age_milliseconds", "The same for the latest one evicted from the host tier.",
       cache.eviction_age[1]},
      {"expired_entries_total", "Entries forgotten at the end of their lifetime.",
       n.expired_entries},
      {"offloaded_pages_total", "Pages copied to the host tier.", n.offloaded_pages},
      {"onloaded_pages_total", "Pages copied from the host tier.", n.onloaded_pages},
      {"dropped_events_total", "Events lost to a full queue.", n.dropped_events},
      {"invalidations_total", "Times that all prefixes were given up for new weights.",
       n.invalidations},
      {"sequences", "Sequences and pins that are not released.", state_->live_sequences},
      {"suspended_sequences", "Of those, the ones in the host pool.", state_->suspended_sequences},
      {"pins", "Pins that are not released.", CountPins(*state_)},
      {"open_steps", "Steps neither committed nor aborted.",
       static_cast<int64_t>(state_->next_step - state_->oldest_step)},
      {"blocks", "Blocks on the device.", cache.index(kBlock).size()},
      {"checkpoints", "Checkpoints on the device.", cache.index(kCheckpoint).size()},
      {"host_blocks", "Blocks in the host tier.", cache.index(kBlock, Tier::kHost).size()},
      {"host_checkpoints", "Checkpoints in the host tier.",
       cache.index(kCheckpoint, Tier::kHost).size()}};

  using internal::Group;
  const auto per_group = [&](std::string_view name, std::string_view help, auto value_of) {
    for (int group = 0; group < std::ssize(cache.groups); ++group) {
      metrics.push_back({name, help, value_of(cache.groups[group]), group});
    }
  };
  per_group("hits_cut_short_total", "Prompts whose hit lacked an entry that this pool evicted.",
            [](const Group& g) { return g.hits_cut_short; });
  per_group("pages", "Pages on the device.", [](const Group& g) { return g.device.size(); });
  per_group("free_pages", "Pages that a step can have.",
            [](const Group& g) { return g.device.available(); });
  per_group("cached_pages", "Of those, the ones that hold a prefix.",
            [](const Group& g) { return g.device.idle(); });
  per_group("host_pages", "Pages in the host pool.", [](const Group& g) { return g.host.size(); });
  per_group("free_host_pages", "Host pages that no suspended sequence has.",
            [](const Group& g) { return g.host.available(); });
  per_group("cached_host_pages", "Of those, the ones that hold a prefix.",
            [](const Group& g) { return g.host.idle(); });
  return metrics;
}

}  // namespace kvcache
