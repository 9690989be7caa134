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
constexpr int64_t kExactFirst = 4;
constexpr int64_t kExactRecent = 128;

struct AttentionShape {
  LayoutSpec layout;
  int64_t group = 4;
  std::vector<int32_t> lengths;
  int64_t queries = 1;  // For each sequence.
  std::optional<Format> value_format{};
  bool recommended = false;  // Calibrated, with exact rows.

  LayoutSpec value_layout() const {
    LayoutSpec spec = layout;
    spec.format = value_format.value_or(layout.format);
    return spec;
  }
};

// One part of a layer, full of random rows.
struct RandomPages {
  // With `calibrated`, each channel has an offset and a scale, and keys are rotated.
  static absl::StatusOr<RandomPages> Create(Harness& harness, const LayoutSpec& spec, int64_t count,
                                            Part part, bool calibrated) {
    KVCACHE_ASSIGN_OR_RETURN(PageLayout layout, PageLayout::Create(spec));
    const int64_t tokens = count * spec.rows_per_page;
    std::vector<int64_t> in_order(tokens);
    std::iota(in_order.begin(), in_order.end(), 0);
    KVCACHE_ASSIGN_OR_RETURN(const Tensor slots, harness.Upload(in_order, {tokens}));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor rows,
                             harness.Normal(DType::kBf16, {tokens, spec.heads, spec.dim}));
    KVCACHE_ASSIGN_OR_RETURN(
        Tensor pages, Tensor::Empty(DType::kUint8, {count, layout.page_bytes()}, harness.device()));
    RandomPages made{std::move(layout), std::move(pages)};
    DecodeOptions& coding = made.coding;
    if (InfoOf(spec.format).traits.outer_scale == OuterScale::kStatic) coding.scale = 0.0125;
    if (calibrated) {
      std::vector<float> tables(2 * spec.heads * spec.dim);
      for (size_t i = 0; i < tables.size(); ++i) tables[i] = 0.5F + static_cast<float>(i % 13) / 12;
      KVCACHE_ASSIGN_OR_RETURN(
          made.tables, Tensor::CopyOf({tables.data(), DType::kFp32, {2, spec.heads, spec.dim}},
                                      harness.device()));
      coding.channels = {made.tables.view().Select(0, 0), made.tables.view().Select(0, 1)};
      if (part == Part::kKeys) coding.rotation.size = static_cast<int>(spec.dim);
    }
    KVCACHE_RETURN_IF_ERROR(
        Store(made.layout, made.pages, slots, rows, {},
              {.scale = coding.scale, .rotation = coding.rotation, .channels = coding.channels}));
    KVCACHE_RETURN_IF_ERROR(Synchronize(harness.device()));
    return made;
  }

  AttentionPages view() const { return {&layout, pages, coding}; }

  PageLayout layout;
  Tensor pages;
  Tensor tables{};
  DecodeOptions coding{};
};

// Keys, values and a page table for each of several batches.
struct RandomSource {
  // `is_held(first, end, length)` says whether a sequence has the page of the rows [first, end).
  template <class IsHeld>
  static absl::StatusOr<RandomSource> Create(Harness& harness, const AttentionShape& shape,
                                             int64_t batches, const IsHeld& is_held) {
    const int64_t page_rows = shape.layout.rows_per_page;
    const int64_t sequences = std::ssize(shape.lengths);
    const int64_t columns = (std::ranges::max(shape.lengths) - 1) / page_rows + 1;
    std::vector<int32_t> entries(batches * sequences * columns, -1);
    int32_t num_pages = 0;
    for (int64_t i = 0; i < std::ssize(entries); ++i) {
      const int64_t first = i % columns * page_rows;
      const int64_t length = shape.lengths[i / columns % sequences];
      if (first < length && is_held(first, first + page_rows, length)) entries[i] = num_pages++;
    }
    const std::vector<int32_t> order = Shuffled(num_pages, 1);
    for (int32_t& entry : entries) entry = entry < 0 ? -1 : order[entry];
    KVCACHE_ASSIGN_OR_RETURN(RandomPages keys, RandomPages::Create(harness, shape.layout, num_pages,
                                                                   Part::kKeys, shape.recommended));
    KVCACHE_ASSIGN_OR_RETURN(RandomPages values,
                             RandomPages::Create(harness, shape.value_layout(), num_pages,
                                                 Part::kValues, shape.recommended));
    KVCACHE_ASSIGN_OR_RETURN(Tensor tables, harness.Upload(entries, {batches, sequences, columns}));
    return RandomSource{std::move(keys), std::move(values), std::move(tables)};
  }

  AttentionSource Of(int64_t batch, const TensorView& lengths) const {
    return {keys.view(), values.view(), tables.view().Select(0, batch), lengths};
  }

  RandomPages keys;
  RandomPages values;
  Tensor tables;
};

