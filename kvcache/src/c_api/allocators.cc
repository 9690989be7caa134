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

// A reordering of the C++ fields would otherwise change the C ABI unseen.
#define KVCACHE_SAME_PLACE(C, Cpp, field) static_assert(offsetof(C, field) == offsetof(Cpp, field))
KVCACHE_SAME_PLACE(kvcache_growth, Growth, tokens);
KVCACHE_SAME_PLACE(kvcache_growth, Growth, drafts);
KVCACHE_SAME_PLACE(kvcache_planned_sequence, StepPlan::Sequence, index);
KVCACHE_SAME_PLACE(kvcache_planned_sequence, StepPlan::Sequence, start);
KVCACHE_SAME_PLACE(kvcache_planned_sequence, StepPlan::Sequence, length);
KVCACHE_SAME_PLACE(kvcache_planned_sequence, StepPlan::Sequence, unsettled);
KVCACHE_SAME_PLACE(kvcache_planned_table, StepPlan::Table, first);
KVCACHE_SAME_PLACE(kvcache_planned_table, StepPlan::Table, end);
KVCACHE_SAME_PLACE(kvcache_planned_table, StepPlan::Table, changed);
KVCACHE_SAME_PLACE(kvcache_planned_table, StepPlan::Table, rows);
KVCACHE_SAME_PLACE(kvcache_planned_table, StepPlan::Table, written_from);
KVCACHE_SAME_PLACE(kvcache_move, Transfers::Move, far);
#undef KVCACHE_SAME_PLACE

// For calls that leave the caller work to do, which a cache does itself in the call `instead`.
PageAllocator& Own(kvcache_page_allocator* allocator, const char* instead) {
  std::optional<PageAllocator>& own = Required("allocator", allocator).own;
  if (!own.has_value()) throw Failure(Invalid("allocator: got a cache's; call ", instead));
  return *own;
}

template <class Call>
auto Change(kvcache_page_allocator* handle, const Call& call) {
  kvcache_page_allocator& allocator = Required("allocator", handle);
  return Check(allocator.own.has_value() ? call(*allocator.own) : call(*allocator.cache));
}

const PageAllocator& Inspect(const kvcache_page_allocator* handle) {
  const kvcache_page_allocator& allocator = Required("allocator", handle);
  return allocator.own.has_value() ? *allocator.own : allocator.cache->allocator();
}

template <class Call>
kvcache_status MakeSequence(kvcache_page_allocator* allocator, uint64_t* sequence,
                            const Call& call) {
  return Guard([&] {
    uint64_t& out = Required("sequence", sequence);
    out = static_cast<uint64_t>(Change(allocator, call));
  });
}

template <class Call>
kvcache_status Do(kvcache_page_allocator* allocator, const Call& call) {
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
  if (given.salt_size != 0)
    prompt_.salt = {ArrayOf("salt", given.salt, given.salt_size).data(), given.salt_size};
  if (given.max_hit != nullptr) prompt_.max_hit = *given.max_hit;
}

int64_t ValueOf(std::span<const Metric> metrics, const char* name, int32_t group) {
  const std::string_view wanted = &Required("name", name);
  for (const Metric& metric : metrics) {
    if (metric.name == wanted && metric.group == group) return metric.value;
  }
  throw Failure(internal::Error(absl::StatusCode::kNotFound, "name: got \"", wanted,
                                "\" with group ", group,
                                ", needs one that the Prometheus text lists"));
}

std::optional<Window> From(const kvcache_window* window) {
  if (window == nullptr) return std::nullopt;
  const kvcache_window given = Read("window", window);
  return Window{given.tokens, given.stride != 0 ? given.stride : 1, given.tail_only != 0,
                given.keep_first, given.chunked != 0};
}

std::optional<Recurrence> From(const kvcache_recurrence* recurrence) {
  if (recurrence == nullptr) return std::nullopt;
  const kvcache_recurrence given = Read("recurrence", recurrence);
  Recurrence result{.in_place = given.in_place != 0};
  SetUnlessZero(result.snapshot_tokens, given.snapshot_tokens);
  return result;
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
    if (entry.kind != KVCACHE_ENTRY_BLOCK && entry.kind != KVCACHE_ENTRY_CHECKPOINT) {
      throw Failure(Invalid("kind: got ", entry.kind,
                            ", needs KVCACHE_ENTRY_BLOCK or KVCACHE_ENTRY_CHECKPOINT"));
    }
    result.push_back({static_cast<EntryKind>(entry.kind), std::bit_cast<PrefixKey>(entry.key)});
  }
  return result;
}

