// Each tuned row kernel against the general one, which takes any rows that are not aligned.

#include <cmath>

#include "support/support.h"

namespace kvcache::test {
namespace {

// Rows of [outer, inner, heads, dim] and their slots, for one store and one read.
class TunedCase {
 public:
  TunedCase(const LayoutSpec& spec, const Shape& tokens, DType dtype, uint64_t seed)
      : random(seed),
        layout_(Must(PageLayout::Create(spec))),
        shape_{tokens[0], tokens[1], spec.heads, spec.dim},
        dtype_(dtype),
        page_count_(tokens[0] * tokens[1] / spec.rows_per_page + 1),
        slots_(Permutation(tokens[0] * tokens[1], random)) {
    values = Normal(std::ssize(slots_) * spec.heads * spec.dim, random);
    options.scale = ScaleFor(spec.format, 0.01);
  }

  // Gives rows every kind of magnitude, ties, zeros and non-finite values, and spoils two slots.
  void Roughen() {
    const int64_t dim = shape_[3];
    for (int64_t row = 0; row < std::ssize(values) / dim; ++row) {
      const std::span<float> own = std::span(values).subspan(row * dim, dim);
      const int64_t kind = Between(0, 11, random);
      const float factor = std::exp2(static_cast<float>(Between(-40, 12, random)));
      for (float& value : own) {
        if (kind < 3) value *= factor;
        if (kind == 3) value = std::round(4 * value) / 4;
        if (kind == 4) value *= 0;
      }
      if (kind == 5) own[Between(0, dim - 1, random)] = OneOf({NAN, INFINITY, 6e4F}, random);
    }
    slots_.front() = -1;
    slots_.back() = page_count_ * layout_.spec().rows_per_page;
  }

  TensorView Keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)); }
  TensorView Table(const Floats& table, const Shape& shape, DType dtype = DType::kFp32) {
    return Keep(UploadFloats(table, dtype, shape, device));
  }

  // `odd_scale` goes to one channel.
  void AddChannels(float odd_scale = 1) {
    const Shape shape{shape_[2], shape_[3]};
    Floats scales = Normal(shape[0] * shape[1], random);
    for (float& scale : scales) scale = std::exp(scale);
    scales[21] = odd_scale;
    options.channels.scale = Table(scales, shape);
    if (Between(0, 2, random) != 0) {
      options.channels.offset = Table(Normal(std::ssize(scales), random), shape);
    }
  }

  // One token's position is past the tables.
  void AddRope(int64_t pairs, RopePairing pairing) {
    const Shape shape{std::ssize(slots_) - 1, pairs};
    const auto table = [&] { return Table(Normal(shape[0] * pairs, random), shape); };
    const Shape positions = Permutation(std::ssize(slots_), random);
    options.rope = Rope{table(), table(),
                        Keep(UploadIndices(positions, device, {shape_[0], shape_[1]})), pairing};
  }

  struct Outcome {
    Bytes bytes;
    std::vector<int64_t> faults;
  };

  Outcome Stored(bool tuned) {
    Shape padded = shape_;
    padded[3] += tuned ? 0 : 1;
    Floats spread(std::ssize(values) / shape_[3] * padded[3]);
    for (int64_t row = 0; row < std::ssize(values) / shape_[3]; ++row) {
      std::copy_n(&values[row * shape_[3]], shape_[3], &spread[row * padded[3]]);
    }
    const Tensor rows = UploadFloats(spread, dtype_, padded, device);
    pages_ = Poisoned(DType::kUint8, {page_count_, layout_.page_bytes()}, device);
    FaultRecord faults = Must(FaultRecord::Create(device));
    Must(Store(layout_, pages_, Slots(), rows.view().Slice(3, 0, shape_[3]), {.faults = &faults},
               options));
    return {Download(pages_), CountsIn(faults)};
  }

  // Of the last store.
  Outcome Read(bool tuned, DType dtype) const {
    Shape padded = shape_;
    padded[3] += tuned ? 0 : 1;
    const Tensor out = Poisoned(dtype, padded, device);
    FaultRecord faults = Must(FaultRecord::Create(device));
    Must(Dequantize(layout_, pages_, Slots(), out.view().Slice(3, 0, shape_[3]),
                    {.faults = &faults}, {options.scale, options.rotation, options.channels}));
    const Bytes all = Download(out);
    Outcome outcome{{}, CountsIn(faults)};
    for (auto row = all.begin(); row != all.end(); row += padded[3] * SizeOf(dtype)) {
      outcome.bytes.insert(outcome.bytes.end(), row, row + shape_[3] * SizeOf(dtype));
    }
    return outcome;
  }

  void CheckStore() { CheckSame(Stored(true), Stored(false)); }
  void CheckRead(DType dtype) const { CheckSame(Read(true, dtype), Read(false, dtype)); }

  const Device device = Gpu();
  Random random;
  Floats values;
  EncodeOptions options;

 private:
  static void CheckSame(const Outcome& tuned, const Outcome& general) {
    CHECK(Difference(tuned.bytes, general.bytes) == "");
    CHECK(tuned.faults == general.faults);
  }
  static std::vector<int64_t> CountsIn(FaultRecord& faults) {
    const FaultCounts counts = Must(faults.Read());
    return {counts.bad_indices, counts.non_finite_values, counts.bad_scales, counts.clipped_values};
  }
  Tensor Slots() const { return UploadIndices(slots_, device, {shape_[0], shape_[1]}); }

  PageLayout layout_;
  Shape shape_;
  DType dtype_;
  int64_t page_count_;
  Shape slots_;
  Tensor pages_;
  std::vector<Tensor> kept_;
};