absl::StatusOr<int64_t> PageBytesOf(const AttentionShape& shape, int64_t tokens) {
  KVCACHE_ASSIGN_OR_RETURN(const PageLayout keys, PageLayout::Create(shape.layout));
  KVCACHE_ASSIGN_OR_RETURN(const PageLayout values, PageLayout::Create(shape.value_layout()));
  return tokens * (keys.bytes_per_token() + values.bytes_per_token());
}

struct AttentionTiming {
  double seconds;
  int64_t bytes;
};

absl::StatusOr<AttentionTiming> TimeAttention(Harness& harness, const AttentionShape& shape) {
  const Device device = harness.device();
  const LayoutSpec& spec = shape.layout;
  const int64_t sequences = std::ssize(shape.lengths);
  // As a Cache keeps them.
  const AttentionShape wide{{Format::kBf16, spec.dim, spec.heads, 16}, shape.group, shape.lengths};
  const int64_t exact_rows = shape.recommended ? sequences * (kExactFirst + kExactRecent) : 0;
  const int64_t rows = std::accumulate(shape.lengths.begin(), shape.lengths.end(), int64_t{0});
  KVCACHE_ASSIGN_OR_RETURN(const int64_t own_bytes, PageBytesOf(shape, rows - exact_rows));
  KVCACHE_ASSIGN_OR_RETURN(const int64_t exact_bytes, PageBytesOf(wide, exact_rows));
  const int64_t bytes = own_bytes + exact_bytes;
  const int64_t batches = std::max<int64_t>(kRotatedBytes / bytes + 1, 2);

  KVCACHE_ASSIGN_OR_RETURN(
      const RandomSource own,
      RandomSource::Create(harness, shape, batches, [](auto...) { return true; }));
  std::optional<RandomSource> exact;
  if (shape.recommended) {
    const auto is_end = [&](int64_t first, int64_t end, int64_t length) {
      return first < kExactFirst || end > length - shape.queries + 1 - kExactRecent;
    };
    KVCACHE_ASSIGN_OR_RETURN(exact, RandomSource::Create(harness, wide, batches, is_end));
  }
  std::vector<int32_t> starts(sequences + 1);
  for (int64_t i = 0; i <= sequences; ++i) starts[i] = static_cast<int32_t>(i * shape.queries);

  const std::vector<int64_t> query_shape{batches, sequences * shape.queries,
                                         spec.heads * shape.group, spec.dim};
  KVCACHE_ASSIGN_OR_RETURN(const Tensor lengths, harness.Upload(shape.lengths, {sequences}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor offsets, harness.Upload(starts, {sequences + 1}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor queries, harness.Normal(DType::kBf16, query_shape));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor outs, Tensor::Zeros(DType::kBf16, query_shape, device));
  KVCACHE_ASSIGN_OR_RETURN(const int64_t workspace_bytes, AttentionWorkspaceBytes(device, 2));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor workspace,
                           Tensor::Empty(DType::kUint8, {workspace_bytes}, device));

  const auto sources_of = [&](int64_t batch) -> std::vector<AttentionSource> {
    AttentionSource most = own.Of(batch, lengths);
    if (!exact.has_value()) return {most};
    AttentionSource ends = exact->Of(batch, lengths);
    ends.only_first = most.skip_first = kExactFirst;
    ends.only_recent = most.skip_recent = kExactRecent;
    return {ends, most};
  };
  KVCACHE_ASSIGN_OR_RETURN(
      const double seconds,
      harness.Seconds(static_cast<int>(2 * batches), [&](int launch, const Launch& on) {
        const int64_t batch = launch % batches;
        return Attend(sources_of(batch), queries.view().Select(0, batch),
                      outs.view().Select(0, batch), on,
                      {.offsets = offsets, .workspace = workspace});
      }));

  const std::vector<AttentionSource> last = sources_of(batches - 1);
  double worst = 0;
  for (const int64_t sequence : std::set<int64_t>{0, sequences / 2, sequences - 1}) {
    const auto its = [&](const TensorView& all) {
      return all.Select(0, batches - 1).Slice(0, sequence * shape.queries, shape.queries);
    };
    KVCACHE_ASSIGN_OR_RETURN(
        const double error,
        AttentionError(last.back(), sequence, shape.lengths[sequence], its(queries), its(outs),
                       exact.has_value() ? last.data() : nullptr));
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
  const auto recommended = [](std::vector<int32_t> lengths, int64_t queries = 1) {
    return AttentionShape{{kNvfp4Static, 128, 8}, 4, std::move(lengths), queries, {}, true};
  };
  add("recommended", 0.82, recommended(usual));

  add("recommended.time", 0, recommended(usual), Unit::kMicroseconds);
  add("recommended.8x2048", 0, recommended(EqualLengths(8, 2048)), Unit::kMicroseconds);
  add("recommended.256x1024", 0, recommended(EqualLengths(256, 1024)), Unit::kMicroseconds);
  add("recommended.verify4", 0, recommended(usual, 4));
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
