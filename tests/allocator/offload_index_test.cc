#include "kvcache/allocator/offload_index.h"

#include <random>
#include <set>

#include "support/checks.h"

namespace kvcache::test {
namespace {

using Names = std::vector<std::string>;

Names PrefixNamed(const std::string& name, int blocks) {
  Names keys;
  for (int i = 0; i < blocks; ++i) keys.push_back(name + std::to_string(i));
  return keys;
}

void Keep(OffloadIndex& index, const Names& keys, int group = 0) {
  REQUIRE(std::ssize(Must(index.Reserve(group, keys)).fresh) == std::ssize(keys));
  Must(index.Commit(keys));
  Must(index.Release(keys));
}

TEST_CASE("A full offload index evicts the end of a prefix first", "[offload]") {
  OffloadIndex index = Must(OffloadIndex::Create({40, {1}, GENERATE(&MakeLru, &MakeAdaptive)}));
  Keep(index, PrefixNamed("old", 30));
  Keep(index, PrefixNamed("new", 14));
  CHECK(index.Hold(PrefixNamed("old", 30)) == 26);
  CHECK(ValueNamed(index.Metrics(), "offload_evicted_blocks_total") == 4);
}

TEST_CASE("A block is no hit until it is committed", "[offload]") {
  OffloadIndex index = Must(OffloadIndex::Create({4}));
  const Names keys = PrefixNamed("a", 2);
  Must(index.Reserve(0, keys));
  CHECK(index.Find("a0") == BlockState::kPending);
  CHECK(index.Hold(keys) == 0);
  CHECK(Must(index.Reserve(0, keys)).fresh.empty());  // A twin holds them, and writes nothing.

  Must(index.Abort(keys));
  Must(index.Release(keys));
  CHECK(index.Find("a0") == BlockState::kAbsent);
  CHECK(Must(index.Reserve(0, keys)).fresh == std::vector<int64_t>{0, 1});
  Must(index.Commit(std::span(keys).first(1)));
  Must(index.Release(keys));
  Must(index.Release(keys));
  CHECK(index.Find("a0") == BlockState::kReady);
  CHECK(index.Find("a1") == BlockState::kAbsent);
  CHECK(ValueNamed(index.Metrics(), "offload_free_pages") == 3);
}

TEST_CASE("A prefix that is longer than the index keeps its start and its old blocks",
          "[offload]") {
  OffloadIndex index = Must(OffloadIndex::Create({4, {1}, MakeLru}));
  Keep(index, {"a3"});
  Keep(index, PrefixNamed("b", 3));
  const Reservation reservation = Must(index.Reserve(0, PrefixNamed("a", 6)));
  CHECK(reservation.held == 4);
  CHECK(reservation.fresh == std::vector<int64_t>{0, 1, 2});
}

TEST_CASE("The offload index refuses bad calls, and changes nothing", "[offload]") {
  Refused(OffloadIndex::Create({0}), "num_pages: got 0");
  Refused(OffloadIndex::Create({4, {}}), "pages_per_block: got none");
  Refused(OffloadIndex::Create({4, {5}}), "pages_per_block: got 5, needs 1 to 4");
  Refused(OffloadIndex::Create({4, {1}, nullptr}), "eviction");
  OffloadIndex index = Must(OffloadIndex::Create({4, {1, 2}}));
  Keep(index, {"a"});
  Refused(index.Reserve(2, Names{"b"}), "group: got 2");
  Refused(index.Reserve(0, Names{"b", ""}), "keys: got one of 0 bytes");
  Refused(index.Reserve(0, Names{std::string(1025, 'b')}), "needs 1 to 1024");
  Refused(index.Reserve(0, Names{"b", "b"}), "again at index 1");
  Refused(index.Reserve(1, Names{"b", "a"}), "names a block of group 0");
  Refused(index.PagesOf(Names{"a"}), "not held");
  REQUIRE(index.Hold(Names{"a"}) == 1);
  Refused(index.Commit(Names{"a"}), "not pending");
  Refused(index.Release(Names{"a", "a"}), "index 1 that is not held");
  CHECK(ValueNamed(index.Metrics(), "offload_held_pages") == 1);
  CHECK(ValueNamed(index.Metrics(), "offload_free_pages") == 3);
  Keep(index, {"c"});
  index.DropCached();
  CHECK(index.Find("a") == BlockState::kReady);
  CHECK(index.Find("c") == BlockState::kAbsent);
}

// Each page remembers the key that was last written to it.
TEST_CASE("Under random requests a ready block's pages are its own", "[offload]") {
  constexpr int kPages = 96;
  const std::vector<int32_t> sizes{1, 3};
  std::mt19937 random(GENERATE(1, 2, 3));
  OffloadIndex index = Must(OffloadIndex::Create({kPages, sizes}));
  std::vector<std::string> contents(kPages);
  std::vector<Names> running;
  int64_t hits = 0;
  for (int round = 0; round < 3000; ++round) {
    const int group = static_cast<int>(random() % 2);
    Names keys = PrefixNamed(std::to_string(group) + "/" + std::to_string(random() % 12) + "/",
                             1 + static_cast<int>(random() % 12));
    const Reservation reservation = Must(index.Reserve(group, keys));
    keys.resize(reservation.held);
    hits += reservation.held - std::ssize(reservation.fresh);
    for (const int64_t i : reservation.fresh) {
      const BlockKeys one = std::span(keys).subspan(i, 1);
      const bool written = random() % 8 != 0;
      for (const int32_t page : Must(index.PagesOf(one)))
        contents.at(page) = written ? keys[i] : "";
      Must(written ? index.Commit(one) : index.Abort(one));
    }
    running.push_back(keys);

    std::set<int32_t> held;
    for (const Names& request : running) {
      for (const std::string& key : request) {
        for (const int32_t page : Must(index.PagesOf({&key, 1}))) {
          held.insert(page);
          if (index.Find(key) == BlockState::kReady && contents[page] != key) FAIL(key);
        }
      }
    }
    REQUIRE(ValueNamed(index.Metrics(), "offload_held_pages") == std::ssize(held));
    while (running.size() > random() % 10) {
      std::swap(running[random() % running.size()], running.back());
      Must(index.Release(running.back()));
      running.pop_back();
    }
  }
  CHECK(hits > 3000);
  CHECK(ValueNamed(index.Metrics(), "offload_evicted_blocks_total") > 3000);
}

}  // namespace
}  // namespace kvcache::test
