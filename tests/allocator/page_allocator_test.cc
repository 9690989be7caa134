#include "allocator/support.h"

namespace kvcache::test {
namespace {

TEST_CASE("A reservation is for all sequences and groups, or none", "[allocator]") {
  PageAllocator allocator = Make({{8, 4}, {3, 8}});
  const SequenceId a = Must(allocator.AddSequence());
  const SequenceId b = Must(allocator.AddSequence());
  Grow(allocator, a, 9);
  const auto refused = allocator.Reserve({{{a, 1}, {b, 9}}});
  CHECK(absl::IsResourceExhausted(refused.status()));
  Refused(refused, "needs 2 in group 1, and 1 are free", Code::kResourceExhausted);
  CHECK(Must(allocator.ReservedLength(a)) == 9);
  CHECK(Must(allocator.FreePages(0)) == 5);
  CHECK(TableOf(allocator, a) == Pages{0, 1, 2});
  CHECK(TableOf(allocator, b).empty());
}

TEST_CASE("A released handle stays dead when its place is used again", "[allocator]") {
  PageAllocator allocator = Make({{4}});
  const SequenceId old = Must(allocator.AddSequence());
  Must(allocator.Release(old));
  const SequenceId next = Must(allocator.AddSequence());
  CHECK(next != old);
  for (const SequenceId dead : {old, SequenceId{}, SequenceId{UINT64_MAX}}) {
    Refused(allocator.Release(dead), "released or never added");
    Refused(allocator.Reserve({{{dead, 1}}}), "released or never added");
    Refused(allocator.Fork(dead), "released or never added");
    Refused(allocator.Length(dead), "released or never added");
  }
  Must(allocator.Release(next));
}

TEST_CASE("A plan lists only what changed", "[allocator]") {
  PageAllocator allocator = Make({{8, 4}, {8, 2, 4}, {8, 4, 1, Window{4}}});
  const SequenceId a = Must(allocator.AddSequence());
  Grow(allocator, a, 11);
  const StepPlan* plan = Must(allocator.Reserve({{{a, 1}}}));
  const auto range = [&](int group) {
    const StepPlan::Table& table = plan->groups[group].tables[0];
    return std::array{table.first, table.changed, table.end, table.rows};
  };
  CHECK(range(0) == std::array{0, 3, 3, 12});
  CHECK(range(1) == std::array{0, 1, 2, 3});
  CHECK(range(2) == std::array{1, 3, 3, 12});
  CHECK(plan->groups[0].clears.empty());
  CHECK(plan->groups[1].clears == Pages{1});
}

TEST_CASE("A fork shares pages until it writes", "[allocator]") {
  PageAllocator allocator = Make({{8, 4}});
  const SequenceId parent = Must(allocator.AddSequence());
  Grow(allocator, parent, 10);
  const SequenceId child = Must(allocator.Fork(parent, 6));
  CHECK(TableOf(allocator, child) == Pages{0, 1});
  CHECK(Must(allocator.FreePages()) == 5);

  const StepPlan* plan = Must(allocator.Reserve({{{child, 1}, {parent, 1}}}));
  CHECK(plan->groups[0].copy_from == Pages{1});
  CHECK(plan->groups[0].copy_to == Pages{3});
  Must(allocator.Abort(plan->id));
  CHECK(TableOf(allocator, child) == Pages{0, 1});
  CHECK(Must(allocator.FreePages()) == 5);
}

TEST_CASE("A window gives pages back, and cannot go back past them", "[allocator]") {
  PageAllocator allocator = Make({{4, 4, 1, Window{6}}});
  const SequenceId a = Must(allocator.AddSequence());
  for (int step = 0; step < 101; ++step) Grow(allocator, a, 1);
  CHECK(Must(allocator.FreePages()) == 1);
  CHECK(absl::IsOutOfRange(allocator.Truncate(a, 97)));
  Refused(allocator.Fork(a, 97), "needs 0, or 98 to 101", Code::kOutOfRange);
  Must(allocator.Truncate(a, 98));
  Must(allocator.Truncate(a, 0));
  CHECK(Must(allocator.FreePages()) == 4);
}

TEST_CASE("Drafts can be truncated after their step is committed", "[allocator]") {
  PageAllocator allocator = Make({{16, 2, 1, Window{4, 4, true}}});
  const SequenceId a = Must(allocator.AddSequence());
  Must(allocator.Commit(Open(allocator, {{a, 1000, 9}})));
  CHECK(Must(allocator.FreePages()) == 8);
  Must(allocator.Truncate(a, 991));
  Refused(allocator.Truncate(a, 987), "no longer retain", Code::kOutOfRange);
}

TEST_CASE("Steps overlap, and end in order", "[allocator]") {
  PageAllocator allocator = Make({{8}});
  const SequenceId a = Must(allocator.AddSequence());
  const StepId first = Open(allocator, {{a, 5}});
  const StepId second = Open(allocator, {{a, 3, 2}});
  Refused(allocator.Reserve({{{a, 1}}}), "drafts are in an open step");
  Refused(allocator.Commit(second), "needs the oldest");
  Refused(allocator.Abort(first), "needs the newest");
  Refused(allocator.Fork(a), "in an open step");
  Refused(allocator.Truncate(a, 0), "in an open step");
  Must(allocator.Commit(first));
  Refused(allocator.Commit(first), "has ended");
  Refused(allocator.Commit(second, {{0}}), "accepted: got 0, needs 1 to 3");
  Refused(allocator.Commit(second, {{1, 1}}), "accepted: got 2 counts");
  Must(allocator.Commit(second, {{2}}));
  CHECK(Must(allocator.Length(a)) == 7);
  for (int step = 0; step < PageAllocator::kMaxOpenSteps; ++step) Open(allocator, {});
  Refused(allocator.Reserve({}), "8 steps open");
}

TEST_CASE("The allocator says what is wrong with its arguments", "[allocator]") {
  const auto create = [](const std::vector<PoolSpec>& groups,
                         const AllocatorOptions& options = {}) {
    return PageAllocator::Create(groups, options).status();
  };
  Refused(create({}), "groups: got none");
  Refused(create(std::vector<PoolSpec>(17, {1})), "groups: got 17");
  Refused(create({{0}}), "num_pages: got 0");
  Refused(create({{int64_t{1} << 40}}), "num_pages: got");
  Refused(create({{1, 0}}), "rows_per_page: got 0");
  Refused(create({{1, 64, INT64_MAX}}), "ratio: got");
  Refused(create({{1, 64, 4, Window{1}}}), "needs 1 with a window");
  Refused(create({{1, 64, 1, Window{-1}}}), "window: got -1");
  Refused(create({{1, 8191}, {1, 8192}}), "line up only");
  Refused(create({{1}, {.num_pages = 1, .host_pages = 1}}), "all or none");
  Refused(create({{1}}, {.eviction = {}}), "eviction: got no policy");
  Refused(create({{1}}, {.max_events = -1}), "max_events: got -1");
  Refused(ParseEviction("mru"), "adaptive or lru");

  PageAllocator allocator = Make({{4}});
  const SequenceId a = Must(allocator.AddSequence());
  const Tokens two{1, 2};
  Refused(allocator.Reserve({{{a, -1}}}), "tokens: got -1");
  Refused(allocator.Reserve({{{a, INT64_MAX}}}), "tokens: got");
  Refused(allocator.Reserve({{{a, 1, 2}}}), "drafts: got 2");
  Refused(allocator.Reserve({{{a, 1}, {a, 1}}}), "twice");
  Refused(allocator.Reserve({{{a, PageAllocator::kMaxLength}}}), "out of pages",
          Code::kResourceExhausted);
  Refused(allocator.Truncate(a, 1), "length: got 1");
  Refused(allocator.PageTable(a, 1), "group: got 1");
  Refused(allocator.AppendTokens(a, 1, two), "position: got 1, needs 0");
  Refused(allocator.AddSequence({.tokens = two, .max_hit = -1}), "max_hit: got -1");
  Refused(allocator.AddSequence({.tokens = two, .media = {{{2, "x"}}}}), "media position: got 2");
  Refused(allocator.Lookup({.tokens = two, .media = {{{1, "x"}, {0, "y"}}}}),
          "media position: got 0");
  Refused(allocator.Lookup({.tokens = two, .media = {{{1, ""}}}}), "digest");
  Refused(allocator.Suspend(a), "host_pages: got none");
  Refused(allocator.Resume(a), "needs a suspended one");
  Refused(allocator.Export({{{EntryKind::kBlock, {}}}}), "not on the device", Code::kNotFound);
  Refused(allocator.Import({{{EntryKind::kCheckpoint, {}}}}), "does not have");
  Must(allocator.Audit());
}

}  // namespace
}  // namespace kvcache::test
