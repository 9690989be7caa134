// DeepSeek's read path, for 64 sequences of 32,768 entries in shuffled pages. Queries and outputs
// are bf16. Each case's first and last token are checked against the CPU back end.

#include <numeric>

#include "bench/harness.h"

namespace kvcache::tools {
namespace {

constexpr int64_t kReadSequences = 64;
constexpr int64_t kReadEntries = 32768;
// Launches take turns with so many sets of queries and slots, so that none is served from L2.
constexpr int64_t kReadTurns = 16;
constexpr int64_t kCheckedSequences[] = {0, kReadSequences - 1};

// Random rows, and a page table of [sequences, pages].
struct EntryPages {
  static absl::StatusOr<EntryPages> Create(Harness& harness, Format format, int64_t dim,
                                           int64_t entries = kReadEntries) {
    KVCACHE_ASSIGN_OR_RETURN(PageLayout layout, PageLayout::Create({format, dim}));
    const int64_t rows = kReadSequences * entries;
    std::vector<int32_t> in_order(rows);
    std::iota(in_order.begin(), in_order.end(), 0);
    KVCACHE_ASSIGN_OR_RETURN(const Tensor slots, harness.Upload(in_order, {rows}));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor values, harness.Normal(DType::kBf16, {rows, dim}));
    KVCACHE_ASSIGN_OR_RETURN(
        Tensor pages,
        Tensor::Empty(DType::kUint8, {rows / 64, layout.page_bytes()}, harness.device()));
    KVCACHE_RETURN_IF_ERROR(Store(layout, pages, slots, values));
    KVCACHE_ASSIGN_OR_RETURN(
        Tensor table, harness.Upload(Shuffled(rows / 64, 1), {kReadSequences, entries / 64}));
    KVCACHE_ASSIGN_OR_RETURN(
        Tensor lengths, harness.Upload(std::vector(kReadSequences, entries), {kReadSequences}));
    KVCACHE_RETURN_IF_ERROR(Synchronize(harness.device()));
    return EntryPages{std::move(layout), std::move(pages), std::move(table), std::move(lengths)};
  }

  PagedRows rows() const { return {layout, pages, table}; }

  // Some rows on the host, in order, as one page of fp32.
  absl::StatusOr<std::pair<PageLayout, Tensor>> OnHost(const Selection& selection,
                                                       int64_t count) const {
    const int64_t dim = layout.spec().dim;
    KVCACHE_ASSIGN_OR_RETURN(PageLayout plain, PageLayout::Create({Format::kFp32, dim, 1, count}));
    KVCACHE_ASSIGN_OR_RETURN(
        const Tensor page,
        Tensor::Empty(DType::kUint8, {1, plain.page_bytes()}, pages.view().device));
    KVCACHE_RETURN_IF_ERROR(
        Dequantize(layout, pages, selection,
                   {page.view().data, DType::kFp32, {1, count, dim}, page.view().device}));
    KVCACHE_ASSIGN_OR_RETURN(Tensor host, Tensor::CopyOf(page, Device::Cpu()));
    return std::pair(std::move(plain), std::move(host));
  }
  PaddedSequences Whole(int64_t sequence) const {
    return {table.view().Slice(0, sequence, 1), lengths.view().Slice(0, sequence, 1),
            table.view().shape[1] * 64};
  }

  PageLayout layout;
  Tensor pages;
  Tensor table;
  Tensor lengths;
};

// The table and the length of a sequence that is one page on the host.
struct OnePage {
  int64_t rows;
  int64_t page = 0;

