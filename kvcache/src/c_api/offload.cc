#include "c_api/allocators.h"
#include "c_api/record_stores.h"

using namespace kvcache;
using namespace kvcache::c_api;

struct kvcache_offload_index {
  OffloadIndex index;
  std::vector<int32_t> pages{};
  std::string text{};
};

struct kvcache_offload_pool {
  OffloadPool pool;
  std::string text{};
};

struct kvcache_offload_job {
  OffloadJob job;
};

namespace {

std::vector<std::string> BlockKeysFrom(const kvcache_block_keys* keys) {
  const kvcache_block_keys given = Read("keys", keys);
  Check(internal::CheckRange("key_bytes", static_cast<int64_t>(given.key_bytes), 1,
                             kMaxBlockKeyBytes));
  const char* first = ArrayOf("keys", static_cast<const char*>(given.bytes), given.count).data();
  std::vector<std::string> result;
  result.reserve(given.count);
  for (size_t i = 0; i < given.count; ++i) {
    result.emplace_back(first + i * given.key_bytes, given.key_bytes);
  }
  return result;
}

std::vector<EngineGroup> EngineGroupsFrom(const kvcache_engine_layer* const* layers, size_t count) {
  std::vector<EngineGroup> groups;
  for (const kvcache_engine_layer* layer : ArrayOf("layers", layers, count)) {
    const kvcache_engine_layer given = Read("layers", layer);
    const int64_t next = std::ssize(groups);
    Check(internal::CheckRange("group", given.group, std::max<int64_t>(next - 1, 0), next));
    groups.resize(given.group + 1);
    EngineLayer& added = groups.back().emplace_back(From("pages", given.pages));
    if (given.layout != nullptr) added.layout = From(given.layout).spec();
  }
  return groups;
}

std::span<const int32_t> HostPagesFrom(const OffloadPool& pool, int32_t group, const int32_t* pages,
                                       size_t count) {
  Check(internal::CheckRange("group", group, 0, std::ssize(pool.pages_per_block()) - 1));
  return RowsOf("pages", pages, count, pool.pages_per_block()[group]);
}

kvcache_status ChangeBlocks(kvcache_offload_index* index, const kvcache_block_keys* keys,
                            absl::Status (OffloadIndex::*change)(BlockKeys)) {
  return Guard([&] { Check((Required("index", index).index.*change)(BlockKeysFrom(keys))); });
}

kvcache_status MoveBlocks(kvcache_offload_pool* handle, int32_t group, const int32_t* blocks,
                          size_t count, const int32_t* pages, void* stream,
                          decltype(&OffloadPool::Offload) move) {
  return Guard([&] {
    OffloadPool& pool = Required("pool", handle).pool;
    Check((pool.*move)(group, ArrayOf("blocks", blocks, count),
                       HostPagesFrom(pool, group, pages, count), static_cast<Stream>(stream)));
  });
}

kvcache_status MoveRecords(kvcache_offload_pool* handle, int32_t group,
                           const kvcache_block_keys* keys, const int32_t* pages,
                           kvcache_offload_job** job, decltype(&OffloadPool::Fetch) start) {
  return Guard([&] {
    kvcache_offload_job*& out = Required("job", job);
    OffloadPool& pool = Required("pool", handle).pool;
    const std::vector<std::string> names = BlockKeysFrom(keys);
    out = new kvcache_offload_job{
        Check((pool.*start)(group, names, HostPagesFrom(pool, group, pages, names.size())))};
  });
}

}  // namespace

kvcache_status kvcache_offload_index_create(const kvcache_offload_shape* shape,
                                            const char* eviction, kvcache_offload_index** index) {
  return Guard([&] {
    kvcache_offload_index*& out = Required("index", index);
    const kvcache_offload_shape given = Read("shape", shape);
    const auto counts = ArrayOf("pages_per_block", given.pages_per_block, given.groups);
    OffloadIndexOptions options{given.num_pages, {counts.begin(), counts.end()}};
    if (eviction != nullptr) options.eviction = Check(ParseEviction(eviction));
    out = new kvcache_offload_index{Check(OffloadIndex::Create(options))};
  });
}