std::span<const Growth> From(const kvcache_growth* batch, size_t count) {
  return ArrayOf("batch", Alike<Growth>(batch), count);
}

}  // namespace kvcache::c_api

kvcache_status kvcache_page_allocator_create(const kvcache_pool_spec* const* groups,
                                             size_t group_count,
                                             const kvcache_allocator_options* options,
                                             kvcache_page_allocator** allocator) {
  return Guard([&] {
    std::vector<PoolSpec> pools;
    for (const kvcache_pool_spec* group : ArrayOf("groups", groups, group_count)) {
      const kvcache_pool_spec given = Read("groups", group);
      pools.push_back({.num_pages = given.num_pages,
                       .window = From(given.window),
                       .host_pages = given.host_pages,
                       .recurrence = From(given.recurrence)});
      SetUnlessZero(pools.back().rows_per_page, given.rows_per_page);
      SetUnlessZero(pools.back().ratio, given.ratio);
    }
    kvcache_page_allocator*& out = Required("allocator", allocator);
    out = new kvcache_page_allocator{nullptr, Check(PageAllocator::Create(pools, From(options)))};
  });
}

void kvcache_page_allocator_destroy(kvcache_page_allocator* allocator) {
  if (allocator != nullptr && allocator->own.has_value()) delete allocator;
}

kvcache_status kvcache_take_over(kvcache_page_allocator* allocator, kvcache_page_allocator* other) {
  return Guard([&] {
    kvcache_page_allocator& to = Required("allocator", allocator);
    kvcache_page_allocator& from = Required("other", other);
    if (to.own.has_value() && from.own.has_value()) return Check(to.own->TakeOver(*from.own));
    if (to.cache == nullptr || from.cache == nullptr) {
      throw Failure(Invalid("other: got one of the two from a cache, needs both or neither"));
    }
    Check(to.cache->TakeOver(*from.cache));
  });
}

kvcache_status kvcache_add_sequence(kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                                    uint64_t* sequence) {
  return MakeSequence(allocator, sequence,
                      [&](auto& self) { return self.AddSequence(PromptFrom(prompt)); });
}

kvcache_status kvcache_pin(kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                           uint64_t* sequence) {
  return MakeSequence(allocator, sequence,
                      [&](auto& self) { return self.Pin(PromptFrom(prompt)); });
}

kvcache_status kvcache_fork(kvcache_page_allocator* allocator, uint64_t sequence, int64_t length,
                            uint64_t* child) {
  return MakeSequence(allocator, child, [&](auto& self) {
    return length == -1 ? self.Fork(SequenceId{sequence}) : self.Fork(SequenceId{sequence}, length);
  });
}

kvcache_status kvcache_append_tokens(kvcache_page_allocator* allocator, uint64_t sequence,
                                     int64_t position, const int32_t* tokens, size_t token_count,
                                     const kvcache_media* media, size_t media_count) {
  return Do(allocator, [&](auto& self) {
    return self.AppendTokens(SequenceId{sequence}, position, ArrayOf("tokens", tokens, token_count),
                             MediaFrom(media, media_count));
  });
}

kvcache_status kvcache_truncate(kvcache_page_allocator* allocator, uint64_t sequence,
                                int64_t length) {
  return Do(allocator, [&](auto& self) { return self.Truncate(SequenceId{sequence}, length); });
}

kvcache_status kvcache_release(kvcache_page_allocator* allocator, uint64_t sequence) {
  return Do(allocator, [&](auto& self) { return self.Release(SequenceId{sequence}); });
}

kvcache_status kvcache_suspend(kvcache_page_allocator* allocator, uint64_t sequence) {
  return Do(allocator, [&](auto& self) { return self.Suspend(SequenceId{sequence}); });
}

kvcache_status kvcache_resume(kvcache_page_allocator* allocator, uint64_t sequence) {
  return Do(allocator, [&](auto& self) { return self.Resume(SequenceId{sequence}); });
}

