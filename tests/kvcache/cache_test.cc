#include <map>

#include "support/reference.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

using enum Format;

BACKEND_TEST("Random programs read back what each sequence stored", "[cache]") {
  constexpr int64_t kDim = 32;
  const std::vector<CacheGroup> groups{{{kFp8, kDim, 1, 4}, LayoutSpec{kNvfp4, kDim, 1, 4}, 2, 24},
                                       {{kBf16, kDim, 1, 16}, {}, 1, 8}};
  // The caller's memory starts as NaN, and has a guard after it.
  const int64_t bytes = Must(Cache::BytesNeeded(groups));
  const Tensor memory = Poisoned(DType::kUint8, {bytes + 64}, device);
  Cache cache = Must(Cache::Create({.groups = groups,
                                    .device = device,
                                    .memory = memory,
                                    .max_batch_sequences = 4,
                                    .max_batch_tokens = 64}));
  Random random(GENERATE(1, 2));
  std::map<SequenceId, Floats> stored;
  int refusals = 0;
  for (int step = 0; step < 80; ++step) {
    if (stored.size() < 4) stored[Must(cache.AddSequence())];
    std::vector<Growth> growths;
    for (const auto& entry : stored) {
      if (Between(0, 3, random) != 0) growths.push_back({entry.first, Between(0, 9, random)});
    }
    const absl::StatusOr<Batch> batch = cache.Reserve(growths);
    if (!batch.ok()) {
      REQUIRE(absl::IsResourceExhausted(batch.status()));
      const auto victim = std::next(stored.begin(), Between(0, std::ssize(stored) - 1, random));
      Must(cache.Release(victim->first));
      stored.erase(victim);
      ++refusals;
      continue;
    }

    const int64_t tokens = batch->slots().shape[0];
    const Floats values = Normal(tokens * kDim, random);
    const Tensor rows = UploadFloats(values, DType::kFp32, {tokens, kDim}, device);
    Must(cache.StoreKv({1}, batch->slots(), rows, rows));
    Must(cache.Store({.group = 1}, batch->slots(1), rows));
    Floats padded;
    int64_t longest = 0;
    auto next = values.begin();
    for (const Growth& growth : growths) {
      Floats& own = stored[growth.sequence];
      own.insert(own.end(), next, next + growth.tokens * kDim);
      next += growth.tokens * kDim;
      longest = std::max(longest, std::ssize(own) / kDim);
      REQUIRE(Must(cache.ReservedLength(growth.sequence)) == std::ssize(own) / kDim);
      REQUIRE(Must(cache.Length(growth.sequence)) == std::ssize(own) / kDim - growth.tokens);
      padded.insert(padded.end(), own.begin(), own.end());
      padded.resize(padded.size() - own.size() + 96 * kDim);
    }
    padded.resize(kDim * 4 * 96);

    const Batch whole = Must(cache.PaddedBatch(4, 64));
    REQUIRE(batch->max_length == longest);
    REQUIRE(whole.max_length == CacheConfig().max_sequence_tokens);
    const Shape slots = Download<int64_t>(whole.slots());
    REQUIRE(std::ranges::count(slots, -1) == 64 - tokens);
    for (const auto& [site, format] :
         {std::pair{Site{1}, kFp8}, {Site{1, Part::kValues}, kNvfp4}, {Site{.group = 1}, kBf16}}) {
      const Tensor out = Poisoned(DType::kFp32, {4, 96, kDim}, device);
      Must(cache.Dequantize(site, PaddedSequences{whole.page_table(site.group), whole.lengths, 96},
                            out));
      REQUIRE(Difference(DownloadFloats(out), Encode(format, padded, kDim).decoded) == "");
    }
    Must(cache.Commit(batch->step));
  }
  CHECK(refusals > 0);
  Must(cache.faults().Check());
  CHECK(Download(memory.view().Slice(0, bytes, 64)) == Bytes(64, 0xFF));
}

