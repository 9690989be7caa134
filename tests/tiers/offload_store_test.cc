// An offload pool and its store.

#include <numeric>

#include "tiers/support.h"

namespace kvcache::test {
namespace {

using namespace std::chrono_literals;

// An engine whose block i is filled with one byte, and is kept in host page i.
struct SmallEngine {
  struct Options {
    int32_t blocks = 6;
    int64_t rows = 16;  // Of 512 bytes.
    std::optional<Format> compress{};
    RecordOrigin origin{"m"};
    std::chrono::milliseconds timeout = 60s;
  };

  SmallEngine(const std::shared_ptr<RecordStore>& store, const Options& options)
      : pages(Must(Tensor::Zeros(DType::kUint8, {options.blocks, options.rows * 512}))),
        pool(Must(OffloadPool::Create(
            std::array{EngineGroup{{pages, LayoutSpec{Format::kBf16, 256, 1, options.rows}}}},
            {pages.view().elements(),
             options.compress,
             store,
             options.origin,
             {.timeout = options.timeout}}))),
        ids(options.blocks) {
    std::iota(ids.begin(), ids.end(), 0);
    for (const int32_t id : ids) keys.push_back("block " + std::to_string(id));
    Must(pool.Offload(0, ids, ids));
  }

  // Block i gets the byte first + i.
  void Compute(int first = 1) {
    for (const int32_t id : ids) {
      const TensorView page = pages.view().Select(0, id);
      std::memset(page.data, first + id, page.elements());
    }
    Must(pool.Offload(0, ids, ids));
  }

  // Each host page's byte, or -1 if it has several.
  std::vector<int> OnHost() {
    Must(pool.Onload(0, ids, ids));
    std::vector<int> bytes;
    for (const int32_t id : ids) {
      const Bytes page = Download(pages.view().Select(0, id));
      bytes.push_back(std::memcmp(page.data(), &page[1], page.size() - 1) == 0 ? page[0] : -1);
    }
    return bytes;
  }

  static std::string Marks(const OffloadJob& job) {
    std::string marks;
    for (const uint8_t flag : job.Wait()) marks += flag != 0 ? '#' : '.';
    return marks;
  }
  std::string Find() { return Marks(Must(pool.Find(0, keys))); }
  std::string Fetch() { return Marks(Must(pool.Fetch(0, keys, ids))); }
  std::string Save() { return Marks(Must(pool.Save(0, keys, ids))); }

