// Store, gather, quantize and dequantize. Rows are bf16, and slots int64.

#include "bench/harness.h"
#include "bench/owned_options.h"
#include "workload.h"

namespace kvcache::tools {
namespace {

// A bulk launch moves this much or more, and launches take turns with two halves of every buffer.
constexpr int64_t kBulkBytes = int64_t{1} << 30;
constexpr int kBulkLaunches = 4;
constexpr int64_t kCheckedTokens = 512;

enum class Order : uint8_t { kPages, kScattered };

// Random rows, and all that they can turn into.
class Rows {
 public:
  static absl::StatusOr<Rows> Create(Harness& harness, const LayoutSpec& spec, Order order,
                                     EncodeOptions options = {}, Tables tables = Tables::kNone) {
    KVCACHE_ASSIGN_OR_RETURN(PageLayout layout, PageLayout::Create(spec));
    const int64_t pages = 2 * (kBulkBytes / (2 * layout.page_bytes()) + 1);
    const int64_t tokens = pages * spec.rows_per_page;
    const std::vector<int64_t> shape{tokens, spec.heads, layout.spec().dim};
    const Device device = harness.device();
    if (InfoOf(spec.format).traits.outer_scale == OuterScale::kStatic) options.scale = kStaticScale;
    Rows rows(std::move(layout));
    KVCACHE_ASSIGN_OR_RETURN(
        rows.options, OwnedOptions::Create(options, tables, rows.layout.spec(), tokens, device));
    KVCACHE_ASSIGN_OR_RETURN(
        rows.host_options,
        OwnedOptions::Create(options, tables, rows.layout.spec(), tokens, Device::Cpu()));
    rows.on_tensor_cores = options.rotation.size != 0 && tables != Tables::kChannels &&
                           InfoOf(spec.format).traits.code_bits == 4;

    const int64_t run = order == Order::kPages ? spec.rows_per_page : 1;
    std::vector<int64_t> slots;
    slots.reserve(tokens);
    for (const int64_t first : Shuffled(tokens / run, 1)) {
      for (int64_t i = 0; i < run; ++i) slots.push_back(first * run + i);
    }
    KVCACHE_ASSIGN_OR_RETURN(rows.slots, harness.Upload(slots, {tokens}));
    KVCACHE_ASSIGN_OR_RETURN(rows.values, harness.Normal(DType::kBf16, shape));
    KVCACHE_ASSIGN_OR_RETURN(rows.decoded, Tensor::Zeros(DType::kBf16, shape, device));
    KVCACHE_ASSIGN_OR_RETURN(
        rows.pages, Tensor::Zeros(DType::kUint8, {pages, rows.layout.page_bytes()}, device));
    KVCACHE_ASSIGN_OR_RETURN(rows.dense, QuantizedTensor::Empty({spec.format}, shape, device));
    return rows;
  }

  int64_t tokens() const { return slots.view().shape[0]; }
  TensorView Half(const TensorView& tensor, int launch) const {
    return tensor.Slice(0, launch % 2 * tokens() / 2, tokens() / 2);
  }
  Quantized DenseHalf(int launch) const {
    return {dense.view().format, SliceOf(dense.planes(), launch % 2 * tokens() / 2, tokens() / 2)};
  }
  EncodeOptions HalfOptions(int launch) const {
    return options.ForTokens(launch % 2 * tokens() / 2, tokens() / 2);
  }
  StorePart HalfPart(int launch) const {
    return {layout, pages, Half(values, launch), HalfOptions(launch)};
  }

  // Per launch.
  int64_t value_bytes() const { return BytesOf(values) / 2; }
  int64_t stored_bytes() const { return BytesOf(dense.planes()) / 2; }
  int64_t index_bytes() const { return (BytesOf(slots) + options.position_bytes()) / 2; }

  absl::Status StoreAll() const {
    return Store(layout, pages, slots, values, {}, options.ForTokens(0, tokens()));
  }
  absl::Status GatherAll() const { return Gather(layout, pages, slots, dense.planes()); }

