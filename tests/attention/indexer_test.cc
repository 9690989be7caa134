// The indexer's scores, top-k and slots, against plain loops.

#include <cmath>
#include <numeric>

#include "support/support.h"

namespace kvcache::test {
namespace {

// Ragged sequences, with a token of padding at each end, and a shuffled table of their entries.
struct IndexedBatch {
  IndexedBatch(const Shape& lengths, const Shape& queries, int64_t ratio, const LayoutSpec& spec,
               Device device, Random& random)
      : layout(Must(PageLayout::Create(spec))),
        columns(std::ranges::max(lengths) / ratio / spec.rows_per_page + 1),
        table(Permutation(std::ssize(lengths) * columns, random)),
        pages(Poisoned(DType::kUint8, {std::ssize(table), layout.page_bytes()}, device)) {
    Shape starts{1};
    for (size_t i = 0; i < lengths.size(); ++i) {
      starts.push_back(starts.back() + queries[i]);
      for (int64_t later = queries[i] - 1; later >= 0; --later) {
        sequence_of.push_back(static_cast<int64_t>(i));
        seen.push_back(std::max<int64_t>(lengths[i] - later, 0) / ratio);
      }
    }
    sequence_of.push_back(0);
    seen.push_back(0);
    const DType dtype = OneOf({DType::kInt32, DType::kInt64}, random);
    indices = {UploadIndices(lengths, device, {}, dtype), UploadIndices(starts, device, {}, dtype)};
    batch = {indices[0], indices[1], ratio};
    SetPage(0, table[0]);
  }

  void SetPage(int64_t entry, int64_t page) {
    table[entry] = page;
    indices[2] = UploadIndices(table, pages.view().device, {std::ssize(table) / columns, columns});
  }
  PagedRows rows() const { return {layout, pages, indices[2]}; }
  int64_t tokens() const { return std::ssize(seen); }
  int64_t width() const { return columns * layout.spec().rows_per_page; }
  int64_t SlotOf(int64_t token, int64_t position) const {
    const int64_t page_rows = layout.spec().rows_per_page;
    const int64_t page =
        position < 0 ? -1 : table[sequence_of[token] * columns + position / page_rows];
    return page < 0 || page >= std::ssize(table) ? -1 : page * page_rows + position % page_rows;
  }

