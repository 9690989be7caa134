// What only caches do.

#include "c_api/caches.h"

using namespace kvcache;
using namespace kvcache::c_api;

namespace {

std::vector<LayerCoding> CodingsFrom(const char* name, const kvcache_decode_options* const* given,
                                     size_t count) {
  std::vector<LayerCoding> codings;
  for (const kvcache_decode_options* one : ArrayOf(name, given, count))
    codings.push_back(From(one));
  return codings;
}

CacheConfig ConfigFrom(const kvcache_cache_config* config) {
  const kvcache_cache_config given = Read("config", config);
  CacheConfig result{.device = DeviceFrom(given.device),
                     .memory = Optional("memory", given.memory),
                     .allocator = From(given.allocator)};
  for (const kvcache_cache_group* group : ArrayOf("groups", given.groups, given.group_count))
    result.groups.push_back(From(group));
  SetUnlessZero(result.max_batch_sequences, given.max_batch_sequences);
  SetUnlessZero(result.max_batch_tokens, given.max_batch_tokens);
  SetUnlessZero(result.max_sequence_tokens, given.max_sequence_tokens);
  result.log = LogFrom(given.log, given.log_context);
  return result;
}

// For the enumerations that have two values.
template <class Enum>
Enum Either(const char* name, int32_t value, const char* choices) {
  if (value == 0 || value == 1) return static_cast<Enum>(value);
  throw Failure(internal::Invalid(name, ": got ", value, ", needs ", choices));
}

Site SiteFrom(int32_t group, int32_t layer, int32_t part) {
  return {layer, Either<Part>("part", part, "KVCACHE_PART_KEYS or KVCACHE_PART_VALUES"), group};
}

void WriteBatch(const Batch& all, int32_t group, const kvcache_batch* batch) {
  const kvcache_batch out = Read("batch", batch);
  if (group < 0 || group >= std::ssize(all.groups)) {
    throw Failure(internal::Invalid("group: got ", group, ", needs 0 to ", all.groups.size() - 1));
  }
  const Batch::Group& own = all.groups[group];
  for (const auto& [to, view] :
       std::initializer_list<std::pair<kvcache_tensor_view*, const TensorView&>>{
           {out.slots, own.slots},
           {out.page_table, own.page_table},
           {out.rows, own.rows},
           {out.csr_offsets, own.csr_offsets},
           {out.csr_pages, own.csr_pages},
           {out.last_page_rows, own.last_page_rows},
           {out.read_slots, own.read_slots},
           {out.write_slots, own.write_slots},
           {out.row_offsets, own.row_offsets},
           {out.tree_mask, all.tree_mask},
           {out.lengths, all.lengths},
           {out.offsets, all.offsets},
           {out.starts, all.starts},
           {out.unsettled, all.unsettled},
           {out.positions, all.positions}}) {
    if (to != nullptr) Write("batch", to, view);
  }
  if (out.max_length != nullptr) *out.max_length = all.max_length;
  if (out.total_rows != nullptr) *out.total_rows = own.total_rows;
}

template <class Call>
kvcache_status Reserve(kvcache_cache* cache, int32_t loads, uint64_t* step, const Call& call) {
  return Guard([&] {
    uint64_t& out = Required("step", step);
    Batch reserved = Check(
        call(From(cache),
             Either<Loads>("loads", loads, "KVCACHE_LOADS_BEFORE_STEP or KVCACHE_LOADS_BY_LAYER")));
    out = static_cast<uint64_t>(reserved.step);
    cache->latest = std::move(reserved);
  });
}

// The caller's own mask, or else the cache's if the latest batch has trees.
void AddTreeMask(const kvcache_cache& cache, const kvcache_batch& batch, const TensorView& query,
                 Batch& views) {
  if (batch.tree_mask != nullptr) {
    views.tree_mask = From("tree_mask", batch.tree_mask);
    views.has_trees = true;
  } else if (!views.has_trees && cache.latest.has_value() && cache.latest->has_trees) {
    views.tree_mask = Check(cache.cache.PaddedBatch(0, query.shape[0])).tree_mask;
    views.has_trees = true;
  }
}

}  // namespace