BACKEND_TEST("A batch keeps its addresses, and leaves nothing of the last one", "[cache]") {
  Cache cache = Must(Cache::Create({.groups = {{{kFp8, 16, 1, 2}, {}, 1, 4}}, .device = device}));
  const SequenceId a = Must(cache.AddSequence());
  const SequenceId b = Must(cache.AddSequence());
  const Batch first = Must(cache.Reserve({{a, 3}, {b, 1}}));
  CHECK(Download<int64_t>(first.slots()) == Shape{0, 1, 2, 4});
  CHECK(Download<int32_t>(first.page_table()) == std::vector<int32_t>{0, 1, -1, -1, 2, -1, -1, -1});

  CHECK(absl::IsResourceExhausted(cache.Reserve({{b, 1}, {a, 4}}).status()));
  CHECK(Download<int32_t>(first.lengths) == std::vector<int32_t>{3, 1});
  CHECK(Must(cache.allocator().ReservedLength(b)) == 1);

  CHECK(Must(cache.Reserve({{b, 1}})).slots().data == first.slots().data);
  CHECK(Download<int64_t>(first.slots()) == Shape{5, -1, -1, -1});
  CHECK(Download<int32_t>(first.page_table()) ==
        std::vector<int32_t>{2, -1, -1, -1, -1, -1, -1, -1});
  CHECK(Download<int32_t>(first.lengths) == std::vector<int32_t>{2, 0});
}

TEST_CASE("A cache needs exactly the bytes of its pages", "[cache]") {
  CHECK(Must(Cache::BytesNeeded({{{{kFp8, 128}, LayoutSpec{kMxfp4, 128}, 3, 10}}})) ==
        int64_t{30} * (8448 + 4352));
}

TEST_CASE("A cache logs only to its callback, which may throw", "[cache]") {
  std::vector<std::pair<LogLevel, std::string>> lines;
  const auto log = [&](LogLevel level, std::string_view message) {
    lines.emplace_back(level, message);
    throw std::runtime_error("from the host");
  };
  Cache cache = Must(Cache::Create({.groups = {{{kFp8, 128}, {}, 1, 1}}, .log = log}));
  Refused(cache.Reserve({{Must(cache.AddSequence()), 65}}), "out of pages",
          Code::kResourceExhausted);
  REQUIRE(lines.size() == 2);
  CHECK(lines[0] ==
        std::pair{LogLevel::kInfo, std::string("cache on cpu: 8448 bytes of pages in 1 group(s)")});
  CHECK(lines[1].first == LogLevel::kDebug);
}

TEST_CASE("A cache says what is wrong with its arguments", "[cache]") {
  const CacheGroup group{{kFp8, 128}, {}, 2, 4};
  Refused(Cache::Create({}), "groups: got none");
  Refused(Cache::Create({.groups = {{{kFp8, 128}}}}), "num_pages: got 0");
  Refused(Cache::Create({.groups = {{{kFp8, 128}, {}, 0, 4}}}), "layers: got 0");
  Refused(Cache::Create({.groups = {{{kFp8, 128}, LayoutSpec{kFp8, 128, 1, 32}, 1, 4}}}),
          "needs the keys' 64");
  Refused(Cache::Create({.groups = {group}, .memory = Poisoned(DType::kUint8, {16}, {})}),
          "at least 67584");
  Refused(Cache::Create({.groups = {group}, .max_batch_tokens = 0}), "max_batch_tokens: got 0");
  CHECK_FALSE(Cache::Create({.groups = {group}, .device = Device::Cuda(99)}).ok());

  Cache cache = Must(Cache::Create({.groups = {group},
                                    .max_batch_sequences = 1,
                                    .max_batch_tokens = 8,
                                    .max_sequence_tokens = 10}));
  const SequenceId a = Must(cache.AddSequence());
  Refused(cache.Reserve({{a, 9}}), "max_batch_tokens is 8");
  Refused(cache.Reserve({{a, 11}}), "max_sequence_tokens is 10");
  Refused(cache.Reserve({{a, 1}, {Must(cache.AddSequence()), 1}}), "max_batch_sequences is 1");
  Refused(cache.PaddedBatch(1, 9), "max_batch_tokens is 8");
  Refused(cache.LayerAt({2}), "layer: got 2");
  Refused(cache.LayerAt({0, Part::kValues}), "has only keys");
  Refused(cache.LayerAt({.group = -1}), "group: got -1");
  Must(cache.Release(a));
  Refused(cache.Reserve({{a, 1}}), "released");
  CHECK(Must(cache.allocator().FreePages()) == 4);
}

}  // namespace
}  // namespace kvcache::test
