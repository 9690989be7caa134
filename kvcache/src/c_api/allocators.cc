// What allocators and caches both do.

#include <bit>

#include "c_api/caches.h"

using namespace kvcache;
using namespace kvcache::c_api;
using internal::Invalid;

namespace {

// The C structs that are elements of arrays have the fields of these, in order.
template <class To, class From>
const To* Alike(const From* first) {
  static_assert(sizeof(To) == sizeof(From) && alignof(To) == alignof(From));
  return reinterpret_cast<const To*>(first);
}

template <class Call>
auto Change(kvcache_allocator* handle, const Call& call) {
  kvcache_allocator& allocator = Required("allocator", handle);
  return Check(allocator.own.has_value() ? call(*allocator.own) : call(*allocator.cache));
}

const PageAllocator& Inspect(const kvcache_allocator* handle) {
  const kvcache_allocator& allocator = Required("allocator", handle);
  return allocator.own.has_value() ? *allocator.own : allocator.cache->allocator();
}

template <class Call>
kvcache_status MakeSequence(kvcache_allocator* allocator, uint64_t* sequence, const Call& call) {
  return Guard([&] {
    uint64_t& out = Required("sequence", sequence);
    out = static_cast<uint64_t>(Change(allocator, call));
  });
}

template <class Call>
kvcache_status Do(kvcache_allocator* allocator, const Call& call) {
  return Guard([&] { Change(allocator, call); });
}

template <class C, class T>
void Point(const C** first, size_t* count, std::span<const T> items) {
  Required("count", count) = items.size();
  Required("the output", first) = Alike<C>(items.data());
}

std::vector<Media> MediaFrom(const kvcache_media* media, size_t count) {
  std::vector<Media> copies;
  for (const kvcache_media& item : ArrayOf("media", media, count)) {
    const auto digest = ArrayOf("digest", static_cast<const char*>(item.digest), item.digest_size);
    copies.push_back({item.position, {digest.begin(), digest.end()}});
  }
  return copies;
}

}  // namespace

namespace kvcache::c_api {

PromptFrom::PromptFrom(const kvcache_prompt* prompt) {
  const kvcache_prompt given = ReadOrDefault("prompt", prompt);
  const auto text = [](const char* name) { return name != nullptr ? name : ""; };
  media_ = MediaFrom(given.media, given.media_count);
  prompt_ = {ArrayOf("tokens", given.tokens, given.token_count), text(given.model),
             text(given.adapter), text(given.salt), media_};
  if (given.max_hit != nullptr) prompt_.max_hit = *given.max_hit;
}

std::optional<Window> From(const kvcache_window* window) {
  if (window == nullptr) return std::nullopt;
  const kvcache_window given = Read("window", window);
  return Window{given.tokens, given.stride != 0 ? given.stride : 1, given.tail_only != 0};
}

AllocatorOptions From(const kvcache_allocator_options* options) {
  const kvcache_allocator_options given = ReadOrDefault("options", options);
  AllocatorOptions result{.max_events = given.max_events};
  if (given.eviction != nullptr) result.eviction = Check(ParseEviction(given.eviction));
  SetUnlessZero(result.checkpoint_tokens, given.checkpoint_tokens);
  return result;
}

std::vector<Entry> From(const kvcache_entry* entries, size_t count) {
  std::vector<Entry> result;
  for (const kvcache_entry& entry : ArrayOf("entries", entries, count)) {
    if (entry.kind != KVCACHE_BLOCK && entry.kind != KVCACHE_CHECKPOINT) {
      throw Failure(
          Invalid("kind: got ", entry.kind, ", needs KVCACHE_BLOCK or KVCACHE_CHECKPOINT"));
    }
    result.push_back({static_cast<EntryKind>(entry.kind), std::bit_cast<PrefixKey>(entry.key)});
  }
  return result;
}

std::span<const Growth> From(const kvcache_growth* batch, size_t count) {
  return ArrayOf("batch", Alike<Growth>(batch), count);
}

}  // namespace kvcache::c_api

kvcache_status kvcache_allocator_create(const kvcache_pool* const* groups, size_t group_count,
                                        const kvcache_allocator_options* options,
                                        kvcache_allocator** allocator) {
  return Guard([&] {
    std::vector<PoolSpec> pools;
    for (const kvcache_pool* group : ArrayOf("groups", groups, group_count)) {
      const kvcache_pool given = Read("groups", group);
      pools.push_back({.num_pages = given.num_pages,
                       .window = From(given.window),
                       .host_pages = given.host_pages});
      SetUnlessZero(pools.back().rows_per_page, given.rows_per_page);
      SetUnlessZero(pools.back().ratio, given.ratio);
    }
    kvcache_allocator*& out = Required("allocator", allocator);
    out = new kvcache_allocator{nullptr, Check(PageAllocator::Create(pools, From(options)))};
  });
}