  // Compares `dense` or `decoded` with the CPU back end, at the start, middle and end of [0, end).
  absl::Status Check(bool check_decoded, int64_t end) const {
    for (const int64_t start : {int64_t{0}, (end - kCheckedTokens) / 2, end - kCheckedTokens}) {
      KVCACHE_ASSIGN_OR_RETURN(
          const Tensor host,
          Tensor::CopyOf(values.view().Slice(0, start, kCheckedTokens), Device::Cpu()));
      const auto sizes = host.view().sizes();
      KVCACHE_ASSIGN_OR_RETURN(const QuantizedTensor expected,
                               QuantizedTensor::Empty(dense, {sizes.begin(), sizes.end()}));
      KVCACHE_RETURN_IF_ERROR(
          Quantize(host, expected, {}, host_options.ForTokens(start, kCheckedTokens)));
      KVCACHE_RETURN_IF_ERROR(Dequantize(expected, host, {}, host_options.ForReading()));
      KVCACHE_ASSIGN_OR_RETURN(
          const int64_t different,
          check_decoded
              ? DifferentBytes(host, decoded.view().Slice(0, start, kCheckedTokens))
              : DifferentBytes(expected.planes(), SliceOf(dense.planes(), start, kCheckedTokens)));
      // Tensor cores round a rotation's sums in their own way.
      KVCACHE_RETURN_IF_ERROR(
          ExpectRight(different <= (on_tensor_cores ? BytesOf(expected.planes()) / 1000 : 0)));
    }
    return absl::OkStatus();
  }
  absl::Status CheckDense() const { return Check(false, tokens()); }
  absl::Status CheckDecoded() const { return Check(true, tokens()); }

  PageLayout layout;
  OwnedOptions options;
  OwnedOptions host_options;
  bool on_tensor_cores = false;
  Tensor slots;
  Tensor values;
  Tensor decoded;
  Tensor pages;
  QuantizedTensor dense;