CacheGroup c_api::From(const kvcache_cache_group* group) {
  const kvcache_cache_group given = Read("groups", group);
  const auto layers = static_cast<int>(std::clamp<int64_t>(given.layers, INT32_MIN, INT32_MAX));
  CacheGroup result{
      .layers = layers != 0 ? layers : 1,
      .num_pages = given.num_pages,
      .ratio = given.ratio != 0 ? given.ratio : 1,
      .window = From(given.window),
      .host_pages = given.host_pages,
      .key_coding = CodingsFrom("key_coding", given.key_coding, given.key_coding_count),
      .value_coding = CodingsFrom("value_coding", given.value_coding, given.value_coding_count),
      .keep_first = given.keep_first,
      .keep_recent = given.keep_recent,
      .keep_pages = given.keep_pages,
      .keep_host_pages = given.keep_host_pages,
      .recurrence = From(given.recurrence).value_or(Recurrence{})};
  if (given.keys != nullptr || given.state_count == 0) result.keys = From(given.keys).spec();
  if (given.values != nullptr) result.values = From(given.values).spec();
  if (given.keep_format != nullptr) result.keep_format = Check(ParseFormat(given.keep_format));
  for (const kvcache_state_tensor* listed : ArrayOf("state", given.state, given.state_count)) {
    const kvcache_state_tensor tensor = Read("state", listed);
    Check(internal::CheckRange("rank", tensor.rank, 0, kMaxRank - 1));
    const auto shape = ArrayOf("shape", tensor.shape, tensor.rank);
    result.state.push_back({DTypeFrom(tensor.dtype), {shape.begin(), shape.end()}});
  }
  return result;
}

kvcache_status kvcache_cache_bytes_needed(const kvcache_cache_config* config, int64_t* bytes) {
  return Guard(
      [&] { Required("bytes", bytes) = Check(Cache::BytesNeeded(ConfigFrom(config).groups)); });
}

kvcache_status kvcache_cache_create(const kvcache_cache_config* config, kvcache_cache** cache) {
  return Guard([&] {
    kvcache_cache*& out = Required("cache", cache);
    out = new kvcache_cache{Check(Cache::Create(ConfigFrom(config)))};
  });
}

void kvcache_cache_destroy(kvcache_cache* cache) { delete cache; }

kvcache_page_allocator* kvcache_cache_allocator(kvcache_cache* cache) {
  return cache != nullptr ? &cache->allocator : nullptr;
}

kvcache_status kvcache_cache_reserve(kvcache_cache* cache, const kvcache_growth* batch,
                                     size_t count, void* stream, int32_t loads, uint64_t* step) {
  return Reserve(cache, loads, step, [&](Cache& self, Loads when) {
    return self.Reserve(From(batch, count), static_cast<Stream>(stream), when);
  });
}

kvcache_status kvcache_cache_reserve_trees(kvcache_cache* cache, const kvcache_growth* batch,
                                           size_t count, const int32_t* parents,
                                           size_t parent_count, void* stream, int32_t loads,
                                           uint64_t* step) {
  return Reserve(cache, loads, step, [&](Cache& self, Loads when) {
    return self.ReserveTrees(From(batch, count), ArrayOf("parents", parents, parent_count),
                             static_cast<Stream>(stream), when);
  });
}

kvcache_status kvcache_cache_batch(const kvcache_cache* cache, int32_t group,
                                   const kvcache_batch* batch) {
  return Guard([&] {
    const std::optional<Batch>& latest = Required("cache", cache).latest;
    if (!latest.has_value()) {
      throw Failure(
          internal::Invalid("cache: got one with no batch, needs kvcache_cache_reserve first"));
    }
    WriteBatch(*latest, group, batch);
  });
}

