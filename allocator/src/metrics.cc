#include "state.h"

namespace kvcache {

std::vector<Metric> PageAllocator::Metrics() const {
  using enum EntryKind;
  const internal::PrefixCache& cache = state_->cache;
  const Counters& n = cache.counters;
  std::vector<Metric> metrics{
      {"prompt_tokens_total", "Tokens in the prompts of added sequences.", n.prompt_tokens},
      {"hit_tokens_total", "Prompt tokens found in the cache.", n.hit_tokens},
      {"host_hit_tokens_total", "Of those, the ones owed to the host tier.", n.host_hit_tokens},
      {"uncheckpointed_tokens_total", "Prompt tokens in cached blocks, but past any checkpoint.",
       n.uncheckpointed_tokens},
      {"committed_steps_total", "Steps committed.", n.committed_steps},
      {"aborted_steps_total", "Steps aborted.", n.aborted_steps},
      {"out_of_pages_total", "Calls refused for want of pages.", n.out_of_pages},
      {"copied_pages_total", "Shared pages copied before a write.", n.copied_pages},
      {"stored_entries_total", "Blocks and checkpoints added to the device.", n.stored_entries},
      {"evicted_entries_total", "Entries evicted from either tier.", n.evicted_entries},
      {"offloaded_pages_total", "Pages copied to the host tier.", n.offloaded_pages},
      {"onloaded_pages_total", "Pages copied from the host tier.", n.onloaded_pages},
      {"dropped_events_total", "Events lost to a full queue.", n.dropped_events},
      {"invalidations_total", "Times that all prefixes were given up for new weights.",
       n.invalidations},
      {"sequences", "Sequences and pins that are not released.", state_->live_sequences},
      {"suspended_sequences", "Of those, the ones in the host pool.", state_->suspended_sequences},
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

std::string ToPrometheus(std::span<const Metric> metrics) {
  std::string text;
  std::string_view last;
  for (const Metric& metric : metrics) {
    const std::string name = "kvcache_" + std::string(metric.name);
    if (std::exchange(last, metric.name) != metric.name) {
      absl::StrAppend(&text, "# HELP ", name, " ", std::string(metric.help), "\n# TYPE ", name,
                      metric.name.ends_with("_total") ? " counter\n" : " gauge\n");
    }
    absl::StrAppend(&text, name,
                    metric.group < 0 ? "" : absl::StrCat("{group=\"", metric.group, "\"}"), " ",
                    metric.value, "\n");
  }
  return text;
}

}  // namespace kvcache
