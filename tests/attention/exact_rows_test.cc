// Exact rows: what a query reads depends on its position, and on nothing that happened to the
// cache.

#include <cmath>
#include <memory>

#include "allocator/program.h"
#include "support/attention_model.h"

namespace kvcache::test {
namespace {

constexpr int64_t kExactDim = 32;

CacheGroup Keeping(int64_t first, int64_t recent, std::optional<Window> window = {}) {
  const LayoutSpec rows{Format::kMxfp4, kExactDim, 1, 4};
  return {.keys = rows,
          .values = rows,
          .num_pages = 28,
          .window = window,
          .host_pages = 25,
          .keep_first = first,
          .keep_recent = recent,
          .keep_format = Format::kFp32};
}

// A back end of the random programs that attends in every step. Keys are zeros, so a result is the
// mean of the values that its query reads. Now and then another cache takes this one over.
class Attending {
 public:
  Attending(const CacheGroup& group, Device device)
      : config_{.groups = {group},
                .device = device,
                .max_batch_sequences = kMostSequences,
                .max_batch_tokens = kMostSequences * kLongest,
                .max_sequence_tokens = kLongest,
                .allocator = {.checkpoint_tokens = 24}},
        cache_(Must(Cache::Create(config_))) {}

  const PageAllocator& allocator() const { return cache_.allocator(); }
  template <class Function>
  auto Call(const Function& function) {
    return function(cache_);
  }
  void Check(SequenceId, const Past&) {}
  void Ended(StepId, bool) {
    if (--open_steps_ > 0 || ++idle_times_ % 20 != 0) return;
    Cache next = Must(Cache::Create(config_));
    Must(next.TakeOver(cache_));
    Refused(cache_.Reserve({}), "taken over");
    cache_ = std::move(next);
  }

  absl::StatusOr<StepId> Reserve(const StepRequest& request) {
    const std::vector<Growth>& growths = request.batch;
    const std::vector<Past>& pasts = request.pasts;
    KVCACHE_ASSIGN_OR_RETURN(const Batch batch,
                             cache_.ReserveTrees(growths, request.ParentsOfDrafts()));
    ++open_steps_;
    if (pasts.empty()) return batch.step;
    Floats rows;
    std::vector<double> expected;
    for (size_t i = 0; i < growths.size(); ++i) {
      const int64_t length = Must(allocator().ReservedLength(growths[i].sequence));
      const int64_t start = length - growths[i].tokens;
      for (int32_t node = 0; node < growths[i].tokens; ++node) {
        rows.insert(rows.end(), kExactDim, ExactValue(pasts[i], start + node));
        Past chain(pasts[i].begin(), pasts[i].begin() + start);
        for (const int32_t seen : request.PathTo(i, node)) chain.push_back(pasts[i][start + seen]);
        expected.push_back(MeanAt(chain, std::ssize(chain) - 1));
      }
    }
    if (rows.empty()) return batch.step;
    const Shape shape{std::ssize(expected), 1, kExactDim};
    const Tensor values = UploadFloats(rows, DType::kFp32, shape, cache_.device());
    const Tensor zeros = Must(Tensor::Zeros(DType::kFp32, shape, cache_.device()));
    const Tensor out = Poisoned(DType::kFp32, shape, cache_.device());
    Must(cache_.StoreKv({}, batch.slots(), zeros, values));
    Must(cache_.Attend({}, batch, zeros, out));
    const Floats got = Download<float>(out);
    for (size_t token = 0; token < expected.size(); ++token) {
      if (std::abs(got[token * kExactDim] - expected[token]) < 2e-5) continue;
      FAIL("token " << token << ": got " << got[token * kExactDim] << ", expected "
                    << expected[token]);
    }
    Must(cache_.faults().Check());
    return batch.step;
  }

  absl::Status CommitNodes(StepId step, const std::vector<int32_t>& nodes, int64_t width) {
    return cache_.CommitNodes(step, nodes, width);
  }