void kvcache_offload_index_destroy(kvcache_offload_index* index) { delete index; }

kvcache_status kvcache_offload_index_find(const kvcache_offload_index* index,
                                          const kvcache_block_keys* keys, int32_t* states) {
  return Guard([&] {
    const OffloadIndex& self = Required("index", index).index;
    for (const std::string& key : BlockKeysFrom(keys)) {
      Required("states", states) = static_cast<int32_t>(self.Find(key));
      ++states;
    }
  });
}

kvcache_status kvcache_offload_index_hold(kvcache_offload_index* index,
                                          const kvcache_block_keys* keys, size_t* held) {
  return Guard([&] {
    size_t& out = Required("held", held);
    out = Required("index", index).index.Hold(BlockKeysFrom(keys));
  });
}

kvcache_status kvcache_offload_index_reserve(kvcache_offload_index* index, int32_t group,
                                             const kvcache_block_keys* keys, const void* parent,
                                             size_t* held, uint8_t* fresh) {
  return Guard([&] {
    size_t& out = Required("held", held);
    const std::vector<std::string> names = BlockKeysFrom(keys);
    ArrayOf("fresh", fresh, names.size());
    const std::string_view before(static_cast<const char*>(parent),
                                  parent != nullptr ? Read("keys", keys).key_bytes : 0);
    const Reservation reservation =
        Check(Required("index", index).index.Reserve(group, names, before));
    out = reservation.held;
    std::fill_n(fresh, names.size(), 0);
    for (const int64_t i : reservation.fresh) fresh[i] = 1;
  });
}

kvcache_status kvcache_offload_index_pages_of(kvcache_offload_index* index,
                                              const kvcache_block_keys* keys, const int32_t** pages,
                                              size_t* count) {
  return Guard([&] {
    kvcache_offload_index& self = Required("index", index);
    self.pages = Check(self.index.PagesOf(BlockKeysFrom(keys)));
    Point(pages, count, std::span<const int32_t>(self.pages));
  });
}

kvcache_status kvcache_offload_index_commit(kvcache_offload_index* index,
                                            const kvcache_block_keys* keys) {
  return ChangeBlocks(index, keys, &OffloadIndex::Commit);
}

kvcache_status kvcache_offload_index_abort(kvcache_offload_index* index,
                                           const kvcache_block_keys* keys) {
  return ChangeBlocks(index, keys, &OffloadIndex::Abort);
}

kvcache_status kvcache_offload_index_release(kvcache_offload_index* index,
                                             const kvcache_block_keys* keys) {
  return ChangeBlocks(index, keys, &OffloadIndex::Release);
}

kvcache_status kvcache_offload_index_drop_cached(kvcache_offload_index* index) {
  return Guard([&] { Required("index", index).index.DropCached(); });
}

kvcache_status kvcache_offload_index_metric(const kvcache_offload_index* index, const char* name,
                                            int64_t* value) {
  return Guard([&] {
    Required("value", value) = ValueOf(Required("index", index).index.Metrics(), name, -1);
  });
}

kvcache_status kvcache_offload_index_prometheus(kvcache_offload_index* index,
                                                const kvcache_label* labels, size_t count,
                                                const char** text) {
  return Guard([&] {
    kvcache_offload_index& self = Required("index", index);
    self.text = PrometheusOf(self.index.Metrics(), labels, count);
    Required("text", text) = self.text.c_str();
  });
}