  Tensor pages;
  OffloadPool pool;
  std::vector<int32_t> ids;
  std::vector<std::string> keys;
};

constexpr int64_t kRowsOfLlamaBlock = 8192;  // 4 MiB, so a call of the store has two at most.

TEST_CASE("One pool fetches what another saved, and saves nothing twice", "[offload][tiers]") {
  const auto store = std::make_shared<MemoryStore>();
  SmallEngine first(store, {.rows = kRowsOfLlamaBlock});
  SmallEngine second(store, {.rows = kRowsOfLlamaBlock});
  first.Compute();
  CHECK(second.Find() == "......");
  CHECK(first.Save() == "######");
  CHECK(second.Find() == "######");
  CHECK(second.Fetch() == "######");
  CHECK(second.OnHost() == std::vector{1, 2, 3, 4, 5, 6});
  CHECK(second.Save() == "######");
  CHECK(MetricOf(second.pool, "store_saved_records_total") == 0);
  CHECK(MetricOf(second.pool, "store_fetched_records_total") == 6);
}

TEST_CASE("Compressed records never pass for exact ones, or for another rank's",
          "[offload][tiers]") {
  const std::array<SmallEngine::Options, 5> kinds{{{},
                                                   {.compress = Format::kNvfp4},
                                                   {.compress = Format::kFp8},
                                                   {.origin = {"m", 1, 2}},
                                                   {.origin = {"other"}}}};
  const auto store = std::make_shared<MemoryStore>();
  for (const SmallEngine::Options& kind : kinds) {
    SmallEngine engine(store, kind);
    CHECK(engine.Find() == "......");
    CHECK(engine.Save() == "######");
  }
  // Not even from a store that mixes up its keys.
  SmallEngine exact(store, {});
  Bytes record;
  store->Edit([&](const MemoryStore::Values& values) {
    for (const auto& [key, value] : values) {
      if (record.empty() || value.size() < record.size()) record = value;
    }
  });
  store->Edit([&](MemoryStore::Values& values) {
    for (auto& [key, value] : values) value = record;
  });
  CHECK(exact.Fetch() == "......");
  CHECK(MetricOf(exact.pool, "store_rejected_total") == 1);
}

TEST_CASE("An engine's records keep their keys and their bytes", "[offload][tiers]") {
  const auto [compress, key, checksum] =
      GENERATE(table<std::optional<Format>, std::string, uint64_t>(
          {{std::nullopt, "6ebeed02b74e3ab8", 0xd4d93570609c152e},
           {Format::kNvfp4, "6413a5fd7441db2a", 0x4c2ff8e067b557fe}}));
  const auto store = std::make_shared<MemoryStore>();
  SmallEngine engine(store, {.blocks = 1, .compress = compress});
  engine.Compute(0x3F);
  engine.Save();
  std::pair<std::string, Bytes> stored;
  store->Edit([&](const MemoryStore::Values& values) { stored = *values.begin(); });
  // The SHA-256 of "E", the size of "block 0" in 64 bits, and that key.
  CHECK(stored.first ==
        key + "-b-c4c228bc2af2e29d1a0ad6c4a998fba5119490de9c9b43eef39849e05528cdd4");
  CHECK(codec::Load<uint64_t>(&stored.second[8]) == checksum);
}

TEST_CASE("A bad record ends a fetch, and the next save mends it", "[offload][tiers]") {
  const auto store = std::make_shared<MemoryStore>();
  SmallEngine first(store, {});
  SmallEngine second(store, {});
  first.Compute();
  first.Save();
  const bool cut = GENERATE(false, true);
  store->Edit([&](MemoryStore::Values& values) {
    for (auto& [key, value] : values) {
      if (value.back() != 3 && value.back() != 5) continue;
      cut ? value.pop_back() : void(value[200] ^= 1);
    }
  });
  CHECK(second.Fetch() == "##....");
  CHECK(second.OnHost() == std::vector{1, 2, 0, 0, 0, 0});
  CHECK(MetricOf(second.pool, "store_rejected_total") == 1);
  second.Compute();
  CHECK(second.Save() == "######");
  CHECK(first.Fetch() == "######");
}

TEST_CASE("A fetch that is given up keeps what came, and writes no page later",
          "[offload][tiers]") {
  const auto store = std::make_shared<MemoryStore>();
  SmallEngine first(store, {.rows = kRowsOfLlamaBlock});
  first.Compute();
  first.Save();
  const bool cancelled = GENERATE(false, true);
  SmallEngine second(store, {.rows = kRowsOfLlamaBlock, .timeout = cancelled ? 60s : 2s});
  {
    const MemoryStore::Stall stall(*store, StoreOp::kGet, 2);
    const OffloadJob job = Must(second.pool.Fetch(0, second.keys, second.ids));
    Until([&] { return store->stalled() == 1 || job.Done(); });
    if (!cancelled) {
      const std::string marks = SmallEngine::Marks(job);
      CHECK(MetricOf(second.pool, "store_timed_out_total") == std::ranges::count(marks, '.'));
      CHECK(marks.ends_with("...."));
    }
  }
  // The pages now hold other blocks, while the store's call returns.
  second.Compute(100);
  Until([&] { return store->stalled() == 0; });
  std::this_thread::sleep_for(100ms);
  CHECK(second.OnHost() == std::vector{100, 101, 102, 103, 104, 105});
}

TEST_CASE("No find waits for a store that is down, and one sees it come back", "[offload][tiers]") {
  const auto store = std::make_shared<MemoryStore>();
  std::atomic<bool> down = false;
  store->before_item = [&](StoreOp, StoreItem&) { return down.load(); };
  SmallEngine engine(store, {});
  engine.Save();
  down = true;
  CHECK(engine.Find() == "......");
  CHECK(MetricOf(engine.pool, "store_failed_total") == 6);
  {
    const MemoryStore::Stall stall(*store, StoreOp::kExists);
    for (int i = 0; i < 5; ++i) CHECK(Must(engine.pool.Find(0, engine.keys)).Done());
    Until([&] { return store->stalled() == 1; });
    CHECK(MetricOf(engine.pool, "store_dropped_total") == 30);
    down = false;
  }
  Until([&] { return engine.Find() == "######"; });
}

TEST_CASE("After a save, a prefix's start is what a store used last", "[offload][tiers]") {
  const auto store = std::make_shared<MemoryStore>();
  std::vector<std::string> by_use;
  store->before_item = [&](StoreOp, const StoreItem& item) {
    std::erase(by_use, item.key);
    by_use.push_back(item.key);
    return false;
  };
  SmallEngine engine(store, {.rows = kRowsOfLlamaBlock});
  engine.Compute();
  const size_t earlier_turn = GENERATE(0, 3);
  Must(engine.pool.Save(0, std::span(engine.keys).first(earlier_turn),
                        std::span(engine.ids).first(earlier_turn)))
      .Wait();
  engine.Save();
  std::vector<int> blocks;
  store->Edit([&](MemoryStore::Values& values) {
    for (const std::string& key : by_use) blocks.push_back(values[key].back());
  });
  CHECK(blocks == std::vector{6, 5, 4, 3, 2, 1});
}

TEST_CASE("A job outlives its pool", "[offload][tiers]") {
  const auto store = std::make_shared<MemoryStore>();
  std::vector<OffloadJob> jobs;
  {
    SmallEngine engine(store, {});
    for (int i = 0; i < 20; ++i) jobs.push_back(Must(engine.pool.Save(0, engine.keys, engine.ids)));
  }
  for (const OffloadJob& job : jobs) CHECK((job.Done() && job.Wait().size() == 6));
}

}  // namespace
}  // namespace kvcache::test