  absl::Status Export(const std::vector<Entry>& entries) {
    for (const Entry& entry : entries) {
      Tensor& payload = exported_[NameOf(entry)] =
          Must(Tensor::Empty(DType::kUint8, {1, cache_.PayloadBytes(entry.kind)}, cache_.device()));
      KVCACHE_RETURN_IF_ERROR(cache_.Export({&entry, 1}, payload));
    }
    return Synchronize(cache_.device());
  }
  absl::Status Import(const std::vector<Entry>& entries) {
    for (const Entry& entry : entries) {
      KVCACHE_RETURN_IF_ERROR(cache_.Import({&entry, 1}, exported_.at(NameOf(entry))));
    }
    return Synchronize(cache_.device());
  }
  bool HasExported(const Entry& entry) const { return exported_.contains(NameOf(entry)); }

 private:
  // From 4.1 to 4.9, which four bits make 4, or from 5.1 to 5.9, which they make 6.
  static float ExactValue(const Past& past, int64_t row) {
    return 4.1F + static_cast<float>(past[row] % 2) + static_cast<float>(past[row] % 81) / 100;
  }

  double MeanAt(const Past& past, int64_t position) const {
    const CacheGroup& group = config_.groups[0];
    const Window window = group.window.value_or(Window{kLongest});
    double sum = 0;
    int count = 0;
    for (int64_t row = 0; row <= position; ++row) {
      const bool in_window = position - row < window.tokens;
      if (!in_window && row >= window.keep_first) continue;
      const bool exact =
          row < group.keep_first || (in_window && position - row < group.keep_recent);
      const float value = ExactValue(past, row);
      const float coarse = value < 5 ? 4 : 6;
      sum += exact ? value : coarse;
      ++count;
    }
    return sum / count;
  }

