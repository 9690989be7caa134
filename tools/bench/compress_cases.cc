// CompressStore from fp32 projections to nvfp4 pages, with bias, norm and RoPE.

#include "bench/harness.h"
#include "workload.h"

namespace kvcache::tools {
namespace {

constexpr int64_t kPairs = 32;

// Sequences of `length` random tokens each, with shuffled pages for all their entries and state.
class Sequences {
 public:
  static absl::StatusOr<Sequences> Create(Harness& harness, int ratio, int64_t dim, int64_t count,
                                          int64_t length) {
    const Compressor compressor{ratio, ratio == 4};
    KVCACHE_ASSIGN_OR_RETURN(PageLayout layout,
                             PageLayout::Create({Format::kNvfp4, dim, 1, 256 / ratio}));
    KVCACHE_ASSIGN_OR_RETURN(const LayoutSpec state_spec,
                             StateLayoutOf(compressor, dim, DType::kFp32));
    KVCACHE_ASSIGN_OR_RETURN(PageLayout state_layout, PageLayout::Create(state_spec));
    Sequences all{compressor, length, {std::move(layout)}, {std::move(state_layout)}};
    KVCACHE_RETURN_IF_ERROR(all.entries.Allocate(harness, count, length / 256));
    KVCACHE_RETURN_IF_ERROR(all.state.Allocate(harness, count, length / state_spec.rows_per_page));
    KVCACHE_ASSIGN_OR_RETURN(all.inputs,
                             harness.Normal(DType::kFp32, {count, length, 2, state_spec.dim}));
    KVCACHE_ASSIGN_OR_RETURN(all.bias, harness.Normal(DType::kFp32, {ratio, state_spec.dim}));
    KVCACHE_ASSIGN_OR_RETURN(all.weight, harness.Normal(DType::kFp32, {dim}));
    KVCACHE_ASSIGN_OR_RETURN(all.tables, harness.Normal(DType::kFp32, {2, length, kPairs}));
    return all;
  }

  // `rows` is [tokens, 2, width], for the sequences from `first`.
  absl::Status Step(const TensorView& rows, int64_t first, const CompressBatch& batch,
                    const Launch& on) const {
    const int64_t count = batch.starts.shape[0];
    return CompressStore(entries.Of(first, count), state.Of(first, count), rows.Select(1, 0),
                         rows.Select(1, 1), {compressor.ratio, compressor.overlap, bias}, batch, on,
                         OptionsOf(weight, tables));
  }

  // Compares a sequence's entries up to `end` with the CPU's, from `begin`.
  absl::Status Check(int64_t sequence, int64_t begin, int64_t end, const Harness& harness) const {
    const auto host = [](const TensorView& tensor) {
      return Tensor::CopyOf(tensor, Device::Cpu());
    };
    KVCACHE_ASSIGN_OR_RETURN(const Tensor rows,
                             host(inputs.view().Select(0, sequence).Slice(0, 0, end)));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor host_bias, host(bias));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor host_weight, host(weight));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor host_tables, host(tables));
    const int64_t count = end / compressor.ratio;
    const int64_t dim = entries.layout.spec().dim;
    KVCACHE_ASSIGN_OR_RETURN(const QuantizedTensor quantized,
                             QuantizedTensor::Empty({Format::kNvfp4}, {count, dim}));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor expected, Tensor::Empty(DType::kFp32, {count, dim}));
    KVCACHE_RETURN_IF_ERROR(Compress(rows.view().Select(1, 0), rows.view().Select(1, 1),
                                     {compressor.ratio, compressor.overlap, host_bias}, quantized,
                                     {}, OptionsOf(host_weight, host_tables)));
    KVCACHE_RETURN_IF_ERROR(Dequantize(quantized, expected));

    KVCACHE_ASSIGN_OR_RETURN(const Tensor offsets,
                             harness.Upload(std::vector<int64_t>{0, count}, {2}));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor got,
                             Tensor::Empty(DType::kFp32, {count, dim}, harness.device()));
    const PagedRows own = entries.Of(sequence, 1);
    KVCACHE_RETURN_IF_ERROR(
        Dequantize(own.layout, own.pages, PackedSequences{own.page_table, offsets, count}, got));
    const int64_t first = begin / compressor.ratio;
    KVCACHE_ASSIGN_OR_RETURN(const ErrorMetrics error,
                             MeasureError(expected.view().Slice(0, first, count - first),
                                          got.view().Slice(0, first, count - first)));
    // The back ends' exponentials differ in the last place, which moves a rare code by a step.
    return ExpectRight(error.relative_error < 0.01);
  }

  struct Pages {
    PageLayout layout;
    Tensor pages{};
    Tensor table{};

    absl::Status Allocate(const Harness& harness, int64_t count, int64_t columns) {
      KVCACHE_ASSIGN_OR_RETURN(
          pages,
          Tensor::Zeros(DType::kUint8, {count * columns, layout.page_bytes()}, harness.device()));
      KVCACHE_ASSIGN_OR_RETURN(table,
                               harness.Upload(Shuffled(count * columns, 1), {count, columns}));
      return absl::OkStatus();
    }
    PagedRows Of(int64_t first, int64_t count) const {
      return {layout, pages, table.view().Slice(0, first, count)};
    }
  };

  static EncodeOptions OptionsOf(const TensorView& weight, const TensorView& tables) {
    return {.norm = RmsNorm{weight}, .rope = Rope{tables.Select(0, 0), tables.Select(0, 1)}};
  }

  TensorView RowsOf(int64_t first, int64_t count) const {
    const TensorView& all = inputs.view();
    return {all.Select(0, first).data, DType::kFp32, {count * length, 2, all.shape[3]}, all.device};
  }

  Compressor compressor;
  int64_t length;
  Pages entries;
  Pages state;
  Tensor inputs{};
  Tensor bias{};
  Tensor weight{};
  Tensor tables{};
};

