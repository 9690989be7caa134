// A store that is slow, dead, full or corrupt shortens a hit, is counted and is logged once.

#include "tiers/tier_support.h"

namespace kvcache::test {
namespace {

using enum EntryKind;
using enum StoreOp;

BACKEND_TEST("Partial loads: the third of four pages fails", "[stores][faults]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(257);
  Node(store, {.device = device}).Save({tokens});
  Node node(store, {.device = device});
  store->before_item = [third = store->KeyOf(node.EntryAt({tokens}, 2))](
                           StoreOp op, StoreItem& item) { return op == kGet && item.key == third; };
  CHECK(node.Load({tokens}) == 128);
  node.Expect({tokens}, 128);
  node.ExpectNoLeak();
  CHECK(node["failed_total"] == 1);
  CHECK(node.cache.allocator().counters().stored_entries == 2);
}

TEST_CASE("A bad record ends the hit, and the next save mends it", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(257);
  Node node(store, {});
  node.Save({tokens});
  const std::string second = store->KeyOf(node.EntryAt({tokens}, 1));
  const std::string fourth = store->KeyOf(node.EntryAt({tokens}, 3));
  const auto record_of = [&](const Node::Options& options, const Prompt& prompt) {
    const auto elsewhere = std::make_shared<MemoryStore>();
    Node(elsewhere, options).Save(prompt);
    const std::string key = elsewhere->KeyOf(node.EntryAt(prompt, 1));
    Bytes record;
    elsewhere->Edit([&](auto& values) { record = values[key]; });
    return record;
  };
  const Bytes good = record_of({}, {tokens});
  std::vector<Bytes> bad = {good,
                            good,
                            Bytes(good.begin(), good.end() - 1),
                            {},
                            record_of({.origin = {"other"}}, {tokens}),
                            record_of({.origin = {"model", 1, 2}}, {tokens}),
                            record_of({}, {.tokens = tokens, .salt = "other"})};
  bad[0].back() ^= 0x10;
  bad[1].push_back(0);

  for (const Bytes& record : bad) {
    store->Edit([&](auto& values) {
      values[second] = record;
      values[fourth].resize(10);
    });
    node.cache.DropCached();
    CHECK(node.Load({tokens}) == 64);
    node.Expect({tokens}, 64);
    node.Save({tokens});
    // This also leaves the good record in staging, where the next bad one lands.
    node.cache.DropCached();
    CHECK(node.Load({tokens}) == 256);
    node.Expect({tokens}, 256);
  }
  CHECK(node["rejected_total"] == std::ssize(bad));
  REQUIRE(node.logged.size() == 1);
  CHECK(
      node.logged[0].starts_with("store memory gave a bad record (record: got bytes that do not"));
}

TEST_CASE("A hit falls back to the last checkpoint that is good and in reach", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(1600);
  Node(store, {.kind = Kind::kV4}).Save({tokens});
  const auto hit_without = [&](int block, EntryKind kind) {
    Node node(store, {.kind = Kind::kV4});
    const std::string key = store->KeyOf(node.EntryAt({tokens}, block, kind));
    store->Edit([&](auto& values) { values[key][500] ^= 1; });
    const int64_t hit = node.Load({tokens});
    node.Expect({tokens}, hit);
    node.ExpectNoLeak();
    return hit;
  };
  CHECK(hit_without(5, kCheckpoint) == 1280);
  CHECK(hit_without(3, kBlock) == 512);
  CHECK(hit_without(1, kCheckpoint) == 0);
}

TEST_CASE("A dead or full store is counted, and logged once", "[stores]") {
  const auto [status, metric, words] = GENERATE(
      std::tuple(KeyStatus::kFailed, "failed_total", "store memory failed (why)"),
      std::tuple(KeyStatus::kFull, "full_total", "store memory is full (why)"),
      std::tuple(KeyStatus::kTimedOut, "timed_out_total", "store memory is too slow (why)"));
  const auto store = std::make_shared<MemoryStore>();
  store->before_item = [status = status](StoreOp op, StoreItem& item) {
    item.status = op == kExists ? KeyStatus::kMissing : status;
    item.error = "why";
    return true;
  };
  Node node(store, {});
  for (int seed = 0; seed < 3; ++seed) node.Save({TokensOf(257, seed)});
  node.ExpectNoLeak();
  CHECK(node[metric] == 12);
  CHECK(node["saved_records_total"] == 0);
  REQUIRE(node.logged.size() == 1);
  CHECK(node.logged[0].starts_with(words));
}

// If any call waited for the store, this would hang.
TEST_CASE("A store that hangs blocks no call, and its queues are bounded", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens stored = TokensOf(257);
  Node(store, {}).Save({stored});
  Node node(store, {.queue = {1, 2, std::chrono::minutes(5)}});
  {
    const MemoryStore::Stall stall(*store, kExists);
    std::vector<StoreFetch> fetches;
    for (int seed = 1; seed <= 5; ++seed) {
      node.StartSave({TokensOf(65, seed)});
      fetches.push_back(Must(node.tier.Fetch({stored})));
      Until([&] { return store->stalled() == 2; });
      CHECK(Must(node.tier.Poll()) == std::min(seed, 2));
      CHECK(fetches.back().progress().done == (seed > 3));
    }
    CHECK(Must(node.tier.Import(fetches[0])) == 0);
  }
  node.ExpectNoLeak();
  CHECK(node["saved_records_total"] == 2);
  CHECK(node["dropped_total"] == 3 + 2 * 4);
  CHECK(node["fetched_records_total"] == 0);
}

TEST_CASE("Staging that a late call still uses is not lent again", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(257);
  Node(store, {}).Save({tokens});
  Node node(store, {.staged_blocks = 4});
  {
    const MemoryStore::Stall stall(*store, kGet);
    StoreFetch late = Must(node.tier.Fetch({tokens}));
    Until([&] { return store->stalled() == 1; });
    CHECK(Must(node.tier.Import(late)) == 0);
    const StoreFetch next = Must(node.tier.Fetch({tokens}));
    Until([&] { return store->stalled() == 2; });
    CHECK(node["overflow_bytes"] == node["staging_bytes"]);
  }
  node.ExpectNoLeak();
  CHECK(node.Load({tokens}) == 256);
}

TEST_CASE("An import before the end takes what has arrived", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(1600);
  const Node::Options options{.kind = Kind::kV4, .origin = {"m", 0, 2}};
  Node(store, options).Save({tokens});
  Node node(store, options);
  // The blocks and the last checkpoint pass.
  const MemoryStore::Stall stall(*store, kGet, 2);
  StoreFetch fetch = Must(node.tier.Fetch({tokens}));
  Until([&] { return store->stalled() == 1; });
  CHECK_FALSE(fetch.progress().done);
  CHECK(Must(node.tier.Import(fetch)) == 1536);
  CHECK(node["timed_out_total"] == 1);
  node.Expect({tokens}, 1536);
}

TEST_CASE("Time-outs end fetches and flushes while the store still hangs", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  Node node(store, {.staged_blocks = 1, .queue = {.timeout = std::chrono::milliseconds(20)}});
  {
    const MemoryStore::Stall stall(*store, kExists);
    CHECK(node.Load({TokensOf(257)}) == 0);
    CHECK(node["timed_out_total"] == 4);
  }
  {
    const MemoryStore::Stall stall(*store, kPut);
    node.Save({TokensOf(257)});
    CHECK(node["timed_out_total"] + node["dropped_total"] == 8);
  }
  node.ExpectNoLeak();
  CHECK(node["saved_records_total"] == 0);
}

TEST_CASE("Random programs over a store that fails at random give no wrong byte", "[stores]") {
  const Kind kind = GENERATE(Kind::kPlain, Kind::kV4);
  const auto store = std::make_shared<MemoryStore>();
  store->before_item = [faults = Random(1)](StoreOp op, StoreItem& item) mutable {
    const uint64_t roll = faults() % 40;
    if (roll == 0 && op == kPut) item.bytes[faults() % item.bytes.size()] ^= 4;
    if (roll == 1) item.status = static_cast<KeyStatus>(1 + faults() % 4);
    return roll == 1;
  };
  Random random(0);
  const int64_t block = kind == Kind::kV4 ? 256 : 64;
  std::vector<Tokens> prompts;
  for (int i = 0; i < 6; ++i) {
    Tokens& tokens = prompts.emplace_back(TokensOf(block * Between(0, 2, random), i % 2));
    std::ranges::copy(TokensOf(block * Between(1, 2, random) + 1, 2 + i),
                      std::back_inserter(tokens));
  }
  const Node::Options options{.kind = kind, .tokens = 8 * block, .staged_blocks = 5};
  Node nodes[] = {{store, options}, {store, options}};
  std::vector<std::tuple<Node*, Prompt, StoreFetch>> fetches;
  for (int step = 0; step < 120; ++step) {
    Node& node = nodes[random() % 2];
    const Prompt prompt{prompts[random() % prompts.size()]};
    const uint64_t action = random() % 8;
    if (action == 0) node.StartSave(prompt);
    if (action == 1) node.Save(prompt);
    if (action == 2) node.cache.DropCached();
    if (action == 3 && !fetches.empty()) fetches.pop_back();
    if (action == 4 || action == 5)
      fetches.emplace_back(&node, prompt, Must(node.tier.Fetch(prompt)));
    if (action > 5 && !fetches.empty()) {
      auto& [owner, asked, fetch] = fetches.back();
      if (random() % 4 != 0) fetch.Wait();
      asked.max_hit = Between(2 * block, 6 * block, random);
      owner->Expect(asked, Must(owner->tier.Import(fetch, asked.max_hit)));
      fetches.pop_back();
    }
    Must(node.tier.Poll());
  }
  fetches.clear();
  for (Node& node : nodes) node.ExpectNoLeak();
  CHECK(nodes[0]["fetched_records_total"] + nodes[1]["fetched_records_total"] > 0);
}

}  // namespace
}  // namespace kvcache::test
