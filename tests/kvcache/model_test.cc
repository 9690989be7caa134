#include "allocator/support.h"
#include "support/compressor_model.h"

namespace kvcache::test {
namespace {

TEST_CASE("What fits a budget stays within it, and runs its sequences", "[model]") {
  const Model model =
      Must(Model::Preset(GENERATE("gqa", "v3.2", "v4-flash", "v4-pro", "v4.1-flash")));
  const Budget budget{.memory = int64_t{3} << 30,
                      .host_memory = int64_t{4} << 30,
                      .sequences = 4,
                      .batch_tokens = 1000};
  const Capacity capacity = Must(model.Fit(budget));
  const int64_t bytes = Must(Cache::BytesNeeded(capacity.groups));
  CHECK((bytes <= budget.memory && bytes > budget.memory * 99 / 100));
  CHECK(capacity.host_tokens > capacity.tokens);

  std::vector<PoolSpec> pools(capacity.groups.size());
  std::ranges::transform(capacity.groups, pools.begin(), &CacheGroup::pool);
  PageAllocator allocator = Make(pools);
  const int64_t length = capacity.tokens / 4 / 256 * 256;
  std::vector<Growth> batch(4);
  for (Token i = 0; i < 4; ++i) batch[i] = {Must(allocator.AddSequence({Tokens(length, i)})), 250};
  for (int64_t done = 250; done <= length; done += 250)
    Must(allocator.Commit(Open(allocator, batch)));
  Refused(model.Fit({1000}), "memory: got 1000 bytes, needs at least");
  Refused(model.Fit({.memory = budget.memory, .sequences = 0}), "sequences: got 0");
}

// One CSA or HCA layer of a small V4, in a cache whose memory starts as NaN.
class CompressedLayer {
 public:
  CompressedLayer(bool csa, Device device)
      : weights_(csa ? 4 : 128, csa, 64, {}, 1024, device, random_),
        model_(Must(Model::FromConfig(
            R"({"num_hidden_layers": 2, "compress_ratios": [4, 128], "head_dim": 64, "sliding_window": 8})"))),
        entries_(Must(model_.SiteOf(csa ? 0 : 1, csa ? "csa" : "hca"))),
        state_(Must(model_.SiteOf(csa ? 0 : 1, csa ? "csa_state" : "hca_state"))),
        groups_(
            Must(model_.Fit({.memory = 16 << 20, .sequences = 8, .batch_tokens = 1024})).groups),
        memory_(Poisoned(DType::kUint8, {Must(Cache::BytesNeeded(groups_))}, device)),
        cache(Must(Cache::Create({groups_, device, memory_, 1, 1024, 1024}))) {}

  Floats Inputs(int64_t tokens) { return weights_.RandomInputs(tokens, DType::kFp32, random_); }
  int64_t token_values() const { return 2 * weights_.width; }

  // Runs the next tokens of `inputs`, and returns all the sequence's entries.
  Floats Step(const Growth& growth, const Floats& inputs, int64_t rejected = 0) {
    const auto first =
        inputs.begin() + Must(cache.allocator().Length(growth.sequence)) * token_values();
    const Tensor rows = UploadFloats({first, first + growth.tokens * token_values()}, DType::kFp32,
                                     {growth.tokens, 2, weights_.width}, cache.device());
    const Batch batch = Must(cache.Reserve({growth}));
    const auto paged = [&](Site site) {
      const Cache::Layer layer = Must(cache.LayerAt(site));
      return PagedRows{*layer.layout, layer.pages, batch.page_table(site.group)};
    };
    Must(CompressStore(paged(entries_), paged(state_), rows.view().Select(1, 0),
                       rows.view().Select(1, 1), weights_.compressor, batch.compress(),
                       {nullptr, &cache.faults()}, weights_.options));
    const Tensor out = Poisoned(DType::kFp32, {1, 256, 64}, cache.device());
    Must(cache.Dequantize(
        entries_,
        PaddedSequences{batch.page_table(entries_.group), batch.groups[entries_.group].rows, 256},
        out));
    Must(cache.Commit(batch.step, {{growth.tokens - rejected}}));
    Must(cache.faults().Check());
    return DownloadFloats(out);
  }

  Floats AtOnce(const Floats& inputs) {
    return Step({Must(cache.AddSequence()), std::ssize(inputs) / token_values()}, inputs);
  }

 private:
  Random random_{1};
  CompressorModel weights_;
  Model model_;
  Site entries_;
  Site state_;
  std::vector<CacheGroup> groups_;
  Tensor memory_;

 public:
  Cache cache;
};

BACKEND_TEST("Hits, forks and rejected drafts carry the compressor's state", "[model][compress]") {
  CompressedLayer layer(GENERATE(true, false), device);
  const Floats inputs = layer.Inputs(700);
  const Floats expected = layer.AtOnce(inputs);
  const Tokens tokens = Counting(700);
  const auto departing_at = [&](int64_t position) {
    Floats other = layer.Inputs(700);
    std::copy_n(inputs.begin(), position * layer.token_values(), other.begin());
    return other;
  };

  // Its only step runs past the block's end, and still leaves a checkpoint there.
  const SequenceId first = Must(layer.cache.AddSequence({std::span(tokens).first(381)}));
  layer.Step({first, 381}, inputs);
  const SequenceId hit = Must(layer.cache.AddSequence({tokens}));
  REQUIRE(Must(layer.cache.allocator().Length(hit)) == 256);
  CHECK(Difference(layer.Step({hit, 444}, inputs), expected) == "");

  layer.Step({first, 6, 5}, departing_at(383), 4);
  const SequenceId fork = Must(layer.cache.Fork(first, 382));
  const Floats other = departing_at(382);
  CHECK(Difference(layer.Step({fork, 318}, other), layer.AtOnce(other)) == "");
  CHECK(Difference(layer.Step({first, 317}, inputs), expected) == "");
}

}  // namespace
}  // namespace kvcache::test