 private:
  explicit Rows(PageLayout layout) : layout(std::move(layout)) {}
};

absl::StatusOr<double> TimeStore(Harness& harness, const Rows& rows) {
  const int64_t bytes = rows.value_bytes() + rows.stored_bytes() + rows.index_bytes();
  KVCACHE_ASSIGN_OR_RETURN(const double share,
                           harness.ShareOfCopy(bytes, kBulkLaunches, [&](int i, const Launch& on) {
                             return Store(rows.layout, rows.pages, rows.Half(rows.slots, i),
                                          rows.Half(rows.values, i), on, rows.HalfOptions(i));
                           }));
  KVCACHE_RETURN_IF_ERROR(rows.GatherAll());
  KVCACHE_RETURN_IF_ERROR(rows.CheckDense());
  return share;
}

absl::StatusOr<double> TimeStoreKv(Harness& harness, const Rows& keys) {
  KVCACHE_ASSIGN_OR_RETURN(const Rows values,
                           Rows::Create(harness, keys.layout.spec(), Order::kPages));
  const int64_t bytes = 2 * (keys.value_bytes() + keys.stored_bytes()) + keys.index_bytes();
  KVCACHE_ASSIGN_OR_RETURN(
      const double share, harness.ShareOfCopy(bytes, kBulkLaunches, [&](int i, const Launch& on) {
        return StoreKv(keys.HalfPart(i), values.HalfPart(i), keys.Half(keys.slots, i), on);
      }));
  for (const Rows* rows : {&keys, &values}) {
    KVCACHE_RETURN_IF_ERROR(Gather(rows->layout, rows->pages, keys.slots, rows->dense.planes()));
    KVCACHE_RETURN_IF_ERROR(rows->CheckDense());
  }
  return share;
}

// Each launch has rows of its own, and together they are several times the L2 cache.
absl::StatusOr<double> TimeDecodeStore(Harness& harness, const Rows& rows) {
  constexpr int kLaunches = 8192;
  constexpr int64_t kTokens = 64;
  KVCACHE_ASSIGN_OR_RETURN(
      const double seconds, harness.Seconds(kLaunches, [&](int i, const Launch& on) {
        return Store(rows.layout, rows.pages, rows.slots.view().Slice(0, i * kTokens, kTokens),
                     rows.values.view().Slice(0, i * kTokens, kTokens), on);
      }));
  KVCACHE_RETURN_IF_ERROR(rows.GatherAll());
  KVCACHE_RETURN_IF_ERROR(rows.Check(false, kLaunches * kTokens));
  return seconds * 1e6;
}

absl::StatusOr<double> TimeGather(Harness& harness, const Rows& rows) {
  KVCACHE_RETURN_IF_ERROR(rows.StoreAll());
  const int64_t bytes = 2 * rows.stored_bytes() + rows.index_bytes();
  KVCACHE_ASSIGN_OR_RETURN(const double share,
                           harness.ShareOfCopy(bytes, kBulkLaunches, [&](int i, const Launch& on) {
                             return Gather(rows.layout, rows.pages, rows.Half(rows.slots, i),
                                           rows.DenseHalf(i).planes, on);
                           }));
  KVCACHE_RETURN_IF_ERROR(rows.CheckDense());
  return share;
}

absl::StatusOr<double> TimeDequantize(Harness& harness, const Rows& rows) {
  KVCACHE_RETURN_IF_ERROR(rows.StoreAll());
  const int64_t bytes = rows.value_bytes() + rows.stored_bytes() + rows.index_bytes();
  KVCACHE_ASSIGN_OR_RETURN(
      const double share, harness.ShareOfCopy(bytes, kBulkLaunches, [&](int i, const Launch& on) {
        return Dequantize(rows.layout, rows.pages, rows.Half(rows.slots, i),
                          rows.Half(rows.decoded, i), on, rows.options.ForReading());
      }));
  KVCACHE_RETURN_IF_ERROR(rows.CheckDecoded());
  return share;
}

// 512 positions of each of 64 sequences, through the page table or as slots. No launch repeats
// another's.
template <bool kAsSlots>
absl::StatusOr<double> TimeTopK(Harness& harness, const Rows& rows) {
  constexpr int64_t kLaunches = 32;
  constexpr int64_t kSequences = 64;
  constexpr int64_t kTop = 512;
  constexpr int64_t kPerLaunch = kSequences * kTop;
  const int64_t page_rows = rows.layout.spec().rows_per_page;
  const int64_t columns = rows.tokens() / page_rows / kSequences;
  const std::vector<int32_t> table = Shuffled(kSequences * columns, 2);
  std::vector<int32_t> positions(kLaunches * kPerLaunch);
  std::vector<int64_t> slots(rows.tokens(), -1);
  for (int64_t sequence = 0; sequence < kSequences; ++sequence) {
    const std::vector<int32_t> order = Shuffled(columns * page_rows, 3 + sequence);
    for (int64_t i = 0; i < kLaunches * kTop; ++i) {
      const int64_t at = i / kTop * kPerLaunch + sequence * kTop + i % kTop;
      positions[at] = order[i];
      slots[at] =
          table[sequence * columns + order[i] / page_rows] * page_rows + order[i] % page_rows;
    }
  }
  KVCACHE_ASSIGN_OR_RETURN(const Tensor page_table, harness.Upload(table, {kSequences, columns}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor chosen,
                           harness.Upload(positions, {kLaunches, kSequences, kTop}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor targets, harness.Upload(slots, {rows.tokens()}));
  KVCACHE_RETURN_IF_ERROR(Store(rows.layout, rows.pages, targets, rows.values));

  const int64_t dim = rows.layout.spec().dim;
  const TensorView out(rows.decoded.view().data, DType::kBf16, {kLaunches, kSequences, kTop, dim},
                       harness.device());
  const int64_t bytes = kPerLaunch * (rows.layout.bytes_per_token() + 2 * dim + (kAsSlots ? 8 : 4));
  const TensorView top_slots(targets.view().data, DType::kInt64, chosen.view().sizes(),
                             harness.device());
  KVCACHE_ASSIGN_OR_RETURN(
      const double share, harness.ShareOfCopy(bytes, kLaunches, [&](int i, const Launch& on) {
        const Selection top = kAsSlots ? Selection(top_slots.Select(0, i))
                                       : Positions{page_table, chosen.view().Select(0, i)};
        return Dequantize(rows.layout, rows.pages, top, out.Select(0, i), on);
      }));
  KVCACHE_RETURN_IF_ERROR(rows.Check(true, kLaunches * kPerLaunch));
  return share;
}

absl::StatusOr<double> TimeDenseQuantize(Harness& harness, const Rows& rows) {
  const int64_t bytes = rows.value_bytes() + rows.stored_bytes();
  KVCACHE_ASSIGN_OR_RETURN(
      const double share, harness.ShareOfCopy(bytes, kBulkLaunches, [&](int i, const Launch& on) {
        return Quantize(rows.Half(rows.values, i), rows.DenseHalf(i), on, rows.HalfOptions(i));
      }));
  KVCACHE_RETURN_IF_ERROR(rows.CheckDense());
  return share;
}

absl::StatusOr<double> TimeDenseDequantize(Harness& harness, const Rows& rows) {
  KVCACHE_RETURN_IF_ERROR(
      Quantize(rows.values, rows.dense, {}, rows.options.ForTokens(0, rows.tokens())));
  const int64_t bytes = rows.value_bytes() + rows.stored_bytes();
  KVCACHE_ASSIGN_OR_RETURN(const double share,
                           harness.ShareOfCopy(bytes, kBulkLaunches, [&](int i, const Launch& on) {
                             return Dequantize(rows.DenseHalf(i), rows.Half(rows.decoded, i), on,
                                               rows.options.ForReading());
                           }));
  KVCACHE_RETURN_IF_ERROR(rows.CheckDecoded());
  return share;
}

}  // namespace

void AddRowCases(std::vector<Case>& cases) {
  using enum Format;
  using enum Order;
  using Timer = absl::StatusOr<double> (*)(Harness&, const Rows&);
  const auto add = [&cases](const std::string& name, double target, Timer time, LayoutSpec spec,
                            Order order = kPages, const EncodeOptions& options = {},
                            Tables tables = Tables::kNone) {
    cases.push_back({name, time == TimeDecodeStore ? Unit::kMicroseconds : Unit::kCopy, target,
                     [=](Harness& harness) -> absl::StatusOr<double> {
                       KVCACHE_ASSIGN_OR_RETURN(
                           const Rows rows, Rows::Create(harness, spec, order, options, tables));
                       return time(harness, rows);
                     }});
  };
  add("store.fp8.d128.pages", 0.95, TimeStore, {kFp8, 128});
  add("store.fp8.d128.scattered", 0.62, TimeStore, {kFp8, 128}, kScattered);
  add("store.fp8.d128.decode64", 1.5, TimeDecodeStore, {kFp8, 128}, kScattered);
  ChainLast(cases);
  add("gather.fp8.d128.pages", 0.92, TimeGather, {kFp8, 128});
  add("dequantize.fp8.d128.pages", 0.92, TimeDequantize, {kFp8, 128});
  for (const int64_t dim : {64, 256, 512, 576}) {
    const std::string suffix = ".fp8.d" + std::to_string(dim) + ".pages";
    add("store" + suffix, 0, TimeStore, {kFp8, dim});
    add("gather" + suffix, 0, TimeGather, {kFp8, dim});
    add("dequantize" + suffix, 0, TimeDequantize, {kFp8, dim});
  }
  add("store.bf16.h8d128.pages", 0, TimeStore, {kBf16, 128, 8});
  add("store.fp8_static.h8d72.pages", 0, TimeStore, {kFp8Static, 72, 8});
  add("dequantize.fp8_static.h8d72.pages", 0, TimeDequantize, {kFp8Static, 72, 8});
  add("store.nvfp4.d512.pages", 0.92, TimeStore, {kNvfp4, 512});
  add("store.nvfp4.d512.quick_search", 0, TimeStore, {kNvfp4, 512}, kPages,
      {.search = ScaleSearch::kQuick});
  add("store.nvfp4.d512.thorough_search", 0, TimeStore, {kNvfp4, 512}, kPages,
      {.search = ScaleSearch::kThorough});
  add("store.nvfp4_static.h8d128.pages", 0.90, TimeStore, {kNvfp4Static, 128, 8});
  add("gather.nvfp4.d512.pages", 0, TimeGather, {kNvfp4, 512});
  add("dequantize.nvfp4.d512.pages", 0.93, TimeDequantize, {kNvfp4, 512});
  add("dequantize.nvfp4.d512.scattered", 0.85, TimeDequantize, {kNvfp4, 512}, kScattered);
  add("dequantize.nvfp4.d512.top512x64", 0.75, TimeTopK<false>, {kNvfp4, 512});
  ChainLast(cases);
  add("dequantize.nvfp4.d512.top512x64.slots", 0, TimeTopK<true>, {kNvfp4, 512});
  ChainLast(cases);
  add("store.nvfp4_refined.d512.pages", 0.75, TimeStore, {kNvfp4Refined, 512});
  add("dequantize.nvfp4_refined.d512.pages", 0.88, TimeDequantize, {kNvfp4Refined, 512});
  add("quantize.mxfp4.dense", 0.92, TimeDenseQuantize, {kMxfp4, 576});
  add("quantize.kvfp4.dense", 0.92, TimeDenseQuantize, {kKvfp4, 576});
  add("dequantize.kvfp4.dense", 0.92, TimeDenseDequantize, {kKvfp4, 576});
  add("quantize.nvfp4_static.hadamard128", 0.85, TimeDenseQuantize, {kNvfp4Static, 4096}, kPages,
      {.rotation = {128}});
  add("quantize.nvfp4_static.hadamard32", 0, TimeDenseQuantize, {kNvfp4Static, 4096}, kPages,
      {.rotation = {32}});
  add("store.dsv4_nvfp4.pages", 0, TimeStore, {kDsv4Nvfp4});
  add("store.mla_fp8.pages", 0.90, TimeStore, {kMlaFp8});
  add("store.dsv4_fp8.pages", 0.90, TimeStore, {kDsv4Fp8});
  add("dequantize.dsv4_fp8.pages", 0.90, TimeDequantize, {kDsv4Fp8});
  for (const Format format : {kDsv41Fp8, kDsv41Fp4, kDsv41Fp8Split, kDsv41Fp4Split}) {
    const std::string suffix = std::string(Name(format)) + ".pages";
    add("store." + suffix, 0, TimeStore, {format});
    add("dequantize." + suffix, 0, TimeDequantize, {format});
  }

  const LayoutSpec four_bit_heads{kNvfp4Static, 128, 8};
  const LayoutSpec fp8_heads{kFp8, 128, 8};
  const auto add_calibrated = [&](const std::string& name, double target, Timer time,
                                  ScaleSearch search = ScaleSearch::kNone) {
    add(name, target, time, four_bit_heads, kPages, {.search = search, .rotation = {128}},
        Tables::kChannels);
  };
  add_calibrated("store.nvfp4_static.calibrated", 0.85, TimeStore);
  add_calibrated("store.nvfp4_static.calibrated.quick_search", 0.65, TimeStore,
                 ScaleSearch::kQuick);
  add_calibrated("store.nvfp4_static.calibrated.thorough_search", 0.12, TimeStore,
                 ScaleSearch::kThorough);
  add_calibrated("dequantize.nvfp4_static.calibrated", 0.85, TimeDequantize);
  add("store.fp8.calibrated", 0, TimeStore, fp8_heads, kPages, {.rotation = {128}},
      Tables::kChannels);
  add("dequantize.fp8.rotated", 0.88, TimeDequantize, fp8_heads, kPages, {.rotation = {128}});
  add("store_kv.fp8", 0.95, TimeStoreKv, fp8_heads);
  add("store.dsv4_fp8.norm_rope", 0.88, TimeStore, {kDsv4Fp8}, kPages, {}, Tables::kNormAndRope);
  add("store.fp8.rope_halves", 0, TimeStore, fp8_heads, kPages, {}, Tables::kRopeInHalves);
  add("quantize.nvfp4_static.matrix128", 0.75, TimeDenseQuantize, four_bit_heads, kPages,
      {.rotation = {128}}, Tables::kMatrix);
  add("store.nvfp4.h8d80", 0.85, TimeStore, {kNvfp4, 80, 8});
}

}  // namespace kvcache::tools
