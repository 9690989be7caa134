#include <atomic>

#include "kvcache/c_api.h"
#include "tiers/support.h"

namespace kvcache::test {
namespace {

void Ok(kvcache_status status, std::source_location at = std::source_location::current()) {
  if (status != KVCACHE_OK) FAIL("line " << at.line() << ": " << kvcache_last_error());
}

template <class T>
using Handle = std::unique_ptr<T, void (*)(T*)>;

// A store as a C user writes one. It has no room for the key "full".
struct UserStore {
  static void Call(void* context, const kvcache_store_batch* batch) {
    auto& self = *static_cast<UserStore*>(context);
    const std::scoped_lock lock(self.mutex);
    for (size_t i = 0; i < batch->count; ++i) {
      const std::string key = batch->keys[i];
      auto* bytes = static_cast<uint8_t*>(batch->bytes[i]);
      if (key == "full" || self.broken) {
        batch->statuses[i] = self.broken ? 99 : KVCACHE_KEY_FULL;
        batch->errors[i] = "no room";
        continue;
      }
      if (batch->op == KVCACHE_STORE_PUT) self.values[key].assign(bytes, bytes + batch->lengths[i]);
      batch->statuses[i] = self.values.contains(key) ? KVCACHE_KEY_OK : KVCACHE_KEY_MISSING;
      if (batch->op != KVCACHE_STORE_GET || !self.values.contains(key)) continue;
      batch->sizes[i] = std::ssize(self.values[key]);
      std::copy_n(self.values[key].begin(), std::min(batch->sizes[i], batch->lengths[i]), bytes);
    }
  }

  Handle<kvcache_record_store> Open() {
    const kvcache_store_callbacks callbacks{
        sizeof(callbacks), "user", this, Call,
        [](void* context) { ++static_cast<UserStore*>(context)->destroyed; }};
    kvcache_record_store* store = nullptr;
    Ok(kvcache_record_store_create(&callbacks, &store));
    return {store, kvcache_record_store_destroy};
  }

  std::mutex mutex;
  std::map<std::string, Bytes> values;
  std::atomic<bool> broken = false;
  std::atomic<int> destroyed = 0;
};

// A cache of bf16 rows of 16, and a prompt of two pages and a token.
struct CCache {
  CCache() {
    const kvcache_layout_spec spec{sizeof(spec), "bf16", 16};
    kvcache_page_layout* layout = nullptr;
    Ok(kvcache_page_layout_create(&spec, &layout));
    const kvcache_cache_group group{sizeof(group), layout, nullptr, 1, 4};
    const kvcache_cache_group* groups[] = {&group};
    const kvcache_cache_config config{sizeof(config), groups, 1, KVCACHE_CPU};
    Ok(kvcache_cache_create(&config, &cache));
    kvcache_page_layout_destroy(layout);
    Ok(kvcache_cache_layer_at(cache, 0, 0, KVCACHE_PART_KEYS, nullptr, &pages));
  }
  CCache(const CCache&) = delete;
  CCache& operator=(const CCache&) = delete;
  ~CCache() { kvcache_cache_destroy(cache); }

  kvcache_page_allocator* allocator() const { return kvcache_cache_allocator(cache); }

  uint64_t Prefill() const {
    kvcache_growth growth{.tokens = 129};
    uint64_t step = 0;
    Ok(kvcache_add_sequence(allocator(), &prompt, &growth.sequence));
    Ok(kvcache_cache_reserve(cache, &growth, 1, nullptr, KVCACHE_LOADS_BEFORE_STEP, &step));
    std::generate_n(static_cast<uint8_t*>(pages.data), 4 * kPageBytes, Random(0));
    Ok(kvcache_commit(allocator(), step, nullptr, 0));
    return growth.sequence;
  }

  Bytes BytesOfHit() const {
    uint64_t sequence = 0;
    const int32_t* table = nullptr;
    size_t count = 0;
    Ok(kvcache_add_sequence(allocator(), &prompt, &sequence));
    Ok(kvcache_page_table(allocator(), sequence, 0, &table, &count));
    Bytes bytes;
    for (const int32_t page : std::span(table, count)) {
      const uint8_t* first = static_cast<uint8_t*>(pages.data) + page * kPageBytes;
      bytes.insert(bytes.end(), first, first + kPageBytes);
    }
    return bytes;
  }