kvcache_status kvcache_reserve(kvcache_page_allocator* allocator, const kvcache_growth* batch,
                               size_t count, kvcache_step_plan* const* plans) {
  return Guard([&] {
    PageAllocator& own = Own(allocator, "kvcache_cache_reserve");
    const auto outputs = ArrayOf("plans", plans, own.transfers().groups.size());
    for (kvcache_step_plan* out : outputs)
      Write("plans", out, {});  // No failure may follow Reserve.
    const StepPlan& plan = *Check(own.Reserve(From(batch, count)));
    for (size_t index = 0; index < outputs.size(); ++index) {
      const StepPlan::Group& group = plan.groups[index];
      Write("plans", outputs[index],
            {0, static_cast<uint64_t>(plan.id), plan.after, plan.loads, count,
             Alike<kvcache_planned_sequence>(plan.sequences.data()),
             Alike<kvcache_planned_table>(group.tables.data()), group.clears.size(),
             group.clears.data(), group.copy_to.size(), group.copy_from.data(),
             group.copy_to.data(), group.reads.empty() ? nullptr : group.reads.data()});
    }
  });
}

kvcache_status kvcache_commit(kvcache_page_allocator* allocator, uint64_t step,
                              const int64_t* accepted, size_t count) {
  return Do(allocator, [&](auto& self) {
    return self.Commit(StepId{step}, ArrayOf("accepted", accepted, count));
  });
}

kvcache_status kvcache_abort(kvcache_page_allocator* allocator, uint64_t step) {
  return Do(allocator, [&](auto& self) { return self.Abort(StepId{step}); });
}

kvcache_status kvcache_cancel(kvcache_page_allocator* allocator, uint64_t step) {
  return Do(allocator, [&](auto& self) { return self.Cancel(StepId{step}); });
}

kvcache_status kvcache_next_chunk(const kvcache_page_allocator* allocator, uint64_t sequence,
                                  int64_t tokens, int64_t* chunk) {
  return Guard([&] {
    Required("chunk", chunk) = Check(Inspect(allocator).NextChunk(SequenceId{sequence}, tokens));
  });
}

kvcache_status kvcache_latest_transfers(const kvcache_page_allocator* allocator, int32_t group,
                                        kvcache_transfers* transfers) {
  return Guard([&] {
    Check(Inspect(allocator).FreePages(group));
    const Transfers& all = Inspect(allocator).transfers();
    const Transfers::Group& moves = all.groups[group];
    Write("transfers", transfers,
          {0, all.ticket, moves.offloads.size(), Alike<kvcache_move>(moves.offloads.data()),
           moves.exports.size(), Alike<kvcache_move>(moves.exports.data()), moves.onloads.size(),
           Alike<kvcache_move>(moves.onloads.data()), moves.imports.size(),
           Alike<kvcache_move>(moves.imports.data())});
  });
}

kvcache_status kvcache_export_entries(kvcache_page_allocator* allocator,
                                      const kvcache_entry* entries, size_t count) {
  return Guard(
      [&] { Check(Own(allocator, "kvcache_cache_export_payloads").Export(From(entries, count))); });
}

kvcache_status kvcache_import_entries(kvcache_page_allocator* allocator,
                                      const kvcache_entry* entries, size_t count) {
  return Guard(
      [&] { Check(Own(allocator, "kvcache_cache_import_payloads").Import(From(entries, count))); });
}

kvcache_status kvcache_pages_in_entry(const kvcache_page_allocator* allocator, int32_t group,
                                      int64_t* pages) {
  return Guard([&] { Required("pages", pages) = Check(Inspect(allocator).PagesInEntry(group)); });
}

kvcache_status kvcache_lookup(const kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                              kvcache_match* match) {
  return Guard([&] {
    const Match found = Check(Inspect(allocator).Lookup(PromptFrom(prompt)));
    Write("match", match, {0, found.tokens, found.host_tokens, found.shared_tokens});
  });
}

kvcache_status kvcache_drop_cached(kvcache_page_allocator* allocator) {
  return Do(allocator, [](auto& self) {
    self.DropCached();
    return absl::OkStatus();
  });
}

kvcache_status kvcache_invalidate(kvcache_page_allocator* allocator) {
  return Do(allocator, [](auto& self) {
    self.Invalidate();
    return absl::OkStatus();
  });
}