std::vector<int32_t> Multiples(int64_t count, int64_t step) {
  std::vector<int32_t> multiples(count);
  for (int64_t i = 0; i < count; ++i) multiples[i] = static_cast<int32_t>(i * step);
  return multiples;
}

// Whole prompts of 16,384 tokens, 2 GiB of them a launch.
absl::StatusOr<double> TimePrefill(Harness& harness, int ratio, int64_t dim) {
  constexpr int64_t kLength = 16384;
  const int64_t count = (ratio == 4 ? 16 : 32) * 512 / dim;
  KVCACHE_ASSIGN_OR_RETURN(const Sequences all,
                           Sequences::Create(harness, ratio, dim, 2 * count, kLength));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor offsets,
                           harness.Upload(Multiples(count + 1, kLength), {count + 1}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor starts, harness.Upload(Multiples(count, 0), {count}));
  const int64_t bytes = BytesOf(all.RowsOf(0, count)) +
                        count * kLength / ratio * all.entries.layout.bytes_per_token();
  KVCACHE_ASSIGN_OR_RETURN(
      const double share, harness.ShareOfCopy(bytes, 4, [&](int i, const Launch& on) {
        return all.Step(all.RowsOf(i % 2 * count, count), i % 2 * count, {offsets, starts}, on);
      }));
  KVCACHE_RETURN_IF_ERROR(all.Check(2 * count - 1, 0, kLength, harness));
  return share;
}

// Each launch takes one token of 64 sequences of its own, so that no state is served from L2. A
// quarter of them close a CSA window, and one an HCA window.
absl::StatusOr<double> TimeDecode(Harness& harness, int ratio, int64_t dim) {
  constexpr int64_t kBatch = 64;
  constexpr int64_t kLength = 256;
  const int launches =
      ratio == 4 ? 64 * static_cast<int>(512 / dim) : 160;  // Together they touch over 100 MB.
  KVCACHE_ASSIGN_OR_RETURN(const Sequences all,
                           Sequences::Create(harness, ratio, dim, launches * kBatch, kLength));
  const int64_t width = all.state.layout.spec().dim;
  std::vector<int32_t> positions;
  for (int64_t launch = 0; launch < launches; ++launch) {
    for (const int32_t i : Shuffled(kBatch, launch)) positions.push_back(kLength - 1 - i);
  }
  KVCACHE_ASSIGN_OR_RETURN(const Tensor starts, harness.Upload(positions, {launches, kBatch}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor offsets,
                           harness.Upload(Multiples(kBatch + 1, 1), {kBatch + 1}));

  // The state is an ordinary cache, so a plain store can fill in the earlier tokens.
  const std::vector<int32_t> table = Shuffled(all.state.table.view().elements(), 1);
  const int64_t page_rows = all.state.layout.spec().rows_per_page;
  std::vector<int64_t> slots(launches * kBatch * kLength, -1);
  KVCACHE_ASSIGN_OR_RETURN(
      const Tensor rows,
      Tensor::Empty(DType::kFp32, {launches * kBatch, 2, width}, harness.device()));
  for (int64_t sequence = 0; sequence < launches * kBatch; ++sequence) {
    for (int64_t i = sequence * kLength; i < sequence * kLength + positions[sequence]; ++i) {
      slots[i] = table[i / page_rows] * page_rows + i % page_rows;
    }
    KVCACHE_RETURN_IF_ERROR(Copy(rows.view().Select(0, sequence),
                                 all.RowsOf(sequence, 1).Select(0, positions[sequence])));
  }
  KVCACHE_ASSIGN_OR_RETURN(const Tensor earlier, harness.Upload(slots, {std::ssize(slots)}));
  KVCACHE_RETURN_IF_ERROR(
      Store(all.state.layout, all.state.pages, earlier, all.RowsOf(0, launches * kBatch)));

  KVCACHE_ASSIGN_OR_RETURN(const double seconds,
                           harness.Seconds(launches, [&](int i, const Launch& on) {
                             return all.Step(rows.view().Slice(0, i * kBatch, kBatch), i * kBatch,
                                             {offsets, starts.view().Select(0, i)}, on);
                           }));
  const int64_t closing = std::ranges::find(positions, kLength - 1) - positions.begin();
  KVCACHE_RETURN_IF_ERROR(all.Check(closing, kLength - ratio, kLength, harness));
  return seconds * 1e6;
}

}  // namespace

void AddCompressCases(std::vector<Case>& cases) {
  const auto add = [&cases](const char* name, Unit unit, double target, auto time, int ratio,
                            int64_t dim = 512) {
    cases.push_back(
        {name, unit, target, [=](Harness& harness) { return time(harness, ratio, dim); }});
  };
  add("compress.csa.nvfp4.prefill", Unit::kCopy, 0.95, TimePrefill, 4);
  add("compress.hca.nvfp4.prefill", Unit::kCopy, 0.90, TimePrefill, 128);
  add("compress.csa.nvfp4.decode64", Unit::kMicroseconds, 4, TimeDecode, 4);
  ChainLast(cases);
  add("compress.hca.nvfp4.decode64", Unit::kMicroseconds, 8, TimeDecode, 128);
  ChainLast(cases);
  add("compress.csa.nvfp4.d128.prefill", Unit::kCopy, 0, TimePrefill, 4, 128);
  add("compress.hca.nvfp4.d128.prefill", Unit::kCopy, 0, TimePrefill, 128, 128);
  add("compress.csa.nvfp4.d128.decode64", Unit::kMicroseconds, 0, TimeDecode, 4, 128);
  ChainLast(cases);
}

}  // namespace kvcache::tools
