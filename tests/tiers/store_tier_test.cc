#include "tiers/tier_support.h"

namespace kvcache::test {
namespace {

using enum EntryKind;

BACKEND_TEST("A second cache gets a full hit with equal bytes through a directory", "[stores]") {
  const Kind kind = GENERATE(Kind::kPlain, Kind::kV4, Kind::kWindowOnly);
  const Folder folder;
  const Tokens tokens = TokensOf(1030);
  // The save has to use its staging several times over.
  Node first(Must(OpenStore(folder.url())), {.kind = kind, .device = device, .staged_blocks = 2});
  first.Save({tokens});
  first.ExpectNoLeak();

  Node second(Must(OpenStore(folder.url())), {.kind = kind, .device = device});
  StoreFetch fetch = Must(second.tier.Fetch({tokens}));
  CHECK(fetch.Wait().tokens == 1024);
  CHECK(Must(second.cache.allocator().Lookup({tokens})).tokens == 0);
  CHECK(Must(second.tier.Import(fetch)) == 1024);
  second.Expect({tokens}, 1024);
  second.ExpectNoLeak();
  CHECK(second["hit_tokens_total"] == 1024);
  CHECK(first.logged.empty());
  CHECK(second.logged.empty());
}

TEST_CASE("Only what is lacking is saved or fetched", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(641);
  const Prompt start{std::span(tokens).first(257)};
  Node first(store, {});
  first.Save(start);
  first.StartSave({tokens});
  first.Save({tokens});
  CHECK(first["saved_records_total"] == 10);
  CHECK(first["saved_bytes_total"] == 10 * (kRecordHeaderBytes + first.cache.PayloadBytes(kBlock)));

  Node second(store, {});
  second.Save(start);
  CHECK(second.Load({tokens}) == 640);
  CHECK(second.Load({tokens}) == 640);
  CHECK(second["saved_records_total"] == 0);
  CHECK(second["fetched_records_total"] == 6);
  CHECK(second["hit_tokens_total"] == 384);
  CHECK(ToPrometheus(second.tier.Metrics()).find("\nkvcache_store_hit_tokens_total 384\n") !=
        std::string::npos);
  second.Expect({tokens}, 640);
}

TEST_CASE("A fetch leaves out the last token, or what is past max_hit", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(256);
  Node(store, {}).Save({tokens});
  CHECK(Node(store, {}).Load({tokens}) == 192);
  CHECK(Node(store, {}).Load({.tokens = tokens, .max_hit = 256}) == 256);
  CHECK(Node(store, {}).Load({.tokens = tokens, .max_hit = 127}) == 64);
  CHECK(Node(store, {}).Load({}) == 0);
}

TEST_CASE("Another layout, model, rank or tenant finds nothing", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(300);
  const Prompt prompt{.tokens = tokens, .salt = "a"};
  Node(store, {.origin = {"m", 0, 2}}).Save(prompt);
  CHECK(Node(store, {.origin = {"m", 0, 2}}).Load(prompt) == 256);
  CHECK(Node(store, {.origin = {"m", 0, 2}}).Load({.tokens = tokens, .salt = "b"}) == 0);
  for (const Node::Options& options : {Node::Options{.origin = {"n", 0, 2}},
                                       {.origin = {"m", 1, 2}},
                                       {.origin = {"m", 0, 4}},
                                       {.kind = Kind::kV4, .origin = {"m", 0, 2}}}) {
    Node other(store, options);
    CHECK(other.Load(prompt) == 0);
    CHECK(other["rejected_total"] == 0);
  }
}

TEST_CASE("Ranks agree on the shortest hit", "[stores]") {
  const Kind kind = GENERATE(Kind::kPlain, Kind::kV4);
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(1600);
  const Prompt prompt{.tokens = tokens, .max_hit = 1536};
  Node(store, {.kind = kind, .origin = {"m", 0, 2}}).Save(prompt);
  Node(store, {.kind = kind, .origin = {"m", 1, 2}}).Save({std::span(tokens).first(513)});

  Node rank0(store, {.kind = kind, .origin = {"m", 0, 2}});
  Node rank1(store, {.kind = kind, .origin = {"m", 1, 2}});
  StoreFetch fetch0 = Must(rank0.tier.Fetch(prompt));
  StoreFetch fetch1 = Must(rank1.tier.Fetch(prompt));
  CHECK(fetch0.Wait().tokens == 1536);
  CHECK(fetch1.Wait().tokens == 512);
  CHECK(Must(rank0.tier.Import(fetch0, 512)) == 512);
  CHECK(Must(rank1.tier.Import(fetch1, 512)) == 512);
  rank0.Expect(prompt, 512);
  rank1.Expect(prompt, 512);
}

BACKEND_TEST("One fetch brings in a prefix that is larger than the staging", "[stores]") {
  const Kind kind = GENERATE(Kind::kPlain, Kind::kV4);
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(1030);
  Node(store, {.kind = kind, .device = device}).Save({tokens});
  Node node(store, {.kind = kind, .device = device, .staged_blocks = kind == Kind::kV4 ? 1 : 4});
  StoreFetch fetch = Must(node.tier.Fetch({tokens}));
  CHECK_FALSE(fetch.Wait().more);
  CHECK(node["overflow_bytes"] > 0);
  CHECK(Must(node.tier.Import(fetch)) == 1024);
  node.Expect({tokens}, 1024);
  node.ExpectNoLeak();
}

TEST_CASE("Fetches share a bounded overflow, and leave the staging to short ones", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(1025);
  Node(store, {}).Save({tokens});
  Node node(store, {.tokens = 1024, .staged_blocks = 2});
  std::vector<StoreFetch> fetches;
  std::vector<int64_t> blocks;
  const auto fetch = [&](int64_t most_blocks) {
    fetches.push_back(Must(node.tier.Fetch({.tokens = tokens, .max_hit = most_blocks * 64})));
    blocks.push_back(fetches.back().Wait().tokens / 64);
  };
  for (const int64_t asked : {16, 16, 16, 2, 16, 16, 16}) fetch(asked);
  CHECK(blocks == std::vector<int64_t>{16, 8, 4, 2, 2, 1, 0});
  CHECK(node["overflow_bytes"] == 31 * (kRecordHeaderBytes + node.cache.PayloadBytes(kBlock)));
  CHECK(fetches[1].progress().more);
  CHECK_FALSE(fetches.back().progress().more);
  fetches.clear();
  node.ExpectNoLeak();
}

TEST_CASE("A loop on more ends, with all that it can import", "[stores]") {
  // The tokens of a running sequence, the limit of each import, and the hit.
  const auto [running, limit, expected] =
      GENERATE(std::tuple(0, 1024, 1024), std::tuple(768, 1024, 256), std::tuple(0, 128, 128),
               std::tuple(1024, 1024, 0));
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(1025);
  Node(store, {}).Save({tokens});
  Node node(store, {.tokens = 1024, .staged_blocks = 1});
  if (running > 0) Prefill(node.cache, {TokensOf(running, 1)});
  // These leave memory for four blocks at a time.
  std::vector<StoreFetch> others;
  for (int i = 0; i < 2; ++i) others.emplace_back(Must(node.tier.Fetch({tokens}))).Wait();

  int rounds = 0;
  int64_t hit = 0;
  for (bool more = true; more; ++rounds) {
    REQUIRE(rounds < 5);
    StoreFetch fetch = Must(node.tier.Fetch({tokens}));
    more = fetch.Wait().more;
    hit = Must(node.tier.Import(fetch, limit));
  }
  CHECK(rounds > 1);
  CHECK(hit == expected);
}

BACKEND_TEST("What has moved to the host tier is saved from there", "[stores][host]") {
  const Kind kind = GENERATE(Kind::kPlain, Kind::kV4, Kind::kWindowOnly);
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(1030);
  Node first(store, {.kind = kind, .device = device, .tokens = 2048, .host_pages = 512});
  first.StartSave({tokens});
  const int end = 1024 / first.cache.allocator().block_tokens() - 1;
  const auto is_on_device = [&](EntryKind of) {
    return first.cache.allocator().Find(first.EntryAt({tokens}, end, of)) == Tier::kDevice;
  };
  for (int seed = 1; is_on_device(kBlock) || is_on_device(kCheckpoint); ++seed) {
    REQUIRE(seed < 20);
    Must(first.cache.Release(Prefill(first.cache, {TokensOf(600, seed)})));
  }
  Must(first.tier.Flush());
  CHECK(first["dropped_total"] == 0);
  first.ExpectNoLeak();

  Node second(store, {.kind = kind, .device = device});
  CHECK(second.Load({tokens}) == 1024);
  second.Expect({tokens}, 1024);
}

TEST_CASE("Saves and fetches leave a prefix's start its most recently used record", "[stores]") {
  const Kind kind = GENERATE(Kind::kPlain, Kind::kV4);
  const auto store = std::make_shared<MemoryStore>();
  std::map<std::string, int> used_at;
  store->before_item = [&, now = 0](StoreOp, StoreItem& item) mutable {
    used_at[item.key] = ++now;
    return false;
  };
  const Tokens tokens = TokensOf(1537);
  Node node(store, {.kind = kind, .staged_blocks = 2});
  const auto expect_order = [&] {
    std::vector<int> times;
    const int64_t block_tokens = node.cache.allocator().block_tokens();
    for (int block = 0; block < 1536 / block_tokens; ++block) {
      times.push_back(used_at[store->KeyOf(node.EntryAt({tokens}, block))]);
      if (kind == Kind::kV4 && block % 2 == 1) {
        times.push_back(used_at[store->KeyOf(node.EntryAt({tokens}, block, kCheckpoint))]);
      }
    }
    CHECK(std::ranges::is_sorted(times, std::greater()));
  };
  const Prompt start{std::span(tokens).first(513)};
  node.Save(start);
  // The first of these adds to what the store has, and the second finds it all there.
  for (int saves = 0; saves < 2; ++saves) {
    node.Save({tokens});
    expect_order();
  }
  node.cache.DropCached();
  // The second fetch gets only the end.
  CHECK(node.Load(start) == 512);
  CHECK(node.Load({tokens}) == 1536);
  expect_order();
}

TEST_CASE("An import does not evict the start of its own prefix", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(513);
  const Tokens others = TokensOf(384, 1);
  Node(store, {}).Save({tokens});
  Node node(store, {.tokens = 640, .staged_blocks = 4});
  Must(node.cache.Release(Prefill(node.cache, {std::span(tokens).first(256)})));
  Must(node.cache.Release(Prefill(node.cache, {others})));
  CHECK(node.Load({tokens}) == 512);
  node.Expect({tokens}, 512);
}

TEST_CASE("A cache that is short of pages imports what fits", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(1030);
  Node(store, {}).Save({tokens});
  // With less staging, the import has several parts, and none may push out an earlier one.
  Node node(store, {.tokens = 768, .staged_blocks = GENERATE(2, 64)});
  const SequenceId running = Prefill(node.cache, {TokensOf(128, 1)});
  const int64_t hit = node.Load({tokens});
  CHECK(hit >= 640 * 3 / 4);
  CHECK(node["dropped_total"] == 16 - hit / 64);
  node.Expect({tokens}, hit);
  Must(node.cache.Release(running));
  node.ExpectNoLeak();
}

TEST_CASE("What is evicted meanwhile is neither saved nor built on", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(257);
  Node node(store, {});
  node.StartSave({tokens});
  node.cache.DropCached();
  Must(node.tier.Flush());
  CHECK(node["saved_records_total"] == 0);
  CHECK(node["dropped_total"] == 4);

  Node(store, {}).Save({tokens});
  Must(node.cache.Release(Prefill(node.cache, {std::span(tokens).first(64)})));
  StoreFetch fetch = Must(node.tier.Fetch({tokens}));
  CHECK(fetch.Wait().tokens == 256);
  node.cache.DropCached();
  CHECK(Must(node.tier.Import(fetch)) == 0);
  CHECK_FALSE(node.cache.allocator().Find(node.EntryAt({tokens}, 1)).has_value());
}

TEST_CASE("A tier refuses bad arguments", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  Node node(store, {});
  Refused(StoreTier::Create(node.cache, nullptr, {"m"}), "store: got a null");
  Refused(StoreTier::Create(node.cache, store, {}), "model: got none");
  Refused(StoreTier::Create(node.cache, store, {"m"}, {.fetch_bytes = 100}),
          "fetch_bytes: got 100");
  Refused(StoreTier::Create(node.cache, store, {"m"}, {.save_bytes = -1}), "save_bytes: got -1");
  Refused(node.tier.Save(SequenceId{}), "sequence");

  const Tokens tokens = TokensOf(100);
  StoreFetch fetch = Must(node.tier.Fetch({tokens}));
  Refused(node.tier.Import(fetch, -1), "max_tokens: got -1");
  Refused(Node(store, {}).tier.Import(fetch), "needs one of this tier");
  Must(node.tier.Import(fetch));
  Refused(node.tier.Import(fetch), "has been imported");

  // A fetch may outlive its tier.
  fetch = Must(Node(store, {}).tier.Fetch({tokens}));
  CHECK(fetch.Wait().done);
}

}  // namespace
}  // namespace kvcache::test