TEST_CASE("The walking kernels give the general ones' bytes and faults", "[tuned][gpu]") {
  using enum Format;
  using enum ScaleSearch;
  const auto [format, search] = GENERATE(table<Format, ScaleSearch>({{kFp8, kNone},
                                                                     {kFp8Static, kNone},
                                                                     {kNvfp4, kNone},
                                                                     {kNvfp4, kQuick},
                                                                     {kNvfp4, kThorough},
                                                                     {kNvfp4Static, kNone},
                                                                     {kNvfp4Static, kQuick},
                                                                     {kNvfp4Static, kThorough}}));
  const auto [dim, rotation, odd_scale] = GENERATE(table<int64_t, int, float>({{128, 128, 1},
                                                                               {128, 0, 1},
                                                                               {128, 64, 0},
                                                                               {64, 64, 1},
                                                                               {192, 32, 1e-20F},
                                                                               {32, 16, 1},
                                                                               {512, 128, NAN}}));
  const DType dtype = GENERATE(DType::kBf16, DType::kFp16);
  CAPTURE(format, search, dim, rotation, dtype);
  TunedCase one({format, dim, 3, 16}, {2, 37}, dtype, dim + rotation + static_cast<int>(search));
  one.Roughen();
  one.options.search = search;
  one.options.rotation = {rotation};
  if (rotation != 0 || search == kNone) one.AddChannels(odd_scale);
  // With a power of two, and no tables or rotation, values and errors tie exactly.
  if (rotation == 0) one.options.scale = ScaleFor(format, 0x1p-6);
  one.CheckStore();
  one.CheckRead(OneOf({DType::kBf16, DType::kFp16, DType::kFp32}, one.random));
}

TEST_CASE("A walk zeroes the rows of a head whose static scale is unusable", "[tuned][gpu]") {
  TunedCase one({GENERATE(Format::kFp8Static, Format::kNvfp4Static), 128, 3, 16}, {1, 9},
                DType::kBf16, 1);
  one.AddChannels();
  one.options.scale = one.Table({0.01F, -1, 1e-25F}, {3});
  one.CheckStore();
  one.CheckRead(DType::kFp32);
}

