// Priorities, lifetimes, and dropping one owner's prefixes.

#include <cmath>

#include "allocator/support.h"

namespace kvcache::test {
namespace {

// Prompts of two blocks, in a pool of 4-token pages.
Tokens Text(Token which) { return Counting(8, 100 * which); }

void Churn(PageAllocator& allocator) {
  for (Token other = 50; other < 70; ++other) Serve(allocator, {Text(other)});
}

TEST_CASE("Lower priorities are evicted first, and tails before heads", "[allocator][retention]") {
  PageAllocator allocator =
      Make({{6, 4}}, {.eviction = Must(ParseEviction(GENERATE("lru", "adaptive")))});
  Serve(allocator, {.tokens = Text(1), .priority = 3});
  Serve(allocator, {Text(2)});
  Serve(allocator, {.tokens = Text(3), .priority = -1});
  const SequenceId growing = Must(allocator.AddSequence());
  std::vector<int64_t> left;
  for (int page = 0; page < 6; ++page) {
    Grow(allocator, growing, 4);
    left.push_back(100 * Hit(allocator, {Text(1)}) + 10 * Hit(allocator, {Text(2)}) +
                   Hit(allocator, {Text(3)}));
  }
  CHECK(left == std::vector<int64_t>{884, 880, 840, 800, 400, 0});
}

TEST_CASE("A priority lasts from the last use, by the caller's clock", "[allocator][retention]") {
  PageAllocator allocator = Make({{6, 4}});
  Serve(allocator, {.tokens = Text(1), .priority = 1, .priority_seconds = 10});
  Must(allocator.SetTime(1.7e9));  // Time starts here.
  Must(allocator.SetTime(1.7e9 + 9));
  Serve(allocator, {.tokens = Text(1), .max_hit = 8});
  Must(allocator.SetTime(1.7e9 + 18.5));
  Churn(allocator);
  CHECK(Hit(allocator, {Text(1)}) == 8);
  Must(allocator.SetTime(1.7e9 + 19));
  CHECK(Hit(allocator, {Text(1)}) == 8);
  Grow(allocator, Must(allocator.AddSequence()), 4);
  Churn(allocator);
  CHECK(Hit(allocator, {Text(1)}) == 0);
}

TEST_CASE("A pin gives a cached prefix a priority", "[allocator][retention]") {
  PageAllocator allocator = Make({{6, 4}});
  Serve(allocator, {Text(1)});
  Must(allocator.Release(Must(allocator.Pin({.tokens = Counting(4, 100), .priority = 7}))));
  Churn(allocator);
  CHECK(Hit(allocator, {Text(1)}) == 4);
}

TEST_CASE("A lifetime ends in either tier, and after growing", "[allocator][retention]") {
  const std::vector<PoolSpec> pools{{4, 4, 1, {}, 64}, {8, 4, 1, Window{4}, 128}};
  PageAllocator allocator = Make(pools);
  Must(allocator.SetTime(0));
  Serve(allocator,
        {.tokens = Text(1), .priority = 2, .priority_seconds = 3, .lifetime_seconds = 60});
  Must(allocator.SetTime(30));
  const std::string then = GENERATE("stays", "is offloaded", "is taken over");
  if (then == "is offloaded") Churn(allocator);
  if (then == "is taken over") {
    PageAllocator larger = Make(pools);
    Must(larger.TakeOver(allocator));
    allocator = std::move(larger);
  }
  Must(allocator.SetTime(59.9));
  CHECK(Must(allocator.Lookup({.tokens = Text(1), .max_hit = 8})).host_tokens ==
        (then == "is offloaded" ? 8 : 0));
  CHECK(Hit(allocator, {Text(1)}) == 8);
  Must(allocator.SetTime(60));
  for (const PrefixKey& key : Must(allocator.KeysOf({Text(1)}))) {
    for (const EntryKind kind : {EntryKind::kBlock, EntryKind::kCheckpoint})
      CHECK(!allocator.Find({kind, key}).has_value());
  }
  Must(allocator.Audit());
}

TEST_CASE("An entry lives while in use, and as long as any user asked", "[allocator][retention]") {
  PageAllocator allocator = Make({{8, 4}});
  Must(allocator.SetTime(0));
  Serve(allocator, {Counting(4, 100)});
  const SequenceId running = Prefill(allocator, {.tokens = Text(1), .lifetime_seconds = 5});
  Must(allocator.SetTime(100));
  Must(allocator.Release(running));
  for (int use = 0; use < 100; ++use)
    Serve(allocator, {.tokens = Text(1), .max_hit = 8, .lifetime_seconds = 1});
  Must(allocator.SetTime(104));
  CHECK(Hit(allocator, {Text(1)}) == 8);
  Must(allocator.SetTime(105));
  CHECK(Hit(allocator, {Text(1)}) == 4);
  CHECK(Gauge(allocator, "expired_entries_total") == 1);
}

TEST_CASE("Bad times and priorities are refused", "[allocator][retention]") {
  PageAllocator allocator = Make({{8, 4}});
  Must(allocator.SetTime(5));
  Refused(allocator.SetTime(4), "never goes back");
  Refused(allocator.SetTime(std::nan("")), "seconds: got nan");
  Refused(allocator.SetTime(1e300), "seconds: got 1e+300");
  Refused(allocator.AddSequence({.priority = 8}), "priority: got 8");
  Refused(allocator.AddSequence({.priority_seconds = 1}), "needs 1 or more with priority_seconds");
  for (const double seconds : {0.0, -1.0, 1e9, std::nan("")})
    Refused(allocator.AddSequence({.lifetime_seconds = seconds}), "lifetime_seconds: got");
  Refused(allocator.DropPrefixes({}), "got neither");
}

TEST_CASE("Dropping an owner's prefixes leaves the others'", "[allocator][retention]") {
  PageAllocator allocator = Make({{4, 4, 1, {}, 64}});
  const Tokens text = Text(1);
  const std::vector<Prompt> prompts{{text},
                                    {text, "", "lora"},
                                    {text, "", "", "ann"},
                                    {text, "", "lora", "ann"},
                                    {text, "", "", "bob"}};
  for (const Prompt& prompt : prompts) Serve(allocator, prompt);
  const auto left_after = [&](const PrefixOwner& owner) {
    Must(allocator.DropPrefixes(owner));
    Must(allocator.Audit());
    std::string left;
    for (const Prompt& prompt : prompts) left += std::to_string(Hit(allocator, prompt));
    return left;
  };
  SECTION("a tenant") { CHECK(left_after({.salt = "ann"}) == "88008"); }
  SECTION("an adapter") { CHECK(left_after({.adapter = "lora"}) == "80808"); }
  SECTION("both") { CHECK(left_after({"ann", "lora"}) == "88808"); }
  SECTION("those with no salt") { CHECK(left_after({.salt = ""}) == "00888"); }
  SECTION("one that is running, which publishes no more") {
    const SequenceId running = Must(allocator.AddSequence(prompts[4]));
    CHECK(left_after({.salt = "bob"}) == "88880");
    Grow(allocator, running, 4);
    CHECK(Hit(allocator, prompts[4]) == 0);
  }
}

TEST_CASE("Imported entries are anyone's until a sequence uses them", "[allocator][retention]") {
  PageAllocator allocator = Make({{8, 4}});
  const Tokens text = Text(1);
  const Prompt prompt{.tokens = text, .salt = "ann"};
  const std::vector<PrefixKey> keys = Must(allocator.KeysOf(prompt));
  Must(allocator.Import({{{EntryKind::kBlock, keys[0]}, {EntryKind::kBlock, keys[1]}}}));
  Must(allocator.Release(Must(allocator.AddSequence(prompt))));
  Must(allocator.DropPrefixes({.salt = "bob"}));
  CHECK(Hit(allocator, prompt) == 4);
}

}  // namespace
}  // namespace kvcache::test
