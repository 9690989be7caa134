// Decode attention. Queries and outputs are bf16, and pages lie in shuffled order.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "bench/harness.h"
#include "reference_attention.h"

namespace kvcache::tools {
namespace {

// Launches take turns with batches that hold this much between them, so none is served from L2.
constexpr int64_t kRotatedBytes = int64_t{1} << 30;
constexpr double kMostAttentionError = 0.003;

struct AttentionShape {
  LayoutSpec layout;
  int64_t group = 4;
  std::vector<int32_t> lengths;
  int64_t queries = 1;  // For each sequence.
  std::optional<Format> value_format{};
};

// One part of a layer, full of random rows.
struct RandomPages {
  static absl::StatusOr<RandomPages> Create(Harness& harness, const LayoutSpec& spec,
                                            int64_t count) {
    KVCACHE_ASSIGN_OR_RETURN(PageLayout layout, PageLayout::Create(spec));
    const int64_t tokens = count * spec.rows_per_page;
    std::vector<int64_t> in_order(tokens);
    std::iota(in_order.begin(), in_order.end(), 0);
    KVCACHE_ASSIGN_OR_RETURN(const Tensor slots, harness.Upload(in_order, {tokens}));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor rows,
                             harness.Normal(DType::kBf16, {tokens, spec.heads, spec.dim}));
    KVCACHE_ASSIGN_OR_RETURN(
        Tensor pages, Tensor::Empty(DType::kUint8, {count, layout.page_bytes()}, harness.device()));
    const Scale scale =
        InfoOf(spec.format).traits.outer_scale == OuterScale::kStatic ? Scale(0.0125) : Scale();
    KVCACHE_RETURN_IF_ERROR(Store(layout, pages, slots, rows, {}, {scale}));
    KVCACHE_RETURN_IF_ERROR(Synchronize(harness.device()));
    return RandomPages{std::move(layout), std::move(pages), scale};
  }

  AttentionPages view() const { return {&layout, pages, {scale}}; }

  PageLayout layout;
  Tensor pages;
  Scale scale;
};

struct AttentionTiming {
  double seconds;
  int64_t bytes;
};

absl::StatusOr<AttentionTiming> TimeAttention(Harness& harness, const AttentionShape& shape) {
  const Device device = harness.device();
  const LayoutSpec& spec = shape.layout;
  LayoutSpec value_spec = spec;
  value_spec.format = shape.value_format.value_or(spec.format);
  KVCACHE_ASSIGN_OR_RETURN(const PageLayout key_layout, PageLayout::Create(spec));
  KVCACHE_ASSIGN_OR_RETURN(const PageLayout value_layout, PageLayout::Create(value_spec));
  const int64_t sequences = std::ssize(shape.lengths);
  const int64_t bytes = std::accumulate(shape.lengths.begin(), shape.lengths.end(), int64_t{0}) *
                        (key_layout.bytes_per_token() + value_layout.bytes_per_token());
  const int64_t batches = std::max<int64_t>(kRotatedBytes / bytes + 1, 2);

  const auto pages_for = [&](int64_t length) { return (length - 1) / spec.rows_per_page + 1; };
  const int64_t columns = pages_for(std::ranges::max(shape.lengths));
  int64_t num_pages = 0;
  for (const int32_t length : shape.lengths) num_pages += batches * pages_for(length);
  const std::vector<int32_t> order = Shuffled(num_pages, 1);
  std::vector<int32_t> entries(batches * sequences * columns, -1);
  for (int64_t row = 0, taken = 0; row < batches * sequences; ++row) {
    const int64_t count = pages_for(shape.lengths[row % sequences]);
    std::copy_n(order.begin() + taken, count, entries.begin() + row * columns);
    taken += count;
  }
  std::vector<int32_t> starts(sequences + 1);
  for (int64_t i = 0; i <= sequences; ++i) starts[i] = static_cast<int32_t>(i * shape.queries);

  const std::vector<int64_t> query_shape{batches, sequences * shape.queries,
                                         spec.heads * shape.group, spec.dim};
  KVCACHE_ASSIGN_OR_RETURN(const auto keys, RandomPages::Create(harness, spec, num_pages));
  KVCACHE_ASSIGN_OR_RETURN(const auto values, RandomPages::Create(harness, value_spec, num_pages));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor tables,
                           harness.Upload(entries, {batches, sequences, columns}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor lengths, harness.Upload(shape.lengths, {sequences}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor offsets, harness.Upload(starts, {sequences + 1}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor queries, harness.Normal(DType::kBf16, query_shape));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor outs, Tensor::Zeros(DType::kBf16, query_shape, device));
  KVCACHE_ASSIGN_OR_RETURN(const int64_t workspace_bytes, AttentionWorkspaceBytes(device));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor workspace,
                           Tensor::Empty(DType::kUint8, {workspace_bytes}, device));

  const auto source_of = [&](int64_t batch) {
    return AttentionSource{keys.view(), values.view(), tables.view().Select(0, batch), lengths};
  };
  KVCACHE_ASSIGN_OR_RETURN(
      const double seconds,
      harness.Seconds(static_cast<int>(2 * batches), [&](int launch, const Launch& on) {
        const int64_t batch = launch % batches;
        return Attend(source_of(batch), queries.view().Select(0, batch),
                      outs.view().Select(0, batch), on,
                      {.offsets = offsets, .workspace = workspace});
      }));

  double worst = 0;
  for (const int64_t sequence : std::set<int64_t>{0, sequences / 2, sequences - 1}) {
    const auto its = [&](const TensorView& all) {
      return all.Select(0, batches - 1).Slice(0, sequence * shape.queries, shape.queries);
    };
    KVCACHE_ASSIGN_OR_RETURN(const double error,
                             AttentionError(source_of(batches - 1), sequence,
                                            shape.lengths[sequence], its(queries), its(outs)));
    KVCACHE_RETURN_IF_ERROR(ExpectRight(error <= kMostAttentionError));
    worst = std::max(worst, error);
  }
  harness.set_error(worst);
  return AttentionTiming{seconds, bytes};
}

std::vector<int32_t> EqualLengths(int sequences, int32_t length) {
  std::vector<int32_t> lengths(sequences, length);
  return lengths;
}

std::vector<int32_t> LogUniformLengths(int sequences, double least, double most) {
  std::mt19937_64 random(1);
  std::vector<int32_t> lengths(sequences);
  for (int32_t& length : lengths) {
    const double share = static_cast<double>(random() >> 11) * 0x1p-53;
    length = static_cast<int32_t>(least * std::pow(most / least, share));
  }
  return lengths;
}

}  // namespace

