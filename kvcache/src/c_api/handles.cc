// Layouts, fault records and caches.

#include "c_api/convert.h"

using namespace kvcache;
using namespace kvcache::c_api;

namespace {

template <class Handle, class T>
void Adopt(const char* name, Handle** handle, T object) {
  Handle*& out = Required(name, handle);
  out = reinterpret_cast<Handle*>(new T(std::move(object)));
}

Cache& CacheFrom(kvcache_cache* cache) {
  return Required("cache", reinterpret_cast<Cache*>(cache));
}
const Cache& CacheFrom(const kvcache_cache* cache) {
  return Required("cache", reinterpret_cast<const Cache*>(cache));
}

void SetUnlessZero(int64_t& field, int64_t given) {
  if (given != 0) field = given;
}

CacheConfig ConfigFrom(const kvcache_cache_config* config) {
  const kvcache_cache_config given = Read("config", config);
  CacheConfig result{.device = DeviceFrom(given.device),
                     .memory = Optional("memory", given.memory)};
  for (int32_t i = 0; i < given.group_count; ++i) {
    const kvcache_cache_group group = Read("groups", (&Required("groups", given.groups))[i]);
    const auto layers = static_cast<int>(std::clamp<int64_t>(group.layers, INT32_MIN, INT32_MAX));
    result.groups.push_back(
        {From(group.keys).spec(), {}, layers != 0 ? layers : 1, group.num_pages});
    if (group.values != nullptr) result.groups.back().values = From(group.values).spec();
  }
  SetUnlessZero(result.max_batch_sequences, given.max_batch_sequences);
  SetUnlessZero(result.max_batch_tokens, given.max_batch_tokens);
  SetUnlessZero(result.max_sequence_tokens, given.max_sequence_tokens);
  if (given.log != nullptr) {
    result.log = [log = given.log, context = given.log_context](LogLevel level,
                                                                std::string_view message) {
      log(context, static_cast<int32_t>(level), std::string(message).c_str());
    };
  }
  return result;
}

}  // namespace

const char* kvcache_version() { return KVCACHE_VERSION; }

int32_t kvcache_cuda_device_count() {
  int32_t count = 0;
  Guard([&] { count = CudaDeviceCount(); });
  return count;
}

kvcache_status kvcache_faults_create(int32_t device, kvcache_faults** faults) {
  return Guard([&] { Adopt("faults", faults, Check(FaultRecord::Create(DeviceFrom(device)))); });
}

void kvcache_faults_destroy(kvcache_faults* faults) {
  delete reinterpret_cast<FaultRecord*>(faults);
}

kvcache_status kvcache_faults_read(const kvcache_faults* faults, void* stream,
                                   kvcache_fault_counts* counts) {
  return Guard([&] {
    const FaultCounts read = Check(From(faults).Read(static_cast<Stream>(stream)));
    Write("counts", counts,
          {0, read.bad_indices, read.last_bad_index, read.non_finite_values, read.bad_scales,
           read.duplicate_slots});
  });
}

kvcache_status kvcache_faults_check(const kvcache_faults* faults, void* stream) {
  return Guard([&] { Check(From(faults).Check(static_cast<Stream>(stream))); });
}

kvcache_status kvcache_faults_reset(kvcache_faults* faults, void* stream) {
  return Guard([&] {
    Check(Required("faults", reinterpret_cast<FaultRecord*>(faults))
              .Reset(static_cast<Stream>(stream)));
  });
}

kvcache_status kvcache_layout_create(const kvcache_layout_spec* spec, kvcache_layout** layout) {
  return Guard([&] {
    const kvcache_layout_spec given = Read("spec", spec);
    LayoutSpec result{.dim = given.dim};
    if (given.format != nullptr) result.format = Check(ParseFormat(given.format));
    if (given.head_order != nullptr) result.head_order = Check(ParseHeadOrder(given.head_order));
    SetUnlessZero(result.heads, given.heads);
    SetUnlessZero(result.rows_per_page, given.rows_per_page);
    Adopt("layout", layout, Check(PageLayout::Create(result)));
  });
}

kvcache_status kvcache_state_layout_create(const kvcache_compressor* compressor, int64_t dim,
                                           int32_t dtype, int64_t rows_per_page,
                                           kvcache_layout** layout) {
  return Guard([&] {
    LayoutSpec spec = Check(StateLayoutOf(From(compressor), dim, DTypeFrom(dtype)));
    SetUnlessZero(spec.rows_per_page, rows_per_page);
    Adopt("layout", layout, Check(PageLayout::Create(spec)));
  });
}

void kvcache_layout_destroy(kvcache_layout* layout) {
  delete reinterpret_cast<PageLayout*>(layout);
}

int64_t kvcache_layout_page_bytes(const kvcache_layout* layout) {
  return layout != nullptr ? From(layout).page_bytes() : 0;
}

int64_t kvcache_layout_bytes_per_token(const kvcache_layout* layout) {
  return layout != nullptr ? From(layout).bytes_per_token() : 0;
}