TEST_CASE("Walks give the CPU's bytes for tiled scales, and for unlike keys and values",
          "[tuned][gpu]") {
  const auto outputs_on = [](Device device) {
    Random random(3);
    const Tensor rows =
        UploadFloats(Normal(int64_t{131} * 2 * 256, random), DType::kBf16, {131, 2, 256}, device);
    const Tensor offset = UploadFloats(Normal(256, random), DType::kFp32, {256}, device);
    const EncodeOptions options{.scale = 0.01,
                                .search = ScaleSearch::kQuick,
                                .rotation = {128},
                                .channels = {.offset = offset}};
    const QuantizedTensor tiled =
        PoisonedPlanes({.format = Format::kNvfp4Static, .scale_layout = ScaleLayout::kTiled},
                       {131, 2, 256}, device);
    const Tensor out = Poisoned(DType::kBf16, {131, 2, 256}, device);
    Must(Quantize(rows, tiled, {}, options));
    Must(Dequantize(tiled, out, {}, {options.scale, options.rotation, options.channels}));

    const PageLayout wide = Must(PageLayout::Create({Format::kNvfp4Static, 256, 2}));
    const PageLayout narrow = Must(PageLayout::Create({Format::kNvfp4Static, 96, 2}));
    const Tensor keys = Poisoned(DType::kUint8, {3, wide.page_bytes()}, device);
    const Tensor values = Poisoned(DType::kUint8, {3, narrow.page_bytes()}, device);
    Must(StoreKv(
        {wide, keys, rows, options},
        {narrow, values, rows.view().Slice(2, 0, 96), {.scale = 0.02, .search = options.search}},
        UploadIndices(Permutation(131, random), device)));
    return std::vector{DownloadPlane(tiled.planes(), PlaneKind::kBlockScales), Download(out),
                       Download(keys), Download(values)};
  };
  const std::vector<Bytes> got = outputs_on(Gpu());
  const std::vector<Bytes> expected = outputs_on(Device::Cpu());
  for (size_t i = 0; i < got.size(); ++i) CHECK(Difference(got[i], expected[i]) == "");
}

// A thread takes more than one step only once the rows fill the device several times.
TEST_CASE("Long walks give the general kernels' bytes", "[tuned][large][gpu]") {
  const auto [dim, search] = GENERATE(
      table<int64_t, ScaleSearch>({{128, ScaleSearch::kQuick}, {64, ScaleSearch::kThorough}}));
  TunedCase one({Format::kNvfp4Static, dim, 1024 / dim}, {3, 13003}, DType::kBf16, 2);
  one.options.search = search;
  one.options.rotation = {static_cast<int>(dim)};
  one.AddChannels();
  one.CheckStore();
  one.CheckRead(DType::kBf16);
}

TEST_CASE("Rows of an odd number of chunks get the general kernel's bytes", "[tuned][gpu]") {
  const Format format = GENERATE(Format::kNvfp4, Format::kNvfp4Static);
  const int64_t dim = GENERATE(16, 48, 80, 112, 272, 496);
  CAPTURE(format, dim);
  TunedCase one({format, dim, 3, 16}, {2, 37}, dim == 48 ? DType::kFp32 : DType::kBf16, dim);
  one.Roughen();
  one.CheckStore();
}

TEST_CASE("The kernel for norm and RoPE gives the general one's bytes", "[tuned][gpu]") {
  using enum Format;
  const auto [format, dim, pairs] =
      GENERATE(table<Format, int64_t, int64_t>({{kDsv4Fp8, 512, 32},
                                                {kFp8, 128, 64},
                                                {kFp8Static, 96, 24},
                                                {kNvfp4, 2048, 8},
                                                {kNvfp4Static, 128, 16}}));
  const RopePairing pairing = GENERATE(RopePairing::kAdjacent, RopePairing::kHalves);
  const bool with_norm = GENERATE(false, true);
  CAPTURE(format, pairing, with_norm);
  TunedCase one({format, dim, 2, 16}, {2, 37}, pairs == 64 ? DType::kFp16 : DType::kBf16, dim);
  one.Roughen();
  one.AddRope(pairs, pairing);
  if (with_norm)
    one.options.norm = RmsNorm{one.Table(Normal(dim, one.random), {dim}, DType::kBf16)};
  one.CheckStore();
}

TEST_CASE("A matrix on tensor cores changes under 0.1% of bytes, and no fault", "[tuned][gpu]") {
  const Format format = GENERATE(Format::kNvfp4Static, Format::kMxfp4);
  const int64_t dim = GENERATE(128, 384);
  const DType dtype = GENERATE(DType::kBf16, DType::kFp16);
  CAPTURE(format, dim, dtype);
  TunedCase one({format, dim, 3, 16}, {2, 37}, dtype, dim);
  one.Roughen();
  one.options.rotation = {
      128, one.Table(Normal(int64_t{128} * 128, one.random, 0.09F), {128, 128}, dtype)};
  const TunedCase::Outcome tuned = one.Stored(true);
  const TunedCase::Outcome general = one.Stored(false);
  CHECK(ShareDifferent(tuned.bytes, general.bytes) < 0.001);
  CHECK(tuned.faults == general.faults);
}

}  // namespace
}  // namespace kvcache::test