  static constexpr int64_t kPageBytes = 2048;
  Tokens tokens = TokensOf(129);
  kvcache_prompt prompt{sizeof(prompt), tokens.data(), tokens.size()};
  kvcache_cache* cache = nullptr;
  kvcache_tensor_view pages{sizeof(pages)};
};

constexpr kvcache_record_origin kCOrigin{sizeof(kCOrigin), "model"};

TEST_CASE("C: a queue gives each key a status", "[stores]") {
  UserStore user;
  const Folder folder;
  const bool own = GENERATE(true, false);
  kvcache_record_store* store = own ? user.Open().release() : nullptr;
  if (!own) Ok(kvcache_open_store(folder.url().c_str(), &store));
  const kvcache_queue_options options{.size = sizeof(options), .timeout_ms = 300'000};
  kvcache_store_queue* queue = nullptr;
  Ok(kvcache_store_queue_create(store, &options, &queue));
  kvcache_record_store_destroy(store);

  std::string values[] = {"first", "other"};
  const char* keys[] = {"a", own ? "full" : "a/b"};
  void* bytes[] = {values[0].data(), values[1].data()};
  int64_t lengths[] = {5, 5};
  int32_t statuses[2] = {};
  int64_t sizes[2] = {};
  const char* errors[2] = {};
  kvcache_store_batch batch{sizeof(batch), KVCACHE_STORE_PUT, 2,     keys,  bytes,
                            lengths,       statuses,          sizes, errors};
  const auto run = [&] {
    kvcache_store_request* request = nullptr;
    Ok(kvcache_store_queue_submit(queue, &batch, &request));
    std::fill_n(values[0].data(), 5, '-');  // The request has its own copy.
    Ok(kvcache_store_request_wait(request, &batch));
    int32_t done = 0;
    Ok(kvcache_store_request_done(request, &done));
    CHECK(done == 1);
    return Handle<kvcache_store_request>(request, kvcache_store_request_destroy);
  };
  const auto put = run();
  CHECK(statuses[0] == KVCACHE_KEY_OK);
  CHECK(statuses[1] == (own ? KVCACHE_KEY_FULL : KVCACHE_KEY_FAILED));
  CHECK(std::string(errors[1]).starts_with(own ? "no room" : "key: needs"));

  batch.op = KVCACHE_STORE_GET;
  keys[1] = "b";
  lengths[0] = 3;
  run();
  CHECK(values[0] == "fir--");
  CHECK(sizes[0] == 5);
  CHECK(statuses[1] == KVCACHE_KEY_MISSING);

  kvcache_store_request* request = nullptr;
  batch.op = 7;
  CHECK(kvcache_store_queue_submit(queue, &batch, &request) == KVCACHE_INVALID_ARGUMENT);
  batch.op = KVCACHE_STORE_PUT;
  bytes[1] = nullptr;
  CHECK(kvcache_store_queue_submit(queue, &batch, &request) == KVCACHE_INVALID_ARGUMENT);
  batch.count = 1;
  CHECK(kvcache_store_request_wait(put.get(), &batch) == KVCACHE_INVALID_ARGUMENT);
  CHECK(kvcache_open_store("ftp://x", &store) == KVCACHE_INVALID_ARGUMENT);
  CHECK(user.destroyed == 0);
  kvcache_store_queue_destroy(queue);
}

TEST_CASE("C: a tier carries a prefix through the user's store", "[stores]") {
  UserStore user;
  std::vector<std::string> logged;
  const auto tier_of = [&](const CCache& cache) {
    const kvcache_store_tier_options options{
        sizeof(options),
        1 << 20,
        1 << 20,
        nullptr,
        [](void* context, int32_t, const char* message) {
          static_cast<std::vector<std::string>*>(context)->emplace_back(message);
        },
        &logged};
    kvcache_store_tier* tier = nullptr;
    Ok(kvcache_store_tier_create(cache.cache, user.Open().get(), &kCOrigin, &options, &tier));
    return Handle<kvcache_store_tier>(tier, kvcache_store_tier_destroy);
  };
  const CCache source;
  auto tier = tier_of(source);
  Ok(kvcache_store_tier_save(tier.get(), source.Prefill()));
  Ok(kvcache_store_tier_flush(tier.get(), nullptr));
  int64_t number = -1;
  Ok(kvcache_store_tier_poll(tier.get(), nullptr, &number));
  CHECK(number == 0);

  const CCache target;
  tier = tier_of(target);
  const auto load = [&](const int64_t* max_tokens) {
    kvcache_store_fetch* fetch = nullptr;
    kvcache_fetch_progress progress{sizeof(progress)};
    Ok(kvcache_store_tier_fetch(tier.get(), &target.prompt, &fetch));
    Ok(kvcache_store_fetch_wait(fetch, &progress));
    progress.done = 0;
    Ok(kvcache_store_fetch_progress(fetch, &progress));
    CHECK(progress.done == 1);
    int64_t hit = -1;
    Ok(kvcache_store_tier_import_fetched(tier.get(), fetch, max_tokens, nullptr, &hit));
    kvcache_store_fetch_destroy(fetch);
    return std::pair(progress.tokens, hit);
  };
  const int64_t limit = 100;
  CHECK(load(&limit) == std::pair<int64_t, int64_t>(128, 64));
  user.broken = true;
  CHECK(load(nullptr).second == 64);
  user.broken = false;
  CHECK(load(nullptr).second == 128);
  CHECK(Difference(target.BytesOfHit(), source.BytesOfHit()) == "");

  Ok(kvcache_store_tier_metric(tier.get(), "store_failed_total", &number));
  CHECK(number == 1);
  CHECK(kvcache_store_tier_metric(tier.get(), "x", &number) == KVCACHE_NOT_FOUND);
  const char* text = nullptr;
  Ok(kvcache_store_tier_prometheus(tier.get(), &text));
  CHECK(std::string(text).find("\nkvcache_store_hit_tokens_total 128\n") != std::string::npos);
  REQUIRE(logged.size() == 1);
  CHECK(logged[0].starts_with("store user failed (no room)"));
  tier.reset();
  CHECK(user.destroyed == 2);
}

TEST_CASE("C: records carry a prefix", "[stores]") {
  const CCache source;
  const kvcache_prefix_key* keys = nullptr;
  size_t count = 0;
  Ok(kvcache_published_keys(source.allocator(), source.Prefill(), &keys, &count));
  REQUIRE(count == 2);
  const kvcache_entry entries[] = {{KVCACHE_ENTRY_BLOCK, keys[0]}, {KVCACHE_ENTRY_BLOCK, keys[1]}};
  const int64_t shape[] = {2, KVCACHE_RECORD_HEADER_BYTES + CCache::kPageBytes};
  Bytes bytes(2 * shape[1]);
  const kvcache_tensor_view rows =
      kvcache_tensor_view_of(bytes.data(), KVCACHE_UINT8, KVCACHE_CPU, 2, shape);
  Ok(kvcache_export_records(source.cache, &kCOrigin, entries, 2, &rows, nullptr));

  kvcache_record_header header{sizeof(header)};
  Ok(kvcache_parse_record(&bytes[shape[1]], shape[1], &header));
  CHECK(std::ranges::equal(header.entry.key.bytes, entries[1].key.bytes));
  CHECK(header.fingerprint == kvcache_cache_fingerprint(source.cache));
  CHECK(kvcache_parse_record(bytes.data(), shape[1] - 1, &header) == KVCACHE_INVALID_ARGUMENT);

  const CCache target;
  Ok(kvcache_import_records(target.cache, &kCOrigin, entries, 2, &rows, nullptr));
  CHECK(Difference(target.BytesOfHit(), source.BytesOfHit()) == "");
}

}  // namespace
}  // namespace kvcache::test