void kvcache_allocator_destroy(kvcache_allocator* allocator) {
  if (allocator != nullptr && allocator->own.has_value()) delete allocator;
}

kvcache_status kvcache_add_sequence(kvcache_allocator* allocator, const kvcache_prompt* prompt,
                                    uint64_t* sequence) {
  return MakeSequence(allocator, sequence,
                      [&](auto& self) { return self.AddSequence(PromptFrom(prompt)); });
}

kvcache_status kvcache_pin(kvcache_allocator* allocator, const kvcache_prompt* prompt,
                           uint64_t* sequence) {
  return MakeSequence(allocator, sequence,
                      [&](auto& self) { return self.Pin(PromptFrom(prompt)); });
}

kvcache_status kvcache_fork(kvcache_allocator* allocator, uint64_t sequence, int64_t length,
                            uint64_t* child) {
  return MakeSequence(allocator, child, [&](auto& self) {
    return length == -1 ? self.Fork(SequenceId{sequence}) : self.Fork(SequenceId{sequence}, length);
  });
}

kvcache_status kvcache_append_tokens(kvcache_allocator* allocator, uint64_t sequence,
                                     int64_t position, const int32_t* tokens, size_t token_count,
                                     const kvcache_media* media, size_t media_count) {
  return Do(allocator, [&](auto& self) {
    return self.AppendTokens(SequenceId{sequence}, position, ArrayOf("tokens", tokens, token_count),
                             MediaFrom(media, media_count));
  });
}

kvcache_status kvcache_truncate(kvcache_allocator* allocator, uint64_t sequence, int64_t length) {
  return Do(allocator, [&](auto& self) { return self.Truncate(SequenceId{sequence}, length); });
}

kvcache_status kvcache_release(kvcache_allocator* allocator, uint64_t sequence) {
  return Do(allocator, [&](auto& self) { return self.Release(SequenceId{sequence}); });
}

kvcache_status kvcache_suspend(kvcache_allocator* allocator, uint64_t sequence) {
  return Do(allocator, [&](auto& self) { return self.Suspend(SequenceId{sequence}); });
}

kvcache_status kvcache_resume(kvcache_allocator* allocator, uint64_t sequence) {
  return Do(allocator, [&](auto& self) { return self.Resume(SequenceId{sequence}); });
}

kvcache_status kvcache_reserve(kvcache_allocator* allocator, const kvcache_growth* batch,
                               size_t count, kvcache_step_plan* const* plans) {
  return Guard([&] {
    std::optional<PageAllocator>& own = Required("allocator", allocator).own;
    if (!own.has_value())
      throw Failure(Invalid("allocator: got a cache's; call kvcache_cache_reserve"));
    const auto outputs = ArrayOf("plans", plans, own->transfers().groups.size());
    for (kvcache_step_plan* out : outputs)
      Write("plans", out, {});  // No failure may follow Reserve.
    const StepPlan& plan = *Check(own->Reserve(From(batch, count)));
    for (size_t index = 0; index < outputs.size(); ++index) {
      const StepPlan::Group& group = plan.groups[index];
      Write("plans", outputs[index],
            {0, static_cast<uint64_t>(plan.id), plan.after, plan.loads, count,
             Alike<kvcache_planned_sequence>(plan.sequences.data()),
             Alike<kvcache_planned_table>(group.tables.data()), group.clears.size(),
             group.clears.data(), group.copy_to.size(), group.copy_from.data(),
             group.copy_to.data()});
    }
  });
}

kvcache_status kvcache_commit(kvcache_allocator* allocator, uint64_t step, const int64_t* accepted,
                              size_t count) {
  return Do(allocator, [&](auto& self) {
    return self.Commit(StepId{step}, ArrayOf("accepted", accepted, count));
  });
}

kvcache_status kvcache_abort(kvcache_allocator* allocator, uint64_t step) {
  return Do(allocator, [&](auto& self) { return self.Abort(StepId{step}); });
}

kvcache_status kvcache_latest_transfers(const kvcache_allocator* allocator, int32_t group,
                                        kvcache_transfers* transfers) {
  return Guard([&] {
    Check(Inspect(allocator).FreePages(group));
    const Transfers& all = Inspect(allocator).transfers();
    const Transfers::Group& moves = all.groups[group];
    Write("transfers", transfers,
          {0, all.ticket, moves.offloads.size(), Alike<kvcache_move>(moves.offloads.data()),
           moves.onloads.size(), Alike<kvcache_move>(moves.onloads.data())});
  });
}