  TensorView table() const { return {&page, DType::kInt64, {1, 1}}; }
  TensorView lengths() const { return {&rows, DType::kInt64, {1}}; }
};

absl::Status CheckClose(Harness& harness, const TensorView& expected, const TensorView& on_device,
                        double most_error) {
  KVCACHE_ASSIGN_OR_RETURN(const Tensor got, Tensor::CopyOf(on_device, Device::Cpu()));
  KVCACHE_ASSIGN_OR_RETURN(const ErrorMetrics metrics, MeasureError(expected, got));
  harness.set_error(std::max(metrics.relative_error, harness.TakeError().value_or(0)));
  return ExpectRight(metrics.relative_error <= most_error);
}

// [turns, sequences, k]: distinct entries of each sequence, at random.
absl::StatusOr<Tensor> RandomSlots(Harness& harness, const EntryPages& entries, int64_t k) {
  KVCACHE_ASSIGN_OR_RETURN(
      const Tensor scores,
      harness.Normal(DType::kFp32, {kReadTurns, kReadSequences, kReadEntries}));
  KVCACHE_ASSIGN_OR_RETURN(
      Tensor slots,
      Tensor::Empty(DType::kInt32, {kReadTurns, kReadSequences, k}, harness.device()));
  for (int64_t turn = 0; turn < kReadTurns; ++turn) {
    KVCACHE_RETURN_IF_ERROR(TopSlots(scores.view().Select(0, turn), {entries.lengths},
                                     entries.rows(), slots.view().Select(0, turn)));
  }
  KVCACHE_RETURN_IF_ERROR(Synchronize(harness.device()));
  return slots;
}

struct LatentShape {
  Format format;
  int64_t heads;
  int64_t rows;  // That a query sees.
  bool sparse = true;
  int64_t dim = 512;
};

absl::StatusOr<double> TimeLatent(Harness& harness, const LatentShape& shape) {
  const Device device = harness.device();
  KVCACHE_ASSIGN_OR_RETURN(const EntryPages entries,
                           EntryPages::Create(harness, shape.format, shape.dim,
                                              shape.sparse ? kReadEntries : shape.rows));
  Tensor slots;
  if (shape.sparse) {
    KVCACHE_ASSIGN_OR_RETURN(slots, RandomSlots(harness, entries, shape.rows));
  }
  KVCACHE_ASSIGN_OR_RETURN(
      const Tensor queries,
      harness.Normal(DType::kBf16, {kReadTurns, kReadSequences, shape.heads, shape.dim}));
  KVCACHE_ASSIGN_OR_RETURN(
      const Tensor outs,
      Tensor::Zeros(DType::kBf16, {kReadTurns, kReadSequences, shape.heads, 512}, device));
  KVCACHE_ASSIGN_OR_RETURN(const int64_t bytes, AttentionWorkspaceBytes(device));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor workspace, Tensor::Empty(DType::kUint8, {bytes}, device));
  std::vector<int32_t> starts(kReadSequences + 1);
  std::iota(starts.begin(), starts.end(), 0);
  KVCACHE_ASSIGN_OR_RETURN(const Tensor offsets, harness.Upload(starts, {kReadSequences + 1}));
  KVCACHE_ASSIGN_OR_RETURN(
      const double seconds, harness.Seconds(kReadTurns, [&](int turn, const Launch& on) {
        AttentionSource source{.keys = {&entries.layout, entries.pages},
                               .page_table = entries.table,
                               .lengths = entries.lengths,
                               .value_dim = 512};
        if (shape.sparse) source.slots = slots.view().Select(0, turn);
        return Attend(source, queries.view().Select(0, turn), outs.view().Select(0, turn), on,
                      {.offsets = offsets, .workspace = workspace});
      }));

  for (const int64_t sequence : kCheckedSequences) {
    const auto its = [&](const Tensor& all) {
      return all.view().Select(0, 0).Slice(0, sequence, 1);
    };
    KVCACHE_ASSIGN_OR_RETURN(
        const auto rows,
        entries.OnHost(shape.sparse ? Selection(its(slots)) : entries.Whole(sequence), shape.rows));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor query, Tensor::CopyOf(its(queries), Device::Cpu()));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor expected,
                             Tensor::Empty(DType::kFp32, {1, shape.heads, 512}));
    const OnePage one{shape.rows};
    KVCACHE_RETURN_IF_ERROR(Attend({.keys = {&rows.first, rows.second},
                                    .page_table = one.table(),
                                    .lengths = one.lengths(),
                                    .value_dim = 512},
                                   query, expected));
    // Refined values have more bits than the bf16 that the kernel decodes them to.
    KVCACHE_RETURN_IF_ERROR(CheckClose(harness, expected, its(outs),
                                       InfoOf(shape.format).traits.refined ? 0.004 : 0.003));
  }
  return seconds * 1e6;
}

