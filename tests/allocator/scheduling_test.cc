// Twins, admission, whole batches of ids, and trees of drafts.

#include "allocator/support.h"

namespace kvcache::test {
namespace {

using Nodes = std::vector<int32_t>;
using Counts = std::vector<int64_t>;

// One step of a scheduler that lets twins wait. Returns the tokens that it computed.
int64_t PrefillTogether(PageAllocator& allocator, const std::vector<SequenceId>& all,
                        int64_t length) {
  std::vector<Growth> batch;
  int64_t computed = 0;
  for (const SequenceId sequence : all) {
    const Match match = Must(allocator.CatchUp(sequence));
    if (match.pending_tokens > 0) continue;
    batch.push_back({sequence, Must(allocator.NextChunk(sequence, length - match.tokens))});
    computed += batch.back().tokens;
  }
  Must(allocator.Commit(Open(allocator, batch)));
  return computed;
}

TEST_CASE("Eight requests that arrive together compute their prefix once", "[allocator][twins]") {
  std::vector<PoolSpec> pools{{600, 16}};
  const std::string kind = GENERATE("plain", "window", "state");
  if (kind == "window") pools.push_back({600, 16, 1, Window{32}});
  if (kind == "state") pools.push_back({.num_pages = 40, .recurrence = Recurrence{16}});
  const int64_t own = GENERATE(1, 200);
  CAPTURE(kind, own);
  PageAllocator allocator = Make(pools);
  std::vector<SequenceId> all;
  for (Token request = 0; request < 8; ++request) {
    Tokens prompt = Counting(1024);
    prompt.resize(1024 + own, 5000 + request);
    CHECK(Must(allocator.Lookup({prompt})).pending_tokens == (request == 0 ? 0 : 1024));
    all.push_back(Must(allocator.AddSequence({prompt})));
  }
  int64_t computed = 0;
  for (int step = 0; step < 16; ++step) computed += PrefillTogether(allocator, all, 1024 + own);
  CHECK(computed == 1024 + 8 * own);
  CHECK(600 - Must(allocator.FreePages()) == (own == 1 ? 72 : 168));
  CHECK(allocator.counters().hit_tokens == int64_t{7} * 1024);
  CHECK(allocator.counters().prompt_tokens == 8 * (1024 + own));
  Must(allocator.Audit());
}

TEST_CASE("A twin waits only for one that can serve it", "[allocator][twins]") {
  PageAllocator allocator = Make({{64, 4}});
  const Tokens prompt = Counting(16);
  const SequenceId first = Must(allocator.AddSequence({prompt}));
  const SequenceId second = Must(allocator.AddSequence({prompt}));
  const auto pending = [&](SequenceId id) { return Must(allocator.CatchUp(id)).pending_tokens; };
  CHECK(pending(first) == 0);
  CHECK(pending(second) == 12);  // Its last token is left to run.
  CHECK(pending(Must(allocator.AddSequence({.tokens = prompt, .salt = "other"}))) == 0);

  SECTION("one that was added later, once that has started") {
    Grow(allocator, second, 5);
    const Match match = Must(allocator.CatchUp(first));
    CHECK(std::pair{match.tokens, match.pending_tokens} == std::pair<int64_t, int64_t>{4, 8});
    CHECK(pending(second) == 0);
  }
  SECTION("not one that is released") {
    Must(allocator.Release(first));
    CHECK(pending(second) == 0);
  }
  SECTION("not one of old weights") {
    Grow(allocator, first, 5);
    allocator.Invalidate();
    CHECK(pending(second) == 0);
  }
  SECTION("and one that has started, or has a limit, keeps to it") {
    const SequenceId limited = Must(allocator.AddSequence({.tokens = prompt, .max_hit = 9}));
    Grow(allocator, second, 1);
    Grow(allocator, first, 16);
    CHECK(Must(allocator.CatchUp(second)).tokens == 1);
    CHECK(Must(allocator.CatchUp(limited)).tokens == 8);
  }
}

TEST_CASE("A dry run and a refusal give each group's shortfall", "[allocator][admission]") {
  PageAllocator allocator = Make({{4, 4}, {20, 2}, {2, 4, 2}});
  Serve(allocator, {Counting(8, 100)});
  const SequenceId sequence = Must(allocator.AddSequence());
  CHECK(Must(allocator.DryRun({{{sequence, 25}}})) ==
        std::vector<PageNeed>{{7, 3}, {13, 0}, {3, 1}});
  CHECK(Must(allocator.DryRun({{{sequence, 16}}})) ==
        std::vector<PageNeed>{{4, 0}, {8, 0}, {2, 0}});
  CHECK(allocator.counters().out_of_pages == 0);
  CHECK(Hit(allocator, {Counting(8, 100)}) == 8);
  CHECK(ShortfallOf(allocator.Reserve({{{sequence, 25}}}).status()) == Counts{3, 0, 1});
  Refused(allocator.DryRun({{{sequence, -1}}}), "tokens: got -1");
  CHECK(ShortfallOf(allocator.Reserve({{{sequence, -1}}}).status()).empty());
}

TEST_CASE("A batch of ids goes to every sequence, or to none", "[allocator]") {
  PageAllocator allocator = Make({{8, 2}});
  const std::vector<SequenceId> both{Must(allocator.AddSequence()), Must(allocator.AddSequence())};
  Must(allocator.Commit(Open(allocator, {{both[0], 4}, {both[1], 4}})));
  const Tokens rows{1, 2, 3, 4, 7, 8, -1, 9};
  Refused(allocator.AppendBatch(both, Counts{0, 1}, rows), "position: got 1, needs 0");
  Refused(allocator.AppendBatch(both, Counts{0}, rows), "positions: got 1");
  Refused(allocator.AppendBatch(both, Counts{0, 0}, Tokens{1, 2, 3}), "tokens: got 3");
  Refused(allocator.AppendBatch(std::vector{both[0], both[0]}, Counts{0, 0}, rows), "twice");
  CHECK(Gauge(allocator, "blocks") == 0);
  Must(allocator.AppendBatch(both, Counts{0, 0}, rows));
  CHECK(Hit(allocator, {Tokens{1, 2, 3, 4}}) == 4);
  CHECK(Hit(allocator, {Tokens{7, 8, 9, 9}}) == 2);
  Must(allocator.AppendBatch(both, Counts{4, 2}, Tokens{-1, 9}));
  Must(allocator.AppendBatch(both, Counts{4, 3}, Tokens{5, 9}));
  CHECK(Hit(allocator, {Tokens{7, 8, 9, 9}}) == 4);
}

TEST_CASE("A commit keeps one branch of a tree, with its rows and ids", "[allocator][trees]") {
  PageAllocator allocator = Make({{8, 4}});
  const SequenceId plain = Must(allocator.AddSequence());
  const SequenceId sequence = Prefill(allocator, {Counting(2)});
  Must(allocator.AppendTokens(sequence, 2, Tokens{10, 11, 12, 13, 14, 15}));
  // Node 0 has 1 and 2 under it, 1 has 3, 2 has 4, and 4 has 5.
  const StepPlan& plan =
      *Must(allocator.ReserveTrees({{{plain, 1}, {sequence, 6, 5}}}, Nodes{0, 0, 1, 2, 4}));
  CHECK(plan.tree_mask == Counts{-1, 0b1, 0b11, 0b101, 0b1011, 0b10101, 0b110101});
  const StepId step = plan.id;
  const Pages pages = TableOf(allocator, sequence);

  Refused(allocator.Commit(step), "they branch");
  Refused(allocator.Commit(step, Counts{1, 3}), "they branch");
  Refused(allocator.CommitNodes(step, Nodes{-1, -1, 1, 4}, 2), "got 4 after 1");
  Refused(allocator.CommitNodes(step, Nodes{-1, 6}, 1), "nodes: got 6");
  Refused(allocator.CommitNodes(step, Nodes{2, 4, 5}, 3), "each of 2 sequences");

  const RowMoves& moves = *Must(allocator.CommitNodes(step, Nodes{0, -1, -1, -1, 0, 2, 4, 5}, 4));
  const int64_t first = int64_t{4} * pages[0];
  const int64_t second = int64_t{4} * pages[1];
  CHECK(moves.offsets == Nodes{0, 3});
  CHECK(moves.groups[0].from == Counts{second, second + 2, second + 3});
  CHECK(moves.groups[0].to == Counts{first + 3, second, second + 1});
  CHECK(Must(allocator.Length(sequence)) == 6);
  CHECK(Hit(allocator, {Tokens{0, 1, 10, 12}}) == 4);
  CHECK(Hit(allocator, {Tokens{0, 1, 10, 11}}) == 0);
  Must(allocator.AppendTokens(sequence, 6, Tokens{16}));
}

TEST_CASE("A tree may fill its mask, and bad ones are refused", "[allocator][trees]") {
  PageAllocator allocator = Make({{40, 4}});
  const SequenceId sequence = Must(allocator.AddSequence());
  const auto reserve = [&](int64_t tokens, int64_t drafts, const Nodes& parents) {
    return allocator.ReserveTrees({{{sequence, tokens, drafts}}}, parents);
  };
  Refused(reserve(3, 2, {0}), "parents: got 1, needs one for each of 2");
  Refused(reserve(3, 2, {0, 2}), "parents: got 2, needs 0 to 1");
  Refused(reserve(4, 2, {1, 0}), "parents: got 0, needs 1 to 2");
  Refused(reserve(65, 2, {62, 62}), "tokens: got 65, needs at most 64");
  const StepPlan* chain = Must(reserve(65, 2, {62, 63}));
  CHECK(chain->tree_mask.empty());
  Must(allocator.Abort(chain->id));

  const StepPlan* roots = Must(reserve(64, 64, Nodes(64, -1)));
  CHECK(roots->tree_mask.back() == INT64_MIN);
  CHECK(Must(allocator.CommitNodes(roots->id, Nodes{63}, 1))->groups[0].from.size() == 1);
  CHECK(Must(allocator.Length(sequence)) == 1);

  PageAllocator sinks = Make({{8, 4, 1, Window{.tokens = 1, .keep_first = 2}}});
  Refused(sinks.ReserveTrees({{{Must(sinks.AddSequence()), 3, 2}}}, Nodes{0, 0}),
          "among the first 2");
  PageAllocator pooled = Make({{8, 4}, {8, 1, 4}});
  Refused(pooled.ReserveTrees({{{Must(pooled.AddSequence()), 3, 2}}}, Nodes{0, 0}),
          "group 1 pools 4");
}

}  // namespace
}  // namespace kvcache::test