kvcache_status kvcache_lookup(const kvcache_allocator* allocator, const kvcache_prompt* prompt,
                              kvcache_match* match) {
  return Guard([&] {
    const Match found = Check(Inspect(allocator).Lookup(PromptFrom(prompt)));
    Write("match", match, {0, found.tokens, found.host_tokens, found.shared_tokens});
  });
}

kvcache_status kvcache_drop_cached(kvcache_allocator* allocator) {
  return Do(allocator, [](auto& self) {
    self.DropCached();
    return absl::OkStatus();
  });
}

kvcache_status kvcache_find(const kvcache_allocator* allocator, const kvcache_entry* entry,
                            int32_t* tier) {
  return Guard([&] {
    const std::optional<Tier> found = Inspect(allocator).Find(From(entry, 1)[0]);
    Required("tier", tier) = found.has_value() ? static_cast<int32_t>(*found) : KVCACHE_NO_TIER;
  });
}

int64_t kvcache_block_tokens(const kvcache_allocator* allocator) {
  return allocator != nullptr ? Inspect(allocator).block_tokens() : 0;
}

kvcache_status kvcache_take_events(kvcache_allocator* allocator, const kvcache_event** events,
                                   size_t* count) {
  return Guard([&] {
    Point(events, count, std::span<const kvcache_event>());  // Or the events would be lost.
    std::vector<kvcache_event>& taken = Required("allocator", allocator).events;
    taken.clear();
    for (const PrefixEvent& event :
         Change(allocator, [](auto& self) { return self.TakeEvents(); })) {
      taken.push_back(
          {event.number,
           event.stored ? 1 : 0,
           static_cast<int32_t>(event.tier),
           event.parent.has_value() ? 1 : 0,
           {static_cast<int32_t>(event.entry.kind), std::bit_cast<kvcache_key>(event.entry.key)},
           std::bit_cast<kvcache_key>(event.parent.value_or(PrefixKey{}))});
    }
    Point(events, count, std::span<const kvcache_event>(taken));
  });
}

kvcache_status kvcache_keys_of(kvcache_allocator* allocator, const kvcache_prompt* prompt,
                               const kvcache_key** keys, size_t* count) {
  return Guard([&] {
    Required("allocator", allocator).keys = Check(Inspect(allocator).KeysOf(PromptFrom(prompt)));
    Point(keys, count, std::span<const PrefixKey>(allocator->keys));
  });
}

kvcache_status kvcache_published_keys(kvcache_allocator* allocator, uint64_t sequence,
                                      const kvcache_key** keys, size_t* count) {
  return Guard(
      [&] { Point(keys, count, Check(Inspect(allocator).PublishedKeys(SequenceId{sequence}))); });
}

kvcache_status kvcache_prometheus(kvcache_allocator* allocator, const char** text) {
  return Guard([&] {
    Required("allocator", allocator).text = ToPrometheus(Inspect(allocator).Metrics());
    Required("text", text) = allocator->text.c_str();
  });
}

kvcache_status kvcache_length(const kvcache_allocator* allocator, uint64_t sequence,
                              int64_t* committed, int64_t* reserved) {
  return Guard([&] {
    const int64_t length = Check(Inspect(allocator).Length(SequenceId{sequence}));
    if (committed != nullptr) *committed = length;
    if (reserved != nullptr)
      *reserved = Check(Inspect(allocator).ReservedLength(SequenceId{sequence}));
  });
}

kvcache_status kvcache_page_table(const kvcache_allocator* allocator, uint64_t sequence,
                                  int32_t group, const int32_t** pages, size_t* count) {
  return Guard([&] {
    Point(pages, count, Check(Inspect(allocator).PageTable(SequenceId{sequence}, group)));
  });
}

kvcache_status kvcache_free_pages(const kvcache_allocator* allocator, int32_t group,
                                  int64_t* pages) {
  return Guard([&] { Required("pages", pages) = Check(Inspect(allocator).FreePages(group)); });
}

kvcache_status kvcache_metric(const kvcache_allocator* allocator, const char* name, int32_t group,
                              int64_t* value) {
  return Guard([&] {
    const std::string_view wanted = &Required("name", name);
    for (const Metric& metric : Inspect(allocator).Metrics()) {
      if (metric.name != wanted || metric.group != group) continue;
      Required("value", value) = metric.value;
      return;
    }
    throw Failure(internal::Error(absl::StatusCode::kNotFound, "name: got \"", wanted,
                                  "\" with group ", group,
                                  ", needs one that kvcache_prometheus lists"));
  });
}

kvcache_status kvcache_audit(const kvcache_allocator* allocator) {
  return Guard([&] { Check(Inspect(allocator).Audit()); });
}