// With `drafts` tokens for each sequence. The pages are several times the size of L2.
absl::StatusOr<double> TimeScores(Harness& harness, Format format, int64_t drafts) {
  const int64_t tokens = kReadSequences * drafts;
  KVCACHE_ASSIGN_OR_RETURN(const EntryPages first, EntryPages::Create(harness, format, 128));
  KVCACHE_ASSIGN_OR_RETURN(const EntryPages second, EntryPages::Create(harness, format, 128));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor queries, harness.Normal(DType::kBf16, {tokens, 64, 128}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor weights, harness.Normal(DType::kFp32, {tokens, 64}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor scores,
                           Tensor::Zeros(DType::kFp32, {tokens, kReadEntries}, harness.device()));
  KVCACHE_ASSIGN_OR_RETURN(const double seconds,
                           harness.Seconds(8, [&](int turn, const Launch& on) {
                             return IndexScores((turn % 2 == 0 ? first : second).rows(),
                                                {first.lengths}, queries, weights, scores, on);
                           }));

  for (const int64_t sequence : kCheckedSequences) {
    const auto its = [&](const Tensor& all) {
      return all.view().Slice(0, (sequence + 1) * drafts - 1, 1);
    };
    KVCACHE_ASSIGN_OR_RETURN(const auto rows, second.OnHost(second.Whole(sequence), kReadEntries));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor query, Tensor::CopyOf(its(queries), Device::Cpu()));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor weight, Tensor::CopyOf(its(weights), Device::Cpu()));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor expected, Tensor::Empty(DType::kFp32, {1, kReadEntries}));
    const OnePage one{kReadEntries};
    KVCACHE_RETURN_IF_ERROR(IndexScores({rows.first, rows.second, one.table()}, {one.lengths()},
                                        query, weight, expected));
    KVCACHE_RETURN_IF_ERROR(CheckClose(harness, expected, its(scores), 1e-5));
  }
  return seconds * 1e6;
}

absl::StatusOr<double> TimeTop(Harness& harness, int64_t k) {
  KVCACHE_ASSIGN_OR_RETURN(const EntryPages entries, EntryPages::Create(harness, Format::kFp8, 16));
  KVCACHE_ASSIGN_OR_RETURN(
      const Tensor scores,
      harness.Normal(DType::kFp32, {kReadTurns, kReadSequences, kReadEntries}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor slots,
                           Tensor::Zeros(DType::kInt32, {kReadSequences, k}, harness.device()));
  KVCACHE_ASSIGN_OR_RETURN(const double seconds, harness.Seconds(kReadTurns, [&](int turn,
                                                                                 const Launch& on) {
    return TopSlots(scores.view().Select(0, turn), {entries.lengths}, entries.rows(), slots, on);
  }));

  std::vector<Tensor> host;
  for (const TensorView& tensor : {scores.view().Select(0, kReadTurns - 1), entries.lengths.view(),
                                   entries.pages.view(), entries.table.view(), slots.view()}) {
    KVCACHE_ASSIGN_OR_RETURN(host.emplace_back(), Tensor::CopyOf(tensor, Device::Cpu()));
  }
  std::vector<int32_t> expected(kReadSequences * k);
  KVCACHE_RETURN_IF_ERROR(TopSlots(host[0], {host[1]}, {entries.layout, host[2], host[3]},
                                   {expected.data(), DType::kInt32, {kReadSequences, k}}));
  KVCACHE_RETURN_IF_ERROR(
      ExpectRight(std::equal(expected.begin(), expected.end(), host[4].data<int32_t>())));
  return seconds * 1e6;
}

}  // namespace

void AddDeepSeekCases(std::vector<Case>& cases) {
  using enum Format;
  const auto add = [&](const std::string& name, double target, auto time, auto... arguments) {
    cases.push_back({name, Unit::kMicroseconds, target,
                     [=](Harness& harness) { return time(harness, arguments...); }});
  };
  const auto attend = [&](double target, const LatentShape& shape) {
    add((shape.sparse ? "attend.sparse." : "attend.mla.") + std::string(Name(shape.format)) + ".h" +
            std::to_string(shape.heads) + (shape.sparse ? ".k" : ".64x") +
            std::to_string(shape.rows),
        target, TimeLatent, shape);
  };
  attend(34, {kNvfp4, 64, 512});
  attend(82, {kNvfp4, 64, 2048});
  attend(35, {kNvfp4, 128, 512});
  attend(108, {kNvfp4, 128, 2048});
  for (const Format format : {kNvfp4Refined, kDsv4Nvfp4, kDsv4Fp8, kDsv41Fp8, kDsv41Fp4})
    attend(0, {format, 64, 512});
  attend(0, {kMlaFp8, 128, 2048, true, 576});
  for (const Format format : {kNvfp4, kMlaFp8, kBf16}) attend(0, {format, 128, 8192, false, 576});
  add("index.scores.mxfp4", 85, TimeScores, kMxfp4, 1);
  add("index.scores.fp8", 110, TimeScores, kFp8, 1);
  add("index.scores.mxfp4.verify4", 0, TimeScores, kMxfp4, 4);
  add("index.top512", 22, TimeTop, 512);
  add("index.top2048", 0, TimeTop, 2048);
}

}  // namespace kvcache::tools
