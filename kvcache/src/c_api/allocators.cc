// Sequences and prefixes, of allocators and caches.

#include "c_api/allocators.h"

#include <bit>

using namespace kvcache;
using namespace kvcache::c_api;
using internal::Invalid;

namespace {

template <class Call>
kvcache_status MakeSequence(kvcache_page_allocator* allocator, const char* name, uint64_t* sequence,
                            const Call& call) {
  return Guard([&] {
    uint64_t& out = Required(name, sequence);
    out = static_cast<uint64_t>(Change(allocator, call));
  });
}

std::string_view SaltFrom(const char* salt, size_t size) {
  if (size == 0) return TextOrEmpty(salt);
  return {ArrayOf("salt", salt, size).data(), size};
}

void WriteMatch(kvcache_match* out, const Match& match) {
  Write("match", out,
        {0, match.tokens, match.host_tokens, match.shared_tokens, match.pending_tokens});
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
  media_ = MediaFrom(given.media, given.media_count);
  prompt_ = {ArrayOf("tokens", given.tokens, given.token_count), TextOrEmpty(given.model),
             TextOrEmpty(given.adapter), SaltFrom(given.salt, given.salt_size), media_};
  if (given.max_hit != nullptr) prompt_.max_hit = *given.max_hit;
  prompt_.preempted = given.preempted != 0;
  prompt_.priority = static_cast<int>(std::clamp<int64_t>(given.priority, INT32_MIN, INT32_MAX));
  prompt_.priority_seconds = UnlessZero(given.priority_seconds);
  prompt_.lifetime_seconds = UnlessZero(given.lifetime_seconds);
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
  AllocatorOptions result{.max_events = given.max_events,
                          .detailed_events = given.detailed_events != 0};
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
  return MakeSequence(allocator, "sequence", sequence,
                      [&](auto& self) { return self.AddSequence(PromptFrom(prompt)); });
}

kvcache_status kvcache_pin(kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                           uint64_t* sequence) {
  return MakeSequence(allocator, "sequence", sequence,
                      [&](auto& self) { return self.Pin(PromptFrom(prompt)); });
}

kvcache_status kvcache_fork(kvcache_page_allocator* allocator, uint64_t sequence, int64_t length,
                            uint64_t* child) {
  return MakeSequence(allocator, "child", child, [&](auto& self) {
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

kvcache_status kvcache_append_batch(kvcache_page_allocator* allocator, const uint64_t* sequences,
                                    const int64_t* positions, size_t count, const int32_t* tokens,
                                    size_t width) {
  return Do(allocator, [&](auto& self) {
    const auto ids = ArrayOf("sequences", Alike<SequenceId>(sequences), count);
    return self.AppendBatch(ids, ArrayOf("positions", positions, count),
                            RowsOf("tokens", tokens, count, width));
  });
}

kvcache_status kvcache_catch_up(kvcache_page_allocator* allocator, uint64_t sequence,
                                kvcache_match* match) {
  return Guard([&] {
    WriteMatch(match, {});  // No failure may follow the call.
    WriteMatch(match,
               Change(allocator, [&](auto& self) { return self.CatchUp(SequenceId{sequence}); }));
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

kvcache_status kvcache_lookup(const kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                              kvcache_match* match) {
  return Guard([&] { WriteMatch(match, Check(Inspect(allocator).Lookup(PromptFrom(prompt)))); });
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

kvcache_status kvcache_drop_prefixes(kvcache_page_allocator* allocator,
                                     const kvcache_prefix_owner* owner) {
  return Do(allocator, [&](auto& self) {
    const kvcache_prefix_owner given = Read("owner", owner);
    PrefixOwner whose;
    if (given.salt != nullptr) whose.salt = SaltFrom(given.salt, given.salt_size);
    if (given.adapter != nullptr) whose.adapter = given.adapter;
    return self.DropPrefixes(whose);
  });
}

kvcache_status kvcache_set_time(kvcache_page_allocator* allocator, double seconds) {
  return Do(allocator, [&](auto& self) { return self.SetTime(seconds); });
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

kvcache_status kvcache_audit(const kvcache_page_allocator* allocator) {
  return Guard([&] { Check(Inspect(allocator).Audit()); });
}
