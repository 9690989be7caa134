// Hits on models with windows or recurrent state.

#include "allocator/support.h"

namespace kvcache::test {
namespace {

std::vector<PoolSpec> HybridPools(const std::string& kind) {
  if (kind == "sliding") return {{2048}, {2048, 64, 1, Window{1024}}};
  if (kind == "chunked") return {{2048}, {2048, 64, 1, Window{.tokens = 1024, .chunked = true}}};
  if (kind == "compressed")
    return {{256, 64, 1, Window{128}}, {256, 64, 4}, {256, 16, 1, Window{4, 4, true}}};
  return {{2048}, {.num_pages = 32, .recurrence = Recurrence{.in_place = kind == "in place"}}};
}

PageAllocator AnyHybrid() {
  const std::string kind = GENERATE("sliding", "chunked", "compressed", "recurrent", "in place");
  UNSCOPED_INFO(kind);
  return Make(HybridPools(kind));
}

TEST_CASE("Fault: a prompt of whole blocks, sent again", "[checkpoint][faults]") {
  PageAllocator allocator = AnyHybrid();
  const int64_t block = allocator.block_tokens();
  const Tokens tokens = Counting(GENERATE(4095, 4096, 4097));
  CHECK(Converse(allocator, {tokens}, Counting(600)) == 0);
  const int64_t most = (std::ssize(tokens) - 1) / block * block;
  CHECK(Must(allocator.Lookup({tokens})).tokens == most);
  // As a draft model needs, whose last row depends on the next token.
  CHECK(Must(allocator.Lookup({.tokens = tokens, .max_hit = most - block})).tokens == most - block);
}

TEST_CASE("A prompt that parts near the end of a prompt or a reply hits there", "[checkpoint]") {
  PageAllocator allocator = AnyHybrid();
  const int64_t block = allocator.block_tokens();
  const Tokens whole = Counting(4900);
  Converse(allocator, {std::span(whole).first(4200)}, Counting(700, 4200));
  const int64_t near = Must(allocator.PagesInEntry(1)) == 16 ? 256 : block;
  for (const int64_t end : {4200, 4900}) {
    for (int64_t back = 0; back <= near; back += 8) {
      CAPTURE(end, back);
      CHECK(Hit(allocator, {std::span(whole).first(end - back)}) == (end - back) / block * block);
    }
  }
}

TEST_CASE("A long reply leaves few checkpoints", "[checkpoint]") {
  PageAllocator allocator = Make(HybridPools("sliding"));
  Converse(allocator, {Counting(1000)}, Counting(9000));
  CHECK(Gauge(allocator, "checkpoints") == 5 + 1 + 5);
}

TEST_CASE("Spare checkpoints stay off the host unless they were hit", "[checkpoint][host]") {
  PageAllocator allocator =
      Make({{.num_pages = 256, .host_pages = 256}, {64, 64, 1, Window{1024}, 256}});
  const Tokens tokens = Counting(2000);
  Converse(allocator, {tokens});
  Converse(allocator, {std::span(tokens).first(1729)});
  Grow(allocator, Must(allocator.AddSequence()), 4096);
  std::vector<int64_t> hits;
  for (int64_t end = 1728; end < 2000; end += 64)
    hits.push_back(Hit(allocator, {std::span(tokens).first(end)}));
  CHECK(hits == std::vector<int64_t>{1728, 1728, 1728, 1920, 1984});
}

TEST_CASE("A tight tail-only pool gives up a checkpoint, and not the step", "[checkpoint]") {
  PageAllocator allocator = Make({{8, 64, 4}, {2, 16, 1, Window{4, 4, true}}});
  const Tokens tokens = Counting(520);
  Serve(allocator, {tokens});
  CHECK(Hit(allocator, {tokens}) == 512);
  CHECK(allocator.counters().out_of_pages == 0);
}

TEST_CASE("Fault: chunked attention keeps its past chunks", "[checkpoint][faults]") {
  PageAllocator allocator = Make({{300}, {300, 64, 1, Window{.tokens = 8192, .chunked = true}}});
  CHECK(allocator.block_tokens() == 64);
  const Tokens tokens = Counting(16384 + 100);
  const auto held = [&](SequenceId sequence) {
    return std::ranges::count_if(TableOf(allocator, sequence, 1),
                                 [](PageId id) { return id >= 0; });
  };
  const SequenceId sequence = Prefill(allocator, {tokens});
  CHECK(held(sequence) == 2);
  Refused(allocator.Truncate(sequence, 16384), "needs 0, or 16385 to 16484", Code::kOutOfRange);
  CHECK(held(Must(allocator.AddSequence({tokens}))) == 1);
  Refused(PageAllocator::Create({{{8, 64, 1, Window{.tokens = 64, .stride = 2, .chunked = true}}}}),
          "window: got a chunked one");
}

TEST_CASE("A metric names the pool that cut a hit short", "[checkpoint]") {
  const int tight = GENERATE(0, 1, 2);
  std::vector<PoolSpec> pools{
      {64}, {64, 64, 1, Window{64}}, {.num_pages = 64, .recurrence = Recurrence{}}};
  pools[tight].num_pages = 6;
  PageAllocator allocator = Make(pools);
  for (Token first = 0; first < 8; ++first) Converse(allocator, {Tokens(200, first)});
  for (int group = 0; group < 3; ++group)
    CHECK(Gauge(allocator, "hits_cut_short_total", group) == 0);
  CHECK(Converse(allocator, {Tokens(200, 0)}) == 0);
  for (int group = 0; group < 3; ++group)
    CHECK(Gauge(allocator, "hits_cut_short_total", group) == (group == tight ? 1 : 0));
  CHECK(Gauge(allocator, "uncheckpointed_tokens_total") == (tight == 0 ? 0 : 192));
}

}  // namespace
}  // namespace kvcache::test