uint64_t kvcache_layout_fingerprint(const kvcache_layout* layout) {
  uint64_t fingerprint = 0;
  Guard([&] { fingerprint = From(layout).Fingerprint(); });
  return fingerprint;
}

kvcache_status kvcache_layout_offset(const kvcache_layout* layout, int64_t slot, int64_t head,
                                     int32_t plane, int64_t* offset) {
  return Guard([&] {
    Required("offset", offset) = Check(From(layout).OffsetOf(slot, head, PlaneFrom(plane)));
  });
}

kvcache_status kvcache_layout_plane(const kvcache_layout* layout, const kvcache_tensor* pages,
                                    int32_t plane, kvcache_tensor* view) {
  return Guard([&] {
    Write("view", view, Check(From(layout).PlaneOf(From("pages", pages), PlaneFrom(plane))));
  });
}

kvcache_status kvcache_layout_json(const kvcache_layout* layout, char* text, size_t capacity) {
  return Guard([&] {
    const std::string json = From(layout).ToJson();
    if (json.size() >= capacity) {
      throw Failure(internal::Invalid("capacity: got ", capacity, ", needs ", json.size() + 1));
    }
    std::memcpy(&Required("text", text), json.c_str(), json.size() + 1);
  });
}

kvcache_status kvcache_cache_bytes_needed(const kvcache_cache_config* config, int64_t* bytes) {
  return Guard(
      [&] { Required("bytes", bytes) = Check(Cache::BytesNeeded(ConfigFrom(config).groups)); });
}

kvcache_status kvcache_cache_create(const kvcache_cache_config* config, kvcache_cache** cache) {
  return Guard([&] { Adopt("cache", cache, Check(Cache::Create(ConfigFrom(config)))); });
}

void kvcache_cache_destroy(kvcache_cache* cache) { delete reinterpret_cast<Cache*>(cache); }

kvcache_status kvcache_cache_add_sequence(kvcache_cache* cache, uint64_t* sequence) {
  return Guard([&] {
    uint64_t& out = Required("sequence", sequence);
    out = static_cast<uint64_t>(Check(CacheFrom(cache).AddSequence()));
  });
}

kvcache_status kvcache_cache_reserve(kvcache_cache* cache, size_t count, const uint64_t* sequences,
                                     const int64_t* tokens, void* stream) {
  return Guard([&] {
    std::vector<Growth> batch(count);
    for (size_t i = 0; i < count; ++i) {
      batch[i] = {SequenceId{(&Required("sequences", sequences))[i]},
                  (&Required("tokens", tokens))[i]};
    }
    Check(CacheFrom(cache).Reserve(batch, static_cast<Stream>(stream)));
  });
}

kvcache_status kvcache_cache_release(kvcache_cache* cache, uint64_t sequence) {
  return Guard([&] { Check(CacheFrom(cache).Release(SequenceId{sequence})); });
}

kvcache_status kvcache_cache_batch(const kvcache_cache* cache, int32_t group, int64_t sequences,
                                   int64_t tokens, kvcache_tensor* slots,
                                   kvcache_tensor* page_table, kvcache_tensor* lengths) {
  return Guard([&] {
    Check(CacheFrom(cache).LayerAt({.group = group}));
    const Batch batch = Check(CacheFrom(cache).PaddedBatch(sequences, tokens));
    if (slots != nullptr) Write("slots", slots, batch.slots(group));
    if (page_table != nullptr) Write("page_table", page_table, batch.page_table(group));
    if (lengths != nullptr) Write("lengths", lengths, batch.lengths);
  });
}

kvcache_status kvcache_cache_layer(const kvcache_cache* cache, int32_t group, int32_t layer,
                                   int32_t part, const kvcache_layout** layout,
                                   kvcache_tensor* pages) {
  return Guard([&] {
    if (part != KVCACHE_KEYS && part != KVCACHE_VALUES) {
      throw Failure(
          internal::Invalid("part: got ", part, ", needs KVCACHE_KEYS or KVCACHE_VALUES"));
    }
    const Cache::Layer found =
        Check(CacheFrom(cache).LayerAt({layer, static_cast<Part>(part), group}));
    if (pages != nullptr) Write("pages", pages, found.pages);
    if (layout != nullptr) *layout = reinterpret_cast<const kvcache_layout*>(found.layout);
  });
}

kvcache_faults* kvcache_cache_faults(const kvcache_cache* cache) {
  return cache != nullptr ? reinterpret_cast<kvcache_faults*>(&CacheFrom(cache).faults()) : nullptr;
}

kvcache_status kvcache_cache_length(const kvcache_cache* cache, uint64_t sequence,
                                    int64_t* length) {
  return Guard([&] {
    Required("length", length) = Check(CacheFrom(cache).allocator().Length(SequenceId{sequence}));
  });
}

kvcache_status kvcache_cache_free_pages(const kvcache_cache* cache, int32_t group, int64_t* pages) {
  return Guard(
      [&] { Required("pages", pages) = Check(CacheFrom(cache).allocator().FreePages(group)); });
}