  PageLayout layout;
  int64_t columns;
  Shape table;
  Tensor pages;
  Shape sequence_of{0};  // For each token.
  Shape seen{0};
  std::array<Tensor, 3> indices;
  IndexerBatch batch;
};

// Stores random keys in the entries that some query sees, and returns every slot as it reads back.
Floats StoreKeys(const IndexedBatch& indexed, Random& random) {
  const Device device = indexed.pages.view().device;
  const int64_t dim = indexed.layout.spec().dim;
  Shape slots(std::ssize(indexed.table) * indexed.layout.spec().rows_per_page, -1);
  for (int64_t token = 0; token < indexed.tokens(); ++token) {
    for (int64_t entry = 0; entry < indexed.seen[token]; ++entry) {
      if (const int64_t slot = indexed.SlotOf(token, entry); slot >= 0) slots[slot] = slot;
    }
  }
  Floats keys = Normal(std::ssize(slots) * dim, random);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] *= static_cast<float>(1 + i / 32 % 7);
  const Tensor rows = UploadFloats(keys, DType::kFp32, {std::ssize(slots), dim}, device);
  const Tensor on_device = UploadIndices(slots, device);
  Must(Store(indexed.layout, indexed.pages, on_device, rows));
  Must(Dequantize(indexed.layout, indexed.pages, on_device.view(), rows));
  return Download<float>(rows);
}

void CheckScores(const IndexedBatch& indexed, int64_t heads, DType dtype, Random& random,
                 Code expected_code = Code::kOk) {
  const Device device = indexed.pages.view().device;
  const int64_t dim = indexed.layout.spec().dim;
  const int64_t tokens = indexed.tokens();
  const Floats keys = StoreKeys(indexed, random);
  const Floats query = RoundedTo(dtype, Normal(tokens * heads * dim, random));
  const Floats weights = Normal(tokens * heads, random);
  const Tensor scores = Poisoned(DType::kFp32, {tokens, indexed.width()}, device);
  const Tensor on_device[] = {UploadFloats(query, dtype, {tokens, heads, dim}, device),
                              UploadFloats(weights, DType::kFp32, {tokens, heads}, device)};
  FaultRecord faults = Must(FaultRecord::Create(device));
  const absl::Status status = IndexScores(indexed.rows(), indexed.batch, on_device[0], on_device[1],
                                          scores, {.faults = &faults});
  REQUIRE((status.ok() ? faults.Check() : status).code() == expected_code);
  const Floats got = Download<float>(scores);
  for (int64_t i = 0; i < std::ssize(got); ++i) {
    const auto [token, entry] = std::div(i, indexed.width());
    const int64_t slot = indexed.SlotOf(token, entry);
    double score = slot < 0 ? -INFINITY : 0;
    double size = 0;
    const bool written = status.ok() && entry < indexed.seen[token];
    for (int64_t head = token * heads; written && slot >= 0 && head < (token + 1) * heads; ++head) {
      const double dot =
          std::inner_product(&query[head * dim], &query[head * dim] + dim, &keys[slot * dim], 0.0);
      score += weights[head] * std::max(dot, 0.0);
      size += std::abs(weights[head]) * (std::abs(dot) + 50);
    }
    if (written ? got[i] == score || std::abs(got[i] - score) <= 1e-5 * size : std::isnan(got[i]))
      continue;
    FAIL("token " << token << " entry " << entry << ": got " << got[i] << ", expected "
                  << (written ? score : NAN));
  }
}

BACKEND_TEST("The indexer scores the entries that each query sees, and no others",
             "[attention][indexer]") {
  using enum Format;
  Random random(41);
  for (const Format format : {kFp8, kFp8Pow2, kMxfp4}) {
    for (int trial = 0; trial < (device.is_cuda() ? 6 : 2); ++trial) {
      const int64_t ratio = OneOf({1, 2, 4}, random);
      IndexedBatch indexed({Between(0, 600 * ratio, random), 2, 300 * ratio, 9},
                           {1, 3, Between(1, 6, random), 0}, ratio,
                           {format, 128, 1, OneOf({16, 48, 64}, random)}, device, random);
      if (trial % 2 == 1) indexed.SetPage(2 * indexed.columns + 1, -1);
      INFO(Name(format) << " trial " << trial);
      CheckScores(indexed, trial == 0 ? 64 : OneOf({1, 5, 32}, random),
                  trial % 3 == 2 ? DType::kFp16 : DType::kBf16, random);
    }
  }
}

BACKEND_TEST("The indexer scores keys of any format, width and page", "[attention][indexer]") {
  Random random(42);
  for (const FormatInfo& info : kFormats) {
    if (info.traits.outer_scale == OuterScale::kStatic) continue;
    const LayoutSpec spec{info.format, DimFor(info.format, OneOf({32, 128}, random)), 1, 5};
    INFO(info.name);
    CheckScores({{140, 11}, {1, 2}, 1, spec, device, random}, OneOf({3, 11}, random),
                OneOf({DType::kBf16, DType::kFp16, DType::kFp32}, random), random);
  }
}

BACKEND_TEST("The indexer scores more tokens than a round", "[attention][indexer]") {
  Random random(43);
  CheckScores({{50, 400}, {3, 390}, 4, {Format::kMxfp4, 128}, device, random}, 2, DType::kBf16,
              random);
}

// Each block has over 32 steps, so it turns its ring and loads more page ids.
TEST_CASE("The tuned scores of long sequences are the general kernel's",
          "[attention][indexer][gpu][large]") {
  const Device device = Gpu();
  Random random(44);
  IndexedBatch indexed(Shape(100, 10000), Shape(100, 1), 1,
                       {GENERATE(Format::kFp8, Format::kMxfp4), 128}, device, random);
  const Tensor slots = UploadIndices(Permutation(6400, random), device);
  const Tensor keys = UploadFloats(Normal(6400L * 128, random), DType::kBf16, {6400, 128}, device);
  Must(Store(indexed.layout, indexed.pages, slots, keys));
  for (int64_t& page : indexed.table) page %= 100;
  indexed.SetPage(0, 0);
  const Floats query = RoundedTo(DType::kBf16, Normal(102L * 64 * 128, random));
  const Tensor weights = UploadFloats(Normal(102L * 64, random), DType::kBf16, {102, 64}, device);
  const auto scores_with = [&](DType dtype) {
    const Tensor scores = Must(Tensor::Zeros(DType::kFp32, {102, indexed.width()}, device));
    const Tensor heads = UploadFloats(query, dtype, {102, 64, 128}, device);
    Must(IndexScores(indexed.rows(), indexed.batch, heads, weights, scores));
    return Download<float>(scores);
  };
  const Floats general = scores_with(DType::kFp32);
  CHECK(std::ranges::max(general) > 100);
  CHECK(std::ranges::equal(scores_with(DType::kBf16), general,
                           [](float a, float b) { return std::abs(a - b) < 2e-3; }));
}

Floats ScoresOfKind(int kind, int64_t count, Random& random) {
  Floats scores = Normal(count, random);
  for (float& score : scores) {
    if (kind == 1) score = std::round(2 * score);  // Many ties, and both zeros.
    if (kind == 2) score = 1 + score * 0x1p-20F;   // Only the last digit differs.
    if (kind == 3)
      score = OneOf({NAN, -NAN, -INFINITY, -INFINITY, score > 2.5F ? INFINITY : NAN}, random);
  }
  return scores;
}

BACKEND_TEST("Top-k gives the best entries in order, and a tie to the earlier",
             "[attention][indexer]") {
  Random random(45);
  for (int trial = 0; trial < 12; ++trial) {
    const int64_t k = std::array<int64_t, 3>{512, kMaxTopK, Between(1, 99, random)}[trial % 3];
    const int64_t ratio = OneOf({1, 4}, random);
    const int64_t longest = trial < 4 ? 70000 : Between(k, 5000, random);
    IndexedBatch indexed({longest * ratio, k * ratio + 1, 5, 0}, {1, 3, 1, 1}, ratio,
                         {Format::kFp8, 16}, device, random);
    indexed.SetPage(1, -1);
    const int64_t tokens = indexed.tokens();
    Floats scores = ScoresOfKind(trial % 4, tokens * indexed.width(), random);
    std::vector<int32_t> positions;
    std::vector<int32_t> slots;
    for (int64_t token = 0; token < tokens; ++token) {
      float* row = &scores[token * indexed.width()];
      std::fill(row + indexed.seen[token], row + indexed.width(), INFINITY);
      std::vector<int32_t> best(indexed.seen[token]);
      std::iota(best.begin(), best.end(), 0);
      std::ranges::stable_sort(best, std::greater(),
                               [&](int32_t i) { return std::isnan(row[i]) ? -INFINITY : row[i]; });
      best.resize(std::min(k, indexed.seen[token]));
      std::ranges::sort(best);
      best.resize(k, -1);
      for (const int32_t position : best) {
        positions.push_back(position);
        slots.push_back(static_cast<int32_t>(indexed.SlotOf(token, position)));
      }
    }
    const Tensor given = Upload(scores, DType::kFp32, {tokens, indexed.width()}, device);
    std::array<Tensor, 3> outs;
    for (Tensor& out : outs) out = Must(Tensor::Zeros(DType::kInt32, {tokens, k}, device));
    Must(TopPositions(given, indexed.batch, outs[0]));
    Must(TopSlots(given, indexed.batch, indexed.rows(), outs[1]));
    Must(SlotsOf(indexed.rows(), outs[0], outs[2], {}, indexed.batch.offsets));
    INFO("trial " << trial);
    CHECK(ShareDifferent(Download<int32_t>(outs[0]), positions) == 0);
    CHECK(ShareDifferent(Download<int32_t>(outs[1]), slots) == 0);
    CHECK(ShareDifferent(Download<int32_t>(outs[2]), slots) == 0);
  }
}

BACKEND_TEST("The indexer never follows an index past the end", "[attention][indexer]") {
  Random random(46);
  IndexedBatch indexed({200}, {1}, 1, {Format::kFp8, 128}, device, random);
  const Tensor scores = Must(Tensor::Zeros(DType::kFp32, {3, 256}, device));
  const Tensor out = Must(Tensor::Zeros(DType::kInt32, {3, 2}, device));
  // The token's two results. Those of a call that was refused are still the zeros from before.
  const auto after_fault = [&](const std::function<absl::Status(const Launch&)>& call) {
    FaultRecord faults = Must(FaultRecord::Create(device));
    absl::Status status = call({.faults = &faults});
    status.Update(faults.Check());
    CHECK(status.code() == BadIndexCode(device));
    return Download<int32_t>(out.view().Select(0, 1));
  };
  const auto on_gpu = [&](const std::vector<int32_t>& results) {
    return device.is_cuda() ? results : std::vector{0, 0};
  };
  const Tensor far = UploadIndices({0, 0, -5, 256, 0, 0}, device, {3, 2});
  CHECK(after_fault([&](auto& on) { return SlotsOf(indexed.rows(), far, out, on); }) ==
        on_gpu({-1, -1}));
  CHECK(after_fault([&](auto& on) {
          return TopPositions(scores.view().Slice(1, 0, 199), indexed.batch, out, on);
        }) == on_gpu({0, 1}));
  const Tensor falling = UploadIndices({2, 1}, device);
  CHECK(after_fault([&](auto& on) {
          return TopPositions(scores, {indexed.batch.lengths, falling}, out, on);
        }) == on_gpu({-1, -1}));
  indexed.SetPage(0, 4);
  CHECK(after_fault([&](auto& on) {
          return TopSlots(scores, indexed.batch, indexed.rows(), out, on);
        }) == on_gpu({-1, -1}));
  for (const DType dtype : {DType::kBf16, DType::kFp32})
    CheckScores(indexed, 2, dtype, random, BadIndexCode(device));
}

TEST_CASE("The indexer refuses arguments that do not fit, by name", "[attention][indexer]") {
  Random random(47);
  const IndexedBatch indexed({20}, {1}, 1, {Format::kFp8, 128}, {}, random);
  const Tensor query = Must(Tensor::Zeros(DType::kFp32, {3, 2, 128}));
  const Tensor weights = Must(Tensor::Zeros(DType::kFp32, {3, 2}));
  const Tensor scores = Must(Tensor::Zeros(DType::kFp32, {3, 64}));
  const Tensor wide = Must(Tensor::Zeros(DType::kInt32, {3, kMaxTopK + 1}));
  const TensorView few = wide.view().Slice(1, 0, 4);
  const PageLayout fixed = Must(PageLayout::Create({Format::kFp8Static, 128}));
  const auto named = [](const absl::Status& status) {
    return std::string(status.message().substr(0, status.message().find(':')));
  };
  const auto [rows, batch] = std::pair(indexed.rows(), indexed.batch);
  CHECK(named(IndexScores({fixed, rows.pages, rows.page_table}, batch, query, weights, scores)) ==
        "keys");
  CHECK(named(IndexScores(rows, batch, query.view().Slice(2, 0, 64), weights, scores)) == "query");
  CHECK(named(IndexScores(rows, batch, query, scores, scores)) == "weights");
  CHECK(named(IndexScores(rows, batch, query, weights, wide)) == "scores");
  CHECK(named(IndexScores(rows, batch, query, scores.view().Slice(1, 0, 2), scores)) == "scores");
  CHECK(named(IndexScores(rows, {batch.lengths, {}, 0}, query, weights, scores)) == "ratio");
  CHECK(named(TopPositions(scores, batch, wide)) == "k");
  CHECK(named(TopPositions(scores, batch, few.Slice(0, 0, 2))) == "positions");
  CHECK(named(TopPositions(query, batch, few)) == "scores");
  CHECK(named(TopPositions(scores, {few}, few)) == "lengths");
  CHECK(named(TopSlots(scores, batch, rows, weights)) == "slots");
  CHECK(named(SlotsOf(rows, few, wide.view().Slice(1, 8, 5))) == "slots");
  CHECK(named(SlotsOf(rows, weights, few)) == "positions");
}

}  // namespace
}  // namespace kvcache::test