void AddAttentionCases(std::vector<Case>& cases) {
  const auto add = [&](const std::string& name, double target, const AttentionShape& shape,
                       Unit unit = Unit::kCopy) {
    cases.push_back({"attend." + std::string(Name(shape.layout.format)) + "." + name, unit, target,
                     [=](Harness& harness) -> absl::StatusOr<double> {
                       KVCACHE_ASSIGN_OR_RETURN(const auto timing, TimeAttention(harness, shape));
                       if (unit == Unit::kMicroseconds) return timing.seconds * 1e6;
                       return static_cast<double>(timing.bytes) / timing.seconds /
                              harness.copy_bytes_per_second();
                     }});
  };
  using enum Format;
  const LayoutSpec nvfp4{kNvfp4, 128, 8};
  const LayoutSpec fp8{kFp8, 128, 8};
  const std::vector<int32_t> usual = EqualLengths(64, 8192);
  add("g4.64x8192", 0.88, {{kNvfp4Static, 128, 8}, 4, usual});
  add("g4.64x8192", 0.88, {nvfp4, 4, usual});
  add("g8.64x8192", 0.86, {nvfp4, 8, usual});
  add("g4.256x1024", 0.85, {nvfp4, 4, EqualLengths(256, 1024)});
  add("g4.1x131072", 0.76, {nvfp4, 4, {131072}});
  add("g4.8x2048", 18, {nvfp4, 4, EqualLengths(8, 2048)}, Unit::kMicroseconds);
  add("g4.verify4", 0.72, {nvfp4, 4, usual, 4});
  add("g4.ragged", 0.80, {nvfp4, 4, LogUniformLengths(128, 64, 65536)});
  add("g4.rows16", 0.80, {{kNvfp4, 128, 8, 16}, 4, usual});
  add("g8.h1", 0.75, {{kNvfp4, 128, 1}, 8, EqualLengths(256, 16384)});
  add("g8.d64", 0.75, {{kNvfp4, 64, 8}, 8, EqualLengths(64, 16384)});
  add("g8.h2d256", 0.75, {{kNvfp4, 256, 2}, 8, EqualLengths(64, 16384)});
  add("g4.64x8192", 0.75, {{kNvfp4Refined, 128, 8}, 4, usual});
  add("g4.64x8192", 0.85, {{kMxfp4, 128, 8}, 4, usual});
  add("g4.64x8192", 0.94, {fp8, 4, usual});
  add("g4.256x1024", 0.92, {fp8, 4, EqualLengths(256, 1024)});
  add("g4.1x131072", 0.86, {fp8, 4, {131072}});
  add("g4.64x8192", 0.95, {{kFp8Static, 128, 8}, 4, usual});
  add("g4.64x8192", 0.98, {{kBf16, 128, 8}, 4, usual});

  add("g4.verify8", 0, {nvfp4, 4, usual, 8});
  std::vector<int32_t> one_long = EqualLengths(64, 256);
  one_long.front() = 131072;
  add("g4.one_long", 0, {nvfp4, 4, one_long});
  add("g4.hnd", 0, {{kNvfp4, 128, 8, 64, HeadOrder::kHnd}, 4, usual});
  add("g4.rows256", 0, {{kNvfp4, 128, 8, 256}, 4, usual});
  add("g1.h32", 0, {{kNvfp4, 128, 32}, 1, EqualLengths(16, 8192)});
  add("g4.nvfp4_values", 0, {fp8, 4, usual, 1, kNvfp4});
  add("g4.64x8192", 0, {{kKvfp4, 128, 8}, 4, usual});
}

}  // namespace kvcache::tools