kvcache_status kvcache_find(const kvcache_page_allocator* allocator, const kvcache_entry* entry,
                            int32_t* tier) {
  return Guard([&] {
    const std::optional<Tier> found = Inspect(allocator).Find(From(entry, 1)[0]);
    Required("tier", tier) = found.has_value() ? static_cast<int32_t>(*found) : KVCACHE_TIER_NONE;
  });
}

int64_t kvcache_block_tokens(const kvcache_page_allocator* allocator) {
  return allocator != nullptr ? Inspect(allocator).block_tokens() : 0;
}

kvcache_status kvcache_take_events(kvcache_page_allocator* allocator,
                                   const kvcache_prefix_event* const** events, size_t* count) {
  return Guard([&] {
    using Listed = std::span<const kvcache_prefix_event* const>;
    Point(events, count, Listed());  // Or the events would be lost.
    std::vector<kvcache_prefix_event>& taken = Required("allocator", allocator).events;
    taken.clear();
    if (allocator->undelivered.empty()) {
      allocator->undelivered = Change(allocator, [](auto& self) { return self.TakeEvents(); });
    }
    for (const PrefixEvent& event : allocator->undelivered) {
      taken.push_back({sizeof(kvcache_prefix_event),
                       event.number,
                       event.stored ? 1 : 0,
                       static_cast<int32_t>(event.tier),
                       event.parent.has_value() ? 1 : 0,
                       {static_cast<int32_t>(event.entry.kind),
                        std::bit_cast<kvcache_prefix_key>(event.entry.key)},
                       std::bit_cast<kvcache_prefix_key>(event.parent.value_or(PrefixKey{}))});
    }
    allocator->listed_events.clear();
    for (const kvcache_prefix_event& event : taken) allocator->listed_events.push_back(&event);
    allocator->undelivered.clear();
    Point(events, count, Listed(allocator->listed_events));
  });
}

kvcache_status kvcache_keys_of(kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                               const kvcache_prefix_key** keys, size_t* count) {
  return Guard([&] {
    Required("allocator", allocator).keys = Check(Inspect(allocator).KeysOf(PromptFrom(prompt)));
    Point(keys, count, std::span<const PrefixKey>(allocator->keys));
  });
}

kvcache_status kvcache_published_keys(kvcache_page_allocator* allocator, uint64_t sequence,
                                      const kvcache_prefix_key** keys, size_t* count) {
  return Guard(
      [&] { Point(keys, count, Check(Inspect(allocator).PublishedKeys(SequenceId{sequence}))); });
}

kvcache_status kvcache_prometheus(kvcache_page_allocator* allocator, const char** text) {
  return Guard([&] {
    Required("allocator", allocator).text = ToPrometheus(Inspect(allocator).Metrics());
    Required("text", text) = allocator->text.c_str();
  });
}

kvcache_status kvcache_length(const kvcache_page_allocator* allocator, uint64_t sequence,
                              int64_t* length) {
  return Guard(
      [&] { Required("length", length) = Check(Inspect(allocator).Length(SequenceId{sequence})); });
}

kvcache_status kvcache_reserved_length(const kvcache_page_allocator* allocator, uint64_t sequence,
                                       int64_t* length) {
  return Guard([&] {
    Required("length", length) = Check(Inspect(allocator).ReservedLength(SequenceId{sequence}));
  });
}

kvcache_status kvcache_page_table(const kvcache_page_allocator* allocator, uint64_t sequence,
                                  int32_t group, const int32_t** pages, size_t* count) {
  return Guard([&] {
    Point(pages, count, Check(Inspect(allocator).PageTable(SequenceId{sequence}, group)));
  });
}

kvcache_status kvcache_free_pages(const kvcache_page_allocator* allocator, int32_t group,
                                  int64_t* pages) {
  return Guard([&] { Required("pages", pages) = Check(Inspect(allocator).FreePages(group)); });
}

kvcache_status kvcache_metric(const kvcache_page_allocator* allocator, const char* name,
                              int32_t group, int64_t* value) {
  return Guard(
      [&] { Required("value", value) = ValueOf(Inspect(allocator).Metrics(), name, group); });
}

kvcache_status kvcache_audit(const kvcache_page_allocator* allocator) {
  return Guard([&] { Check(Inspect(allocator).Audit()); });
}
