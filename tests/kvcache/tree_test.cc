// Trees of drafts on a Cache: a branch holds the same bytes, and attends alike, as a plain chain.

#include "support/support.h"

namespace kvcache::test {
namespace {

constexpr int kLayers = 3;
constexpr int64_t kPast = 5;
const std::vector<int32_t> kParents{0, 0, 1, 2, 2, 5, 6, 3};
const std::vector<int32_t> kBranch{0, 2, 5, 6, 7};

class TreeCache {
 public:
  TreeCache(const LayoutSpec& keys, const LayoutSpec& values, Device device)
      : specs_{keys, values},
        cache_(Must(Cache::Create({.groups = {{keys, values, kLayers, 16}}, .device = device}))) {}

  Cache& cache() { return cache_; }

  // A token's rows depend on its id and its site alone.
  void Store(const Batch& batch, const std::vector<int32_t>& ids) {
    ForEachSite([&](Site site, const LayoutSpec& spec) {
      Must(cache_.Store(site, batch.slots(), RowsOf(ids, spec, site), {},
                        {ScaleFor(spec.format, 0.5)}));
    });
  }

  Floats Attend(const Batch& batch, const std::vector<int32_t>& ids) {
    const Tensor query = RowsOf(ids, specs_[0], {.layer = 9});
    const Tensor out = RowsOf(ids, specs_[1], {});
    Must(cache_.Attend({}, batch, query, out));
    return DownloadFloats(out);
  }

  // Every plane of every row of a sequence.
  Bytes BytesOf(SequenceId sequence) {
    const Batch batch = Must(cache_.Reserve({{sequence, 0}}));
    Bytes all;
    ForEachSite([&](Site site, const LayoutSpec& spec) {
      const QuantizedTensor out = PoisonedPlanes(
          {spec.format}, {batch.packed().total, spec.heads, spec.dim}, cache_.device());
      Must(cache_.Gather(site, batch.packed(), out.planes()));
      for (const Plane& plane : Must(cache_.LayerAt(site)).layout->planes())
        std::ranges::copy(DownloadPlane(out.planes(), plane.kind), std::back_inserter(all));
    });
    Must(cache_.Commit(batch.step));
    Must(cache_.faults().Check());
    return all;
  }

  SequenceId Started() {
    const SequenceId sequence = Must(cache_.AddSequence());
    const Batch batch = Must(cache_.Reserve({{sequence, kPast}}));
    Store(batch, {20, 21, 22, 23, 24});
    Must(cache_.Commit(batch.step));
    return sequence;
  }

 private:
  template <class Visit>
  void ForEachSite(const Visit& visit) const {
    for (int layer = 0; layer < kLayers; ++layer) {
      visit(Site{layer, Part::kKeys}, specs_[0]);
      visit(Site{layer, Part::kValues}, specs_[1]);
    }
  }

  Tensor RowsOf(const std::vector<int32_t>& ids, const LayoutSpec& spec, Site site) const {
    Floats rows;
    for (const int32_t id : ids) {
      Random random(100 * id + 2 * site.layer + static_cast<int>(site.part));
      std::ranges::copy(Normal(spec.heads * spec.dim, random), std::back_inserter(rows));
    }
    return UploadFloats(rows, DType::kFp32, {std::ssize(ids), spec.heads, spec.dim},
                        cache_.device());
  }

  std::array<LayoutSpec, 2> specs_;
  Cache cache_;
};

BACKEND_TEST("A kept branch has a chain's bytes, in every format", "[cache][trees]") {
  const Format format = GENERATE(from_range(kFormats)).format;
  const HeadOrder order = GENERATE(HeadOrder::kNhd, HeadOrder::kHnd);
  CAPTURE(Name(format), Name(order));
  const bool fixed = DimFor(format, 64) != 64;
  const int64_t rows = fixed ? 8 : 4;
  TreeCache trees(
      {format, DimFor(format, 64), fixed ? 1 : 3, rows, fixed ? HeadOrder::kNhd : order},
      {Format::kFp8, 46, 3, rows, order}, device);
  Cache& cache = trees.cache();
  const SequenceId chain = trees.Started();
  const SequenceId tree = trees.Started();
  const SequenceId shorter = Must(cache.Fork(tree));

  std::vector<int32_t> parents = kParents;
  parents.insert(parents.end(), {0, 0});
  const Batch batch =
      Must(cache.ReserveTrees({{{chain, 5}, {tree, 9, 8}, {shorter, 3, 2}}}, parents));
  trees.Store(batch, {0, 2, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 1, 2});
  Must(cache.CommitNodes(batch.step, std::vector{-1, -1, -1, -1, 2, 5, 6, 7, 2, -1, -1, -1}, 4));

  CHECK(Difference(trees.BytesOf(tree), trees.BytesOf(chain)).empty());
  CHECK(Difference(trees.BytesOf(shorter), trees.BytesOf(Must(cache.Fork(chain, kPast + 2))))
            .empty());
}

BACKEND_TEST("A tree's nodes attend as they would in a chain", "[cache][trees]") {
  const LayoutSpec spec{Format::kFp8, 64, 2, 4};
  TreeCache trees(spec, spec, device);
  Cache& cache = trees.cache();
  const SequenceId chain = trees.Started();
  const SequenceId tree = trees.Started();
  const Batch plain = Must(cache.Reserve({{chain, std::ssize(kBranch)}}));
  trees.Store(plain, kBranch);
  const Floats expected = trees.Attend(plain, kBranch);

  const std::vector<int32_t> nodes{0, 1, 2, 3, 4, 5, 6, 7, 8};
  const Batch batch = Must(cache.ReserveTrees({{{tree, 9, 8}}}, kParents));
  trees.Store(batch, nodes);
  for (const Batch& form : {batch, Must(cache.PaddedBatch(2, 9, true))}) {
    const Floats got = trees.Attend(form, nodes);
    const size_t width = spec.heads * spec.dim;
    float worst = 0;
    for (size_t i = 0; i < expected.size(); ++i)
      worst = std::max(worst, std::abs(got[kBranch[i / width] * width + i % width] - expected[i]));
    CHECK(worst < 0.01);
  }
}

}  // namespace
}  // namespace kvcache::test
