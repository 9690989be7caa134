#include "absl/strings/escaping.h"
#include "allocator/support.h"

namespace kvcache::test {
namespace {

const PoolSpec kWindow{8, 64, 1, Window{128}};

TEST_CASE("A prompt hits whole blocks, and leaves its last token to run", "[prefix]") {
  PageAllocator allocator = Make({{8}});
  const Tokens tokens = Counting(128);
  const SequenceId first = Prefill(allocator, {tokens});
  const SequenceId second = Must(allocator.AddSequence({tokens}));
  CHECK(Must(allocator.Length(second)) == 64);
  CHECK(TableOf(allocator, second) == Pages{TableOf(allocator, first)[0]});
  CHECK(Hit(allocator, {tokens}) == 128);
  CHECK(Must(allocator.Lookup({.tokens = tokens, .max_hit = 63})).tokens == 0);
  CHECK(allocator.counters().hit_tokens == 64);
}

TEST_CASE("Keys are the SHA-256 chain that the docs state", "[prefix]") {
  const Tokens tokens{1, 2, 3, 4};
  const auto keys = Must(Make({{1, 2}}).KeysOf({tokens, "m", "a", "s", {{{3, "image"}}}}));
  REQUIRE(keys.size() == 2);
  CHECK(absl::BytesToHexString(std::string(keys[1].bytes.begin(), keys[1].bytes.end())) ==
        "e1f87e95cfba3050cefb617e2d1655989e30d647e9c3589a667bd627a2f629d6");
}

TEST_CASE("Fault: ambiguous keys", "[prefix][faults]") {
  PageAllocator allocator = Make({{8}});
  const Tokens tokens = Counting(64);
  Serve(allocator, {.tokens = tokens, .model = "ab", .adapter = "x"});
  CHECK(Hit(allocator, {.tokens = tokens, .model = "ab", .adapter = "x"}) == 64);
  CHECK(Hit(allocator, {.tokens = tokens, .model = "ab", .salt = "x"}) == 0);
  CHECK(Hit(allocator, {.tokens = tokens, .model = "a", .adapter = "bx"}) == 0);
}

TEST_CASE("Fault: truncated digests", "[prefix][faults]") {
  PageAllocator allocator = Make({{8}});
  const Tokens tokens = Counting(192);
  const auto hit = [&](int64_t position, const std::string& digest) {
    return Hit(allocator, {.tokens = tokens, .media = {{{position, digest}}}});
  };
  const std::string digest(64, 'a');
  Serve(allocator, {.tokens = tokens, .media = {{{70, digest}}}});
  CHECK(hit(70, digest) == 192);
  CHECK(hit(71, digest) == 64);
  for (const size_t place : {0, 32, 63})
    CHECK(hit(70, std::string(digest).replace(place, 1, "b")) == 64);
}

TEST_CASE("Fault: weak hashes", "[prefix][faults]") {
  PageAllocator allocator = Make({{8, 2}});
  Serve(allocator, {{{1, 40, 7, 7}}});
  Serve(allocator, {{{5, 5}}});
  CHECK(Hit(allocator, {{{2, 9}}}) == 0);
  CHECK(Hit(allocator, {{{5, 5, 7, 7}}}) == 2);
}

TEST_CASE("Fault: published before written", "[prefix][faults]") {
  PageAllocator allocator = Make({{8}});
  const Tokens tokens = Counting(128);
  const SequenceId sequence = Must(allocator.AddSequence({tokens}));
  const StepId step = Open(allocator, {{sequence, 128}});
  CHECK(Hit(allocator, {tokens}) == 0);
  Must(allocator.Abort(step));
  Must(allocator.Release(sequence));
  CHECK(Must(allocator.Length(Must(allocator.AddSequence({tokens})))) == 0);
}

TEST_CASE("Fault: reuse under a running kernel", "[allocator][faults]") {
  PageAllocator allocator = Make({{1}});
  const SequenceId running = Must(allocator.AddSequence());
  const StepId step = Open(allocator, {{running, 1}});
  Must(allocator.Release(running));
  const SequenceId next = Must(allocator.AddSequence());
  Refused(allocator.Reserve({{{next, 1}}}), "out of pages", Code::kResourceExhausted);
  Must(allocator.Commit(step));
  Grow(allocator, next, 1);
}

TEST_CASE("Fault: speculation leaks", "[allocator][faults]") {
  PageAllocator allocator = Make({{4}});
  const SequenceId sequence = Prefill(allocator, {Counting(62)});
  const StepId step = Open(allocator, {{sequence, 4, 4}});
  CHECK(Must(allocator.FreePages()) == 2);
  Must(allocator.Commit(step, {{1}}));
  CHECK(Must(allocator.FreePages()) == 3);
  Must(allocator.Release(sequence));
  CHECK(Must(allocator.FreePages()) == 4);
}

TEST_CASE("Fault: state lost with the window", "[prefix][faults]") {
  PageAllocator allocator = Make({{32}, kWindow}, {.checkpoint_tokens = 256});
  const Tokens tokens = Counting(520);
  Serve(allocator, {std::span(tokens).first(512)});
  CHECK(Must(allocator.Lookup({tokens})).tokens == 512);
  // A hit makes the checkpoint at 256 the newer one. Five other pages then evict that at 512.
  Must(allocator.Release(Must(allocator.AddSequence({std::span(tokens).first(300)}))));
  const SequenceId other = Must(allocator.AddSequence());
  Grow(allocator, other, 5 * 64);
  const Match match = Must(allocator.Lookup({tokens}));
  CHECK(match.tokens == 256);
  CHECK(match.shared_tokens == 512);
  Must(allocator.Truncate(other, 0));
  Grow(allocator, other, 512);
  CHECK(Must(allocator.Lookup({tokens})).tokens == 0);
}

TEST_CASE("Checkpoints are sparse, and appear where prompts branch", "[prefix]") {
  PageAllocator allocator = Make({{64}, {32, 64, 1, Window{64}}}, {.checkpoint_tokens = 512});
  Tokens tokens = Counting(1400);
  const SequenceId sequence = Prefill(allocator, {std::span(tokens).first(200)});
  for (int64_t position = 200; position < 1400; ++position) {
    Must(allocator.AppendTokens(sequence, position, {&tokens[position], 1}));
    Grow(allocator, sequence, 1);
  }
  CHECK(Gauge(allocator, "checkpoints") == 6);
  for (const auto& [length, hit] : {std::pair{500, 192}, {1000, 512}, {1270, 1024}, {1400, 1344}}) {
    CHECK(Hit(allocator, {std::span(tokens).first(length)}) == hit);
  }
  tokens[400] = -1;
  Serve(allocator, {std::span(tokens).first(600)});
  tokens[400] = -2;
  CHECK(Hit(allocator, {tokens}) == 384);
}

TEST_CASE("Tails are evicted first, and pinned prefixes never", "[prefix]") {
  PageAllocator allocator =
      Make({{6}}, {.eviction = Must(ParseEviction(GENERATE("lru", "adaptive")))});
  const Tokens pinned = Counting(128);
  const Tokens other = Counting(256, 1000);
  Serve(allocator, {pinned});
  const SequenceId pin = Must(allocator.Pin({pinned}));
  CHECK(Must(allocator.Length(pin)) == 128);
  Serve(allocator, {other});
  Serve(allocator, {Counting(64, 2000)});
  CHECK(Hit(allocator, {other}) == 192);
  allocator.DropCached();
  CHECK(Hit(allocator, {other}) == 0);
  CHECK(Hit(allocator, {pinned}) == 128);
  CHECK(Must(allocator.FreePages()) == 4);
  Must(allocator.Release(pin));
  CHECK(Must(allocator.FreePages()) == 6);
}

TEST_CASE("Forks that name the same rows differently do not overfill the index", "[prefix]") {
  PageAllocator allocator = Make({{1}});
  const SequenceId parent = Must(allocator.AddSequence());
  Grow(allocator, parent, 64);
  for (Token first = 0; first < 3; ++first) {
    Must(allocator.AppendTokens(Must(allocator.Fork(parent)), 0, Counting(64, first)));
  }
  CHECK(Gauge(allocator, "blocks") == 1);
  Must(allocator.Audit());
}

TEST_CASE("Evicted prefixes come back from the host, as far as there is room", "[prefix][host]") {
  PageAllocator allocator = Make({{.num_pages = 4, .host_pages = 4}});
  const Tokens tokens = Counting(193);
  Serve(allocator, {tokens});
  const SequenceId other = Prefill(allocator, {Counting(192, 1000)});
  const Match match = Must(allocator.Lookup({tokens}));
  CHECK(std::pair{match.tokens, match.host_tokens} == std::pair<int64_t, int64_t>{192, 128});
  const SequenceId squeezed = Must(allocator.AddSequence({tokens}));
  CHECK(Must(allocator.Length(squeezed)) == 64);
  Must(allocator.Release(other));
  CHECK(Must(allocator.Length(Must(allocator.AddSequence({tokens})))) == 192);
  CHECK(allocator.transfers().groups[0].onloads.size() == 2);
  CHECK(allocator.counters().host_hit_tokens == 128);
}

TEST_CASE("With a host tier, a step need not wait for its own evictions", "[prefix][host]") {
  PageAllocator allocator = Make({{.num_pages = 128, .host_pages = 128}});
  for (Token prompt = 0; prompt < 100; ++prompt) Serve(allocator, {Tokens(128, prompt)});
  const StepPlan* plan = Must(allocator.Reserve({{{Must(allocator.AddSequence()), 128}}}));
  CHECK(allocator.transfers().groups[0].offloads.size() == 2);
  CHECK(plan->after < allocator.transfers().ticket);
}

TEST_CASE("Events name parents, and a full queue leaves a gap", "[prefix]") {
  PageAllocator allocator = Make({{4}}, {.max_events = 2});
  const Tokens tokens = Counting(192);
  const std::vector<PrefixKey> keys = Must(allocator.KeysOf({tokens}));
  Serve(allocator, {tokens});
  std::vector<PrefixEvent> events = Must(allocator.TakeEvents());
  REQUIRE(events.size() == 2);
  CHECK((events[0].stored && !events[0].parent.has_value()));
  CHECK((events[1].entry.key == keys[1] && events[1].parent == keys[0]));
  Serve(allocator, {Counting(65, 1000)});
  events = Must(allocator.TakeEvents());
  CHECK((events[0].number == 3 && !events[0].stored && events[0].entry.key == keys[2]));
  CHECK(allocator.counters().dropped_events == 1);
}

TEST_CASE("Metrics are Prometheus text", "[allocator]") {
  PageAllocator allocator = Make({{4}, {9}});
  Serve(allocator, {Counting(70)});
  const std::string text = ToPrometheus(allocator.Metrics());
  for (const char* lines :
       {"# TYPE kvcache_prompt_tokens_total counter\nkvcache_prompt_tokens_total 70\n",
        "# TYPE kvcache_pages gauge\nkvcache_pages{group=\"0\"} 4\nkvcache_pages{group=\"1\"} "
        "9\n"}) {
    CHECK(text.find(lines) != std::string::npos);
  }
}

}  // namespace
}  // namespace kvcache::test
