#include "allocator/support.h"

namespace kvcache::test {
namespace {

std::vector<PoolSpec> Pools(int64_t pages) {
  return {{pages, 4, 1, {}, pages}, {pages, 4, 1, Window{.tokens = 4, .keep_first = 1}, pages}};
}

TEST_CASE("A larger allocator takes over sequences, prefixes and events", "[allocator]") {
  PageAllocator small = Make(Pools(16), {.eviction = MakeLru, .max_events = 100});
  const Tokens older = Counting(8, 100);
  const Tokens newer = Counting(8, 200);
  const Tokens running = Counting(18);
  Serve(small, {older});
  Serve(small, {newer});
  const SequenceId live = Prefill(small, {running});
  const SequenceId suspended = Must(small.Fork(live));
  Must(small.Suspend(suspended));
  const Pages table = TableOf(small, live, 1);
  const int64_t free = Must(small.FreePages());

  PageAllocator large = Make(Pools(32), {.eviction = MakeLru, .max_events = 100});
  Must(large.TakeOver(small));
  Must(large.Audit());
  CHECK(TableOf(large, live, 1) == table);
  CHECK(Must(large.FreePages()) == free + 16);
  CHECK(Hit(large, {older}) == 8);
  CHECK(Hit(large, {running}) == 16);
  CHECK(Must(large.TakeEvents()).size() == 8 + 6);
  Must(large.Resume(suspended));
  Must(large.Release(suspended));

  // The plan has the whole table, and the prefix that was idle longest is the first to go.
  const StepPlan& plan = *Must(large.Reserve(std::vector<Growth>{{live, 2 + 4 * 23}}));
  CHECK(plan.groups[0].tables[0].changed == 0);
  CHECK(Must(large.Lookup({older, {}, {}, {}, {}, 8})).host_tokens > 0);
  CHECK(Must(large.Lookup({newer, {}, {}, {}, {}, 8})).host_tokens == 0);
  Must(large.Commit(plan.id));
  Must(large.Audit());

  Must(small.Audit());
  CHECK(Must(small.FreePages()) == 16);
  Refused(small.Length(live), "sequence: got");
}

TEST_CASE("An allocator that cannot be taken over stays whole", "[allocator]") {
  PageAllocator small = Make(Pools(8));
  const SequenceId sequence = Must(small.AddSequence());
  const StepId step = Open(small, {{sequence, 5}});
  PageAllocator large = Make(Pools(9));
  Refused(large.TakeOver(small), "an open step");
  Must(small.Commit(step));
  Refused(large.TakeOver(large), "the same one");
  Refused(Make(Pools(7)).TakeOver(small), "needs at most 7");
  Refused(Make({{9, 4}}).TakeOver(small), "got 2 groups");
  Refused(Make({{9, 4, 1, {}, 9}, {9, 4, 1, Window{4}, 9}}).TakeOver(small), "another window");
  Must(large.AddSequence());
  Refused(large.TakeOver(small), "never been used");
  CHECK(Must(small.Length(sequence)) == 5);
  Must(small.Audit());
}

}  // namespace
}  // namespace kvcache::test