kvcache_status kvcache_offload_pool_create(const kvcache_engine_layer* const* layers, size_t count,
                                           const kvcache_offload_pool_options* options,
                                           kvcache_offload_pool** pool) {
  return Guard([&] {
    kvcache_offload_pool*& out = Required("pool", pool);
    const kvcache_offload_pool_options given = Read("options", options);
    OffloadPoolOptions chosen;
    chosen.bytes = given.bytes;
    chosen.queue = From(given.queue);
    chosen.log = LogFrom(given.log, given.log_context);
    if (given.compress != nullptr) chosen.compress = Check(ParseFormat(given.compress));
    if (given.store != nullptr) {
      chosen.store = given.store->store;
      chosen.origin = From(given.origin);
    }
    out = new kvcache_offload_pool{
        Check(OffloadPool::Create(EngineGroupsFrom(layers, count), chosen))};
  });
}

void kvcache_offload_pool_destroy(kvcache_offload_pool* pool) { delete pool; }

kvcache_status kvcache_offload_pool_shape(const kvcache_offload_pool* pool,
                                          kvcache_offload_shape* shape) {
  return Guard([&] {
    const OffloadPool& self = Required("pool", pool).pool;
    Write("shape", shape,
          {0, self.num_pages(), self.page_bytes(), self.pages_per_block().size(),
           self.pages_per_block().data(), self.block_bytes().data()});
  });
}

kvcache_status kvcache_offload_pool_offload(kvcache_offload_pool* pool, int32_t group,
                                            const int32_t* blocks, size_t count,
                                            const int32_t* pages, void* stream) {
  return MoveBlocks(pool, group, blocks, count, pages, stream, &OffloadPool::Offload);
}

kvcache_status kvcache_offload_pool_onload(kvcache_offload_pool* pool, int32_t group,
                                           const int32_t* blocks, size_t count,
                                           const int32_t* pages, void* stream) {
  return MoveBlocks(pool, group, blocks, count, pages, stream, &OffloadPool::Onload);
}

kvcache_status kvcache_offload_pool_find(kvcache_offload_pool* pool, int32_t group,
                                         const kvcache_block_keys* keys,
                                         kvcache_offload_job** job) {
  return Guard([&] {
    kvcache_offload_job*& out = Required("job", job);
    out = new kvcache_offload_job{
        Check(Required("pool", pool).pool.Find(group, BlockKeysFrom(keys)))};
  });
}

kvcache_status kvcache_offload_pool_fetch(kvcache_offload_pool* pool, int32_t group,
                                          const kvcache_block_keys* keys, const int32_t* pages,
                                          kvcache_offload_job** job) {
  return MoveRecords(pool, group, keys, pages, job, &OffloadPool::Fetch);
}

kvcache_status kvcache_offload_pool_save(kvcache_offload_pool* pool, int32_t group,
                                         const kvcache_block_keys* keys, const int32_t* pages,
                                         kvcache_offload_job** job) {
  return MoveRecords(pool, group, keys, pages, job, &OffloadPool::Save);
}

kvcache_status kvcache_offload_pool_metric(const kvcache_offload_pool* pool, const char* name,
                                           int64_t* value) {
  return Guard(
      [&] { Required("value", value) = ValueOf(Required("pool", pool).pool.Metrics(), name, -1); });
}

kvcache_status kvcache_offload_pool_prometheus(kvcache_offload_pool* pool,
                                               const kvcache_label* labels, size_t count,
                                               const char** text) {
  return Guard([&] {
    kvcache_offload_pool& self = Required("pool", pool);
    self.text = PrometheusOf(self.pool.Metrics(), labels, count);
    Required("text", text) = self.text.c_str();
  });
}

kvcache_status kvcache_offload_job_done(const kvcache_offload_job* job, int32_t* done) {
  return Guard([&] { Required("done", done) = Required("job", job).job.Done() ? 1 : 0; });
}

kvcache_status kvcache_offload_job_wait(const kvcache_offload_job* job, const uint8_t** flags) {
  return Guard([&] {
    const uint8_t*& out = Required("flags", flags);
    out = Required("job", job).job.Wait().data();
  });
}

void kvcache_offload_job_destroy(kvcache_offload_job* job) { delete job; }
