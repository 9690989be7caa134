// The slots of recurrent state. kvcache/state_test.cc has the cases that need its bytes.

#include "allocator/support.h"

namespace kvcache::test {
namespace {

PageAllocator WithState(int64_t slots, bool in_place) {
  return Make({{.num_pages = slots, .recurrence = Recurrence{.in_place = in_place}}, {1024}});
}

TEST_CASE("A decode step copies and clears no state", "[recurrent]") {
  const bool in_place = GENERATE(false, true);
  PageAllocator allocator = WithState(in_place ? 2 : 3, in_place);
  const SequenceId sequence = Must(allocator.AddSequence());
  Grow(allocator, sequence, 10);
  for (int step = 0; step < 200; ++step) {
    const PageId before = TableOf(allocator, sequence).back();
    const StepPlan& plan = *Must(allocator.Reserve({{{sequence, 1}}}));
    const StepPlan::Group& state = plan.groups[0];
    CHECK((state.clears.empty() && state.copy_to.empty() && state.reads == Pages{before}));
    CHECK((state.tables[0].pages[0] == before) == in_place);
    Must(allocator.Commit(plan.id));
  }
  CHECK(TableOf(allocator, sequence).size() == 1);
}

TEST_CASE("Drafts take a slot each, and only until the next step", "[recurrent]") {
  const bool in_place = GENERATE(false, true);
  PageAllocator allocator = WithState(in_place ? 5 : 6, in_place);
  const SequenceId sequence = Must(allocator.AddSequence());
  Grow(allocator, sequence, 10);
  for (int step = 0; step < 3; ++step) Must(allocator.Commit(Open(allocator, {{sequence, 4, 3}})));
  Refused(allocator.Truncate(sequence, 18),
          "cannot go back, and has no snapshot there; needs 0, 19, 20, 21, 22", Code::kOutOfRange);
  Must(allocator.Truncate(sequence, 20));
  Refused(allocator.Reserve({{{sequence, 5, 4}}}), "out of pages", Code::kResourceExhausted);
  Must(allocator.Truncate(sequence, 19));
  Refused(allocator.Reserve({{{sequence, 70, 64}}}), "drafts: got 64, needs at most 63");
}

TEST_CASE("A step in place can be cancelled, and aborted only with its sequences", "[recurrent]") {
  PageAllocator allocator = WithState(4, true);
  const SequenceId sequence = Must(allocator.AddSequence());
  Grow(allocator, sequence, 10);
  const Pages before = TableOf(allocator, sequence);
  StepId step = Open(allocator, {{sequence, 1}});
  Refused(allocator.Abort(step), "in place, and that cannot go back", Code::kOutOfRange);
  Must(allocator.Cancel(step));
  CHECK(TableOf(allocator, sequence) == before);
  step = Open(allocator, {{sequence, 1}});
  Must(allocator.Release(sequence));
  Must(allocator.Abort(step));
  CHECK(Must(allocator.FreePages()) == 3);
}

TEST_CASE("Chunks end where checkpoints are wanted", "[recurrent]") {
  PageAllocator allocator = WithState(16, false);
  const auto chunk_ends = [&](const Tokens& tokens) {
    const SequenceId sequence = Must(allocator.AddSequence({tokens}));
    std::vector<int64_t> ends{Must(allocator.Length(sequence))};
    while (ends.back() < std::ssize(tokens)) {
      Grow(allocator, sequence,
           Must(allocator.NextChunk(sequence, std::ssize(tokens) - ends.back())));
      ends.push_back(Must(allocator.Length(sequence)));
    }
    return ends;
  };
  Tokens tokens = Counting(10000);
  CHECK(chunk_ends(tokens) == std::vector<int64_t>{0, 8192, 9920, 9984, 10000});
  tokens.resize(1000);
  tokens[700] = -1;
  CHECK(chunk_ends(tokens) == std::vector<int64_t>{0, 640, 896, 960, 1000});
  tokens[690] = -1;
  CHECK(chunk_ends(tokens) == std::vector<int64_t>{640, 896, 960, 1000});
  CHECK(Must(allocator.NextChunk(Must(allocator.AddSequence()), 9000)) == 9000);
  Refused(allocator.NextChunk(Must(allocator.AddSequence()), -1), "tokens: got -1");
}

TEST_CASE("A snapshot waits for ids that come late", "[recurrent]") {
  PageAllocator allocator = WithState(4, GENERATE(false, true));
  const Tokens tokens = Counting(70);
  const SequenceId sequence = Prefill(allocator, {std::span(tokens).first(60)});
  for (int step = 0; step < 10; ++step) Grow(allocator, sequence, 1);
  CHECK(Hit(allocator, {tokens}) == 0);
  Must(allocator.AppendTokens(sequence, 60, std::span(tokens).subspan(60)));
  CHECK(Hit(allocator, {tokens}) == 64);
}

TEST_CASE("A larger allocator takes over snapshots", "[recurrent]") {
  PageAllocator small = WithState(3, false);
  const Tokens tokens = Counting(64);
  const SequenceId sequence = Prefill(small, {tokens});
  Refused(WithState(8, true).TakeOver(small), "another recurrence");
  PageAllocator large = WithState(8, false);
  Must(large.TakeOver(small));
  Must(large.Audit());
  Grow(large, sequence, 1);
  CHECK(Hit(large, {tokens}) == 64);
  CHECK(Must(large.FreePages()) == 6);
}

TEST_CASE("Recurrent pools that cannot work are refused", "[recurrent]") {
  const auto create = [](const std::vector<PoolSpec>& pools) {
    return PageAllocator::Create(pools);
  };
  Refused(create({{.num_pages = 1, .recurrence = Recurrence{}}}), "slot 0 is padding");
  Refused(create({{.num_pages = 4, .window = Window{4}, .recurrence = Recurrence{}}}),
          "needs neither");
  Refused(create({{.num_pages = 4, .recurrence = Recurrence{0}}}), "snapshot_tokens: got 0");
  Refused(create({{.num_pages = 4, .recurrence = Recurrence{}},
                  {.num_pages = 4, .recurrence = Recurrence{.in_place = true}}}),
          "in_place: got it in only a part");
}

}  // namespace
}  // namespace kvcache::test
