// New weights. The random programs check every row; these name the cases.

#include "allocator/support.h"

namespace kvcache::test {
namespace {

PageAllocator WithHostAndWindow() {
  return Make({{.num_pages = 64, .host_pages = 64},
               {.num_pages = 64, .window = Window{100}, .host_pages = 64}});
}

TEST_CASE("Nothing from before Invalidate is hit, wherever it was", "[allocator][invalidate]") {
  const std::string where = GENERATE("idle", "running", "pinned", "suspended", "host", "forked",
                                     "in a step", "released in a step", "without ids");
  CAPTURE(where);
  PageAllocator allocator = WithHostAndWindow();
  const Tokens tokens = Counting(1000);
  SequenceId old = Must(allocator.AddSequence(where == "without ids" ? Prompt{} : Prompt{tokens}));
  const StepId step = Open(allocator, {{old, 1000}});
  if (!where.ends_with("step")) Must(allocator.Commit(step));
  const bool released = where == "idle" || where == "host" || where == "released in a step";
  if (released || where == "pinned") Must(allocator.Release(old));
  if (where == "pinned") old = Must(allocator.Pin({tokens}));
  if (where == "suspended") Must(allocator.Suspend(old));
  if (where == "host") {
    Serve(allocator, {Counting(3800, 5000)});
    REQUIRE(Must(allocator.Lookup({tokens})).host_tokens > 0);
  }

  allocator.Invalidate();
  CHECK(Hit(allocator, {tokens}) == 0);
  if (where.ends_with("step")) Must(allocator.Commit(step));
  if (where == "suspended") Must(allocator.Resume(old));
  if (where == "without ids") Must(allocator.AppendTokens(old, 0, tokens));
  if (where == "forked") Must(allocator.Release(std::exchange(old, Must(allocator.Fork(old)))));
  if (!released) {
    Must(allocator.AppendTokens(old, 1000, Counting(100, 1000)));
    Grow(allocator, old, 100);
    CHECK(Must(allocator.PublishedKeys(old)).empty());
    Must(allocator.Release(old));
  }
  Must(allocator.Audit());
  CHECK(Hit(allocator, {Counting(1100)}) == 0);
  CHECK(Gauge(allocator, "blocks") + Gauge(allocator, "host_blocks") == 0);
  CHECK(Gauge(allocator, "checkpoints") + Gauge(allocator, "host_checkpoints") == 0);
  CHECK(Gauge(allocator, "invalidations_total") == 1);

  Serve(allocator, {tokens});
  CHECK(Hit(allocator, {tokens}) == 960);
}

TEST_CASE("An outdated sequence resumes on its own rows", "[allocator][invalidate]") {
  PageAllocator allocator = WithHostAndWindow();
  const Tokens tokens = Counting(200);
  const SequenceId old = Prefill(allocator, {tokens});
  Must(allocator.Suspend(old));
  allocator.Invalidate();
  const Pages newer = TableOf(allocator, Prefill(allocator, {tokens}));
  Must(allocator.Resume(old));
  CHECK(allocator.transfers().groups[0].onloads.size() == 4);
  CHECK(std::ranges::find_first_of(newer, TableOf(allocator, old)) == newer.end());
}

TEST_CASE("A sequence that was only waiting publishes after Invalidate",
          "[allocator][invalidate]") {
  PageAllocator allocator = WithHostAndWindow();
  const Tokens tokens = Counting(200);
  const SequenceId waiting = Must(allocator.AddSequence({tokens}));
  allocator.Invalidate();
  Grow(allocator, waiting, 200);
  CHECK(Hit(allocator, {tokens}) == 192);
}

}  // namespace
}  // namespace kvcache::test
