// What metrics and events tell an operator and a router.

#include "allocator/support.h"

namespace kvcache::test {
namespace {

TEST_CASE("A preempted request that comes back is no hit", "[allocator][metrics]") {
  PageAllocator allocator = Make({{100, 4}});
  for (Token request = 0; request < 10; ++request) {
    Serve(allocator, {Counting(16, 100 * request)});
    Serve(allocator, {.tokens = Counting(18, 100 * request), .preempted = true});
  }
  CHECK(Gauge(allocator, "hit_tokens_total") == 0);
  CHECK(Gauge(allocator, "prompt_tokens_total") == 160);
  CHECK(Gauge(allocator, "preempted_hit_tokens_total") == 160);
  CHECK(Gauge(allocator, "preempted_prompt_tokens_total") == 180);
}

TEST_CASE("Evictions are aged from their last use, across tiers", "[allocator][metrics]") {
  PageAllocator allocator = Make({{1, 4, 1, {}, 1}});
  for (const double seconds : {0.0, 2.0, 7.5}) {
    Must(allocator.SetTime(seconds));
    Serve(allocator, {Counting(4, static_cast<Token>(seconds))});
  }
  CHECK(Gauge(allocator, "eviction_age_milliseconds") == 5500);
  CHECK(Gauge(allocator, "host_eviction_age_milliseconds") == 7500);
  CHECK(Gauge(allocator, "evicted_idle_milliseconds_total") == 2000 + 5500 + 7500);
}

TEST_CASE("Live sequences and pins are listed, the oldest first", "[allocator][metrics]") {
  PageAllocator allocator = Make({{16, 4, 1, {}, 16}});
  Must(allocator.SetTime(10));
  const SequenceId gone = Must(allocator.AddSequence());
  const SequenceId parked = Prefill(allocator, {Counting(9)});
  Must(allocator.Suspend(parked));
  Must(allocator.Release(gone));
  Must(allocator.SetTime(12));
  const SequenceId pin = Must(allocator.Pin({Counting(4)}));
  Must(allocator.SetTime(12.5));
  const std::vector<SequenceInfo> live = Must(allocator.Sequences());
  REQUIRE(live.size() == 2);
  const auto fields = [](const SequenceInfo& one) {
    return std::tuple{one.sequence, one.length, one.pages, one.seconds, one.pinned, one.suspended};
  };
  CHECK(fields(live[0]) == std::tuple{parked, 9, 3, 2.5, false, true});
  CHECK(fields(live[1]) == std::tuple{pin, 4, 1, 0.5, true, false});
  CHECK(Gauge(allocator, "pins") == 1);
}

TEST_CASE("Labels go on every sample, escaped", "[allocator][metrics]") {
  const std::vector<Metric> metrics{{"a_total", "A.", 1}, {"b", "B.", 2, 0}};
  const auto text = [&](const std::vector<Label>& labels) { return ToPrometheus(metrics, labels); };
  CHECK(Must(text({{"model", "é\"\\\n"}, {"rank", "3"}})) == R"(# HELP kvcache_a_total A.
# TYPE kvcache_a_total counter
kvcache_a_total{model="é\"\\\n",rank="3"} 1
# HELP kvcache_b B.
# TYPE kvcache_b gauge
kvcache_b{model="é\"\\\n",rank="3",group="0"} 2
)");
  for (const std::string_view name : {"", "1a", "a-b", "__name__", "group"})
    Refused(text({{name, "x"}}), "labels: got the name");
  Refused(text({{"rank", "0"}, {"rank", "1"}}), "is taken");
}

TEST_CASE("Detailed events have tokens and the adapter, and one for a clearing",
          "[allocator][events]") {
  PageAllocator allocator = Make({{8, 4}}, {.max_events = 3, .detailed_events = true});
  const Tokens text = Counting(8);
  const Prompt prompt{.tokens = text, .adapter = "lora"};
  Serve(allocator, prompt);
  std::vector<PrefixEvent> events = Must(allocator.TakeEvents());
  REQUIRE(events.size() == 2);
  CHECK(std::tuple{events[1].tokens, events[1].adapter} == std::tuple{Counting(4, 4), "lora"});
  const Entry head = events[0].entry;

  Serve(allocator, {Counting(16, 100)});  // More than the queue holds.
  allocator.Invalidate();
  events = Must(allocator.TakeEvents());
  REQUIRE(events.size() == 1);
  CHECK(events[0].cleared);
  CHECK(allocator.counters().dropped_events == 4);

  Must(allocator.Import({&head, 1}));
  const SequenceId user = Must(allocator.AddSequence(prompt));
  allocator.DropCached();  // One block is in use, so not all is cleared.
  Must(allocator.Release(user));
  events = Must(allocator.TakeEvents());
  REQUIRE(events.size() == 2);
  CHECK(std::pair{events[0].tokens, events[1].tokens} == std::pair{Tokens(), Counting(4)});

  Refused(PageAllocator::Create({{{8, 4}}}, {.detailed_events = true}), "max_events");
}

}  // namespace
}  // namespace kvcache::test
