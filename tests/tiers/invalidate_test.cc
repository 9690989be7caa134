// New weights, while records are in the store or on their way.

#include "tiers/tier_support.h"

namespace kvcache::test {
namespace {

size_t RecordsIn(MemoryStore& store) {
  size_t count = 0;
  store.Edit([&](MemoryStore::Values& values) { count = values.size(); });
  return count;
}

BACKEND_TEST("Invalidate ends a save at every stage", "[stores][invalidate]") {
  const auto store = std::make_shared<MemoryStore>();
  Node node(store, {.device = device, .queue = {.threads = 1, .timeout = std::chrono::minutes(5)}});
  const Tokens first = TokensOf(65, 1);
  {
    // One put is inside the store, and holds up the rest: a put, and a save not yet looked up.
    const MemoryStore::Stall stall(*store, StoreOp::kPut);
    node.StartSave({first});
    node.StartSave({TokensOf(257, 2)});
    Until([&] {
      Must(node.tier.Poll());
      return store->stalled() == 1 &&
             node["staging_bytes"] > node.cache.PayloadBytes(EntryKind::kBlock) * 5;
    });
    Must(Synchronize(device));
    Must(node.tier.Poll());
    node.StartSave({TokensOf(129, 3)});
    node.cache.Invalidate();
  }
  // With no further call of the tier, its worker gives up the staging and puts nothing more.
  Until([&] { return node["staging_bytes"] == 0; });
  node.ExpectNoLeak();
  CHECK(RecordsIn(*store) == 1);
  CHECK(node["saved_records_total"] == 1);
  CHECK(node["dropped_total"] == 6);
}

BACKEND_TEST("A tier never mixes the records of old and new weights", "[stores][invalidate]") {
  const auto store = std::make_shared<MemoryStore>();
  const Tokens tokens = TokensOf(257);
  Node(store, {.device = device}).Save({tokens});

  Node node(store, {.device = device});
  StoreFetch arrived = Must(node.tier.Fetch({tokens}));
  REQUIRE(arrived.Wait().tokens == 256);
  const SequenceId running = Prefill(node.cache, {TokensOf(129, 1)});
  node.cache.Invalidate();
  CHECK(arrived.progress().tokens == 0);
  CHECK(Must(node.tier.Import(arrived)) == 0);
  CHECK(node.Load({tokens}) == 0);
  Must(node.tier.Save(running));
  Must(node.tier.Flush());
  CHECK(RecordsIn(*store) == 4);
  REQUIRE(node.logged.size() == 1);
  CHECK(node.logged[0].find("origin names the new weights") != std::string::npos);

  // Its new records serve it, and not a process that still has the old weights.
  const Tokens later = TokensOf(129, 2);
  node.Save({later});
  node.cache.DropCached();
  CHECK(node.Load({later}) == 128);
  CHECK(Node(store, {.device = device}).Load({later}) == 0);
}

}  // namespace
}  // namespace kvcache::test