kvcache_status kvcache_cache_padded_batch(const kvcache_cache* cache, int32_t group,
                                          int64_t sequences, int64_t tokens,
                                          const kvcache_batch* batch) {
  return Guard(
      [&] { WriteBatch(Check(From(cache).PaddedBatch(sequences, tokens)), group, batch); });
}

kvcache_status kvcache_cache_await_layer(const kvcache_cache* cache, int32_t group, int32_t layer,
                                         void* stream) {
  return Guard([&] {
    Check(From(cache).AwaitLayer({.layer = layer, .group = group}, static_cast<Stream>(stream)));
  });
}

kvcache_status kvcache_cache_store(const kvcache_cache* cache, int32_t group, int32_t layer,
                                   int32_t part, const kvcache_tensor_view* slots,
                                   const kvcache_tensor_view* rows, const kvcache_launch* launch,
                                   const kvcache_encode_options* options) {
  return Guard([&] {
    Check(From(cache).Store(SiteFrom(group, layer, part), From("slots", slots), From("rows", rows),
                            From(launch), From(options)));
  });
}

kvcache_status kvcache_cache_store_kv(const kvcache_cache* cache, int32_t group, int32_t layer,
                                      const kvcache_tensor_view* slots,
                                      const kvcache_tensor_view* keys,
                                      const kvcache_tensor_view* values,
                                      const kvcache_launch* launch,
                                      const kvcache_encode_options* key_options,
                                      const kvcache_encode_options* value_options) {
  return Guard([&] {
    Check(From(cache).StoreKv({.layer = layer, .group = group}, From("slots", slots),
                              From("keys", keys), From("values", values), From(launch),
                              From(key_options), From(value_options)));
  });
}

kvcache_status kvcache_cache_dequantize(const kvcache_cache* cache, int32_t group, int32_t layer,
                                        int32_t part, const kvcache_selection* selection,
                                        const kvcache_tensor_view* out,
                                        const kvcache_launch* launch,
                                        const kvcache_decode_options* options) {
  return Guard([&] {
    Check(From(cache).Dequantize(SiteFrom(group, layer, part), From(selection), From("out", out),
                                 From(launch), From(options)));
  });
}

kvcache_status kvcache_cache_attend(const kvcache_cache* cache, int32_t group, int32_t layer,
                                    const kvcache_batch* batch, const kvcache_tensor_view* query,
                                    const kvcache_tensor_view* out, const kvcache_launch* launch,
                                    const kvcache_attention_options* options, int64_t window) {
  const kvcache_cache_source source{sizeof source, group, layer, batch, nullptr, window};
  const kvcache_cache_source* sources = &source;
  return kvcache_cache_attend_sources(cache, &sources, 1, query, out, launch, options);
}

kvcache_status kvcache_cache_attend_sources(const kvcache_cache* cache,
                                            const kvcache_cache_source* const* sources,
                                            size_t source_count, const kvcache_tensor_view* query,
                                            const kvcache_tensor_view* out,
                                            const kvcache_launch* launch,
                                            const kvcache_attention_options* options) {
  return Guard([&] {
    Batch views;  // The sources are of one step, so any of them may give its optional parts.
    views.max_length = PageAllocator::kMaxLength;
    const auto convert = [&](const kvcache_cache_source* source) {
      const kvcache_cache_source given = Read("sources", source);
      const Site site{.layer = given.layer, .group = given.group};
      Check(From(cache).LayerAt(site));
      const kvcache_batch batch = Read("batch", given.batch);
      views.lengths = From("lengths", batch.lengths);
      views.offsets = From("offsets", batch.offsets);
      AddTreeMask(*cache, batch, From("query", query), views);
      if (batch.max_length != nullptr) views.max_length = *batch.max_length;
      const std::optional<int> exact = From(cache).ExactGroupOf(site.group);
      views.groups.resize(std::max<size_t>(views.groups.size(), exact.value_or(site.group) + 1));
      const TensorView& table = views.groups[site.group].page_table =
          From("page_table", batch.page_table);
      if (exact.has_value()) {
        views.groups[*exact] = Check(From(cache).PaddedBatch(table.shape[0], 0)).groups[*exact];
      }
      return CacheSource{site, Optional("slots", given.slots), UnlessZero(given.window),
                         given.value_dim};
    };
    const auto list = ListFrom<kMaxAttentionSources>("sources", sources, source_count, convert);
    Check(From(cache).AttendSources(std::span(list).first(source_count), views,
                                    From("query", query), From("out", out), From(launch),
                                    From(options)));
  });
}