  CacheConfig config_;
  Cache cache_;
  int64_t open_steps_ = 0;
  int64_t idle_times_ = 0;
  std::map<EntryName, Tensor> exported_;
};

BACKEND_TEST("Nothing changes which rows are exact for a query", "[attention][cache][large]") {
  const CacheGroup group =
      GENERATE(Keeping(3, 6), Keeping(5, 0), Keeping(0, 1), Keeping(2, 5, Window{9}),
               Keeping(2, 20, Window{.tokens = 9, .keep_first = 6}),
               Keeping(0, 0, Window{.tokens = 7, .keep_first = 2}));
  CAPTURE(group.keep_first, group.keep_recent, group.window.has_value());
  std::vector<PoolSpec> pools;
  for (const CacheGroup& one : Must(WithExactGroups({&group, 1}))) pools.push_back(one.pool());
  Attending back_end(group, device);
  Program program(back_end, pools, 5);
  program.Run(2000);
  for (const char* what : {"hit", "went back", "resume", "import"}) {
    CAPTURE(what);
    CHECK(program.seen[what] > 0);
  }
  CHECK(back_end.allocator().counters().host_hit_tokens > 0);
}

BACKEND_TEST("A store writes exact rows through any view of the batch's slots", "[attention]") {
  CacheGroup group = Keeping(4, 8);
  group.key_coding = {{.rotation = {32}}};
  Cache cache = Must(Cache::Create({.groups = {group}, .device = device, .max_batch_tokens = 16}));
  Must(cache.Reserve({{Must(cache.AddSequence()), 3}}));
  const Batch batch = Must(cache.Reserve({{Must(cache.AddSequence()), 10}}));
  Random random(1);
  const Floats given = Normal(10 * kExactDim, random);
  const Tensor keys = UploadFloats(given, DType::kFp32, {10, kExactDim}, device);
  for (const auto& [first, count] : {std::pair{0, 3}, {3, 7}}) {
    Must(cache.Store({}, batch.slots().Slice(0, first, count), keys.view().Slice(0, first, count)));
  }
  const Tensor out = Poisoned(DType::kFp32, {10, kExactDim}, device);
  REQUIRE(cache.ExactGroupOf(0) == 1);
  Must(cache.Dequantize({.group = 1}, batch.slots(1), out));
  CHECK(Download<float>(out) == given);

  const Bytes before = Download(cache.memory());
  const Tensor copy = Must(Tensor::CopyOf(batch.slots(), device));
  Refused(cache.Store({.part = Part::kValues}, copy, keys), "keeps exact rows");
  Refused(cache.StoreKv({}, batch.slots(1), keys, keys), "keeps exact rows");
  Refused(cache.StoreKv({}, batch.slots().Slice(0, 7, 10), keys, keys), "keeps exact rows");
  Refused(cache.ExactSlotsOf(1, batch.slots(1)), "group: got 1");
  CHECK(Difference(Download(cache.memory()), before).empty());
}

TEST_CASE("Exact rows count in a cache's bytes and its fingerprint", "[attention]") {
  CacheGroup group = Keeping(4, 8);
  group.keep_pages = 5;
  const PageLayout coarse = Must(PageLayout::Create(group.keys));
  CHECK(Must(Cache::BytesNeeded({&group, 1})) ==
        2 * (28 * coarse.page_bytes() + 5 * 4 * kExactDim * 4));
  std::set<uint64_t> fingerprints;
  for (const CacheGroup& one :
       {Keeping(0, 0), Keeping(4, 0), Keeping(4, 1), Keeping(0, 4), Keeping(0, 0, Window{9}),
        Keeping(0, 0, Window{.tokens = 9, .keep_first = 1})}) {
    CHECK(fingerprints.insert(Must(Cache::Create({{one}})).Fingerprint()).second);
  }
  Cache other = Must(Cache::Create({{Keeping(4, 9)}}));
  Refused(Must(Cache::Create({{Keeping(4, 8)}})).TakeOver(other), "another fingerprint");
}

TEST_CASE("A fitted model has room for the exact rows of its budget", "[attention]") {
  const Model model = Must(
      Model::Preset("llama-3-8b", {.format = Format::kNvfp4, .keep_first = 4, .keep_recent = 128}));
  const Budget budget{.memory = int64_t{8} << 30,
                      .host_memory = int64_t{8} << 30,
                      .sequences = 16,
                      .batch_tokens = 1600};
  const Capacity capacity = Must(model.Fit(budget));
  const int64_t bytes = Must(Cache::BytesNeeded(capacity.groups));
  CHECK(bytes <= budget.memory);
  CHECK(bytes > budget.memory / 100 * 99);
  std::vector<PoolSpec> pools;
  for (const CacheGroup& one : Must(WithExactGroups(capacity.groups))) pools.push_back(one.pool());
  PageAllocator allocator = Make(pools);
  std::vector<Growth> batch(budget.sequences);
  for (Growth& growth : batch) growth = {Must(allocator.AddSequence()), 100};
  for (int64_t held = 1600; held < capacity.tokens - 16L * 64; held += 1600) {
    Must(allocator.Commit(Open(allocator, batch)));
  }
  Refused(Model::Preset("v3.2", {.keep_recent = 1}), "needs keys and values");
}

TEST_CASE("Exact rows that cannot work are refused", "[attention]") {
  const auto refused = [](const CacheGroup& group, const std::string& words) {
    Refused(Cache::Create({{group}}), words);
  };
  refused(Keeping(-1, 0), "keep_first: got -1");
  refused(Keeping(0, int64_t{1} << 40), "keep_recent: got");
  refused(Keeping(4, 0, Window{.tokens = 9, .keep_first = 2}), "at most the window's, 2");
  refused(Keeping(4, 0, Window{8, 2}), "Attend cannot read");
  refused(Keeping(0, 0, Window{.keep_first = 2}), "needs 1 or more with keep_first");
  CacheGroup group = Keeping(4, 8);
  group.keep_format = Format::kFp8Static;
  refused(group, "no static scale");
  group.keep_format = Format::kMlaFp8;
  refused(group, "keep_format: ");

  Random random(1);
  AttentionModel model({.sources = {{{9}}}, .queries = {1}}, Device::Cpu(), random);
  AttentionSource& source = model.sources[0];
  source.skip_recent = -1;
  Refused(model.Run(), "skip_recent: got -1");
  source.skip_recent = source.only_first = 4;
  Refused(model.Run(), "needs one pair");
  source.skip_recent = 0;
  source.keep_first = 3;
  Refused(model.Run(), "only_first: got 4");
  source.causal = false;
  Refused(model.Run(), "not causal");
}

}  // namespace
}  // namespace kvcache::test