kvcache_status kvcache_cache_attention_workspace(const kvcache_cache* cache,
                                                 kvcache_tensor_view* workspace) {
  return Guard([&] { Write("workspace", workspace, Check(From(cache).AttentionWorkspace())); });
}

int32_t kvcache_cache_exact_group_of(const kvcache_cache* cache, int32_t group) {
  return cache != nullptr ? cache->cache.ExactGroupOf(group).value_or(-1) : -1;
}

kvcache_status kvcache_cache_layer_at(const kvcache_cache* cache, int32_t group, int32_t layer,
                                      int32_t part, const kvcache_page_layout** layout,
                                      kvcache_tensor_view* pages) {
  return Guard([&] {
    const Cache::Layer found = Check(From(cache).LayerAt(SiteFrom(group, layer, part)));
    if (pages != nullptr) Write("pages", pages, found.pages);
    if (layout != nullptr) *layout = reinterpret_cast<const kvcache_page_layout*>(found.layout);
  });
}

kvcache_status kvcache_cache_state_at(const kvcache_cache* cache, int32_t group, int32_t layer,
                                      int32_t tensor, kvcache_tensor_view* state) {
  return Guard([&] {
    Write("state", state, Check(From(cache).StateAt({.layer = layer, .group = group}, tensor)));
  });
}

kvcache_fault_record* kvcache_cache_faults(const kvcache_cache* cache) {
  return cache != nullptr ? reinterpret_cast<kvcache_fault_record*>(&cache->cache.faults())
                          : nullptr;
}

kvcache_status kvcache_cache_memory(const kvcache_cache* cache, int32_t tier,
                                    kvcache_tensor_view* memory) {
  return Guard([&] {
    Write(
        "memory", memory,
        From(cache).memory(Either<Tier>("tier", tier, "KVCACHE_TIER_DEVICE or KVCACHE_TIER_HOST")));
  });
}

uint64_t kvcache_cache_fingerprint(const kvcache_cache* cache) {
  return cache != nullptr ? cache->cache.Fingerprint() : 0;
}

int64_t kvcache_cache_payload_bytes(const kvcache_cache* cache, int32_t kind) {
  if (cache == nullptr || (kind != KVCACHE_ENTRY_BLOCK && kind != KVCACHE_ENTRY_CHECKPOINT))
    return 0;
  return cache->cache.PayloadBytes(static_cast<EntryKind>(kind));
}

kvcache_status kvcache_cache_export_payloads(kvcache_cache* cache, const kvcache_entry* entries,
                                             size_t count, const kvcache_tensor_view* payloads,
                                             void* stream) {
  return Guard([&] {
    Check(From(cache).Export(From(entries, count), From("payloads", payloads),
                             static_cast<Stream>(stream)));
  });
}

kvcache_status kvcache_cache_import_payloads(kvcache_cache* cache, const kvcache_entry* entries,
                                             size_t count, const kvcache_tensor_view* payloads,
                                             void* stream) {
  return Guard([&] {
    Check(From(cache).Import(From(entries, count), From("payloads", payloads),
                             static_cast<Stream>(stream)));
  });
}
