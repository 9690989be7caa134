// Attention where keys are also the values: DeepSeek's windows, entries and chosen slots.

#include "attention/latent/plan.h"
#include "support/attention_model.h"

namespace kvcache::test {
namespace {

// The latent kernel takes weights of 8 bits.
double LatentTolerance(Device device) { return device.is_cuda() ? 1.2e-2 : 2e-5; }

SourcePlan LatentSource(Format format, int64_t dim, Shape lengths) {
  return {.lengths = std::move(lengths),
          .keys = {format, dim},
          .values = {format, std::min<int64_t>(dim, 512)},
          .heads = 1,
          .keys_are_values = true};
}

// A window, a compressor's entries, chosen slots, or all rows.
void Vary(SourcePlan& source, int64_t kind, Random& random) {
  source.rows_per_page = OneOf({2, 16, 64, 64}, random);
  source.holes = OneOf({0.0, 0.0, 0.2}, random);
  if (kind % 4 == 0) source.window = OneOf({5, 64, 128}, random);
  if (kind % 4 == 0) source.keep_first = OneOf({0, 0, 3}, random);
  if (kind % 4 == 1) source.ratio = OneOf({2, 4, 128}, random);
  if (kind % 4 == 2) source.chosen = OneOf({1, 64, 100, 200}, random);
}

void CheckLatent(const AttentionPlan& plan, Device device, Random& random, double slack = 1) {
  const AttentionModel model(plan, device, random);
  FaultRecord faults = Must(FaultRecord::Create(device));
  Must(model.Run({.faults = &faults}));
  model.Check(slack * LatentTolerance(device));
  Must(faults.Check());
  const Bytes first = Download(model.out);
  Must(model.Run());
  CHECK(Difference(Download(model.out), first).empty());
}

BACKEND_TEST("Latent rows of every format attend as the reference does", "[attention][latent]") {
  Random random(31);
  int64_t kind = 0;
  for (const FormatInfo& info : kFormats) {
    for (const int64_t dim : {512, 576}) {
      if (DimFor(info.format, dim) != dim) continue;
      AttentionPlan plan{.queries = {1, 0, 2},
                         .query_heads = device.is_cuda() ? OneOf({3, 16, 64}, random) : 3,
                         .dtype = DType::kBf16,
                         .query_size = 2,
                         .sinks = kind % 3 != 0,
                         .max_splits = OneOf({0, 1, 2}, random)};
      plan.sources = {LatentSource(info.format, dim, {Between(1, 300, random), 7, 150})};
      Vary(plan.sources[0], kind++, random);
      INFO(info.name << " of " << dim);
      CheckLatent(plan, device, random);
    }
  }
}

BACKEND_TEST("A window, entries and chosen slots are one softmax", "[attention][latent]") {
  using enum Format;
  Random random(32);
  for (int trial = 0; trial < (device.is_cuda() ? 24 : 8); ++trial) {
    AttentionPlan plan{.queries = {Between(0, 3, random), 1, Between(1, 4, random)},
                       .query_heads = trial % 8 == 0 ? OneOf({72, 128}, random) : 4,
                       .dtype = trial % 4 == 3 ? DType::kFp32 : DType::kBf16,
                       .padding_before = trial % 2,
                       .padding_after = trial % 3,
                       .softmax_scale = OneOf({0.05, 0.05, -0.1, 0.0}, random),
                       .sinks = trial % 5 != 0,
                       .max_splits = OneOf({0, 1, 2, 3, 7}, random),
                       .index_dtype = OneOf({DType::kInt32, DType::kInt64}, random)};
    for (int i = 0; i < 2 + trial % 3; ++i) {
      const Format format =
          OneOf({kNvfp4, kNvfp4Refined, kDsv4Fp8, kDsv4Nvfp4, kDsv41Fp4, kBf16}, random);
      plan.sources.push_back(
          LatentSource(format, 512, {Between(0, 9, random), 260, Between(1, 200, random)}));
      Vary(plan.sources.back(), trial + i, random);
    }
    plan.tree = std::ranges::all_of(plan.sources, [](auto& source) { return source.ratio == 1; });
    INFO("trial " << trial);
    CheckLatent(plan, device, random);
  }
}

BACKEND_TEST("Slots and ratios also serve separate values, several heads and codings",
             "[attention][latent]") {
  Random random(33);
  for (int trial = 0; trial < 12; ++trial) {
    const PartPlan part{.format = Format::kNvfp4Static, .rotation = 32, .channels = true};
    SourcePlan source{.lengths = {300, 41}, .keys = part, .keys_are_values = trial % 3 == 0};
    if (source.keys_are_values) source.values.dim = 64;
    Vary(source, 1 + trial % 2, random);
    source.causal = trial < 8;
    INFO("trial " << trial);
    CheckLatent({.sources = {source}, .queries = {3, 3}, .query_heads = 4}, device, random);
  }
}

BACKEND_TEST("Long latent sequences attend among short ones, with peaks that keep rising",
             "[attention][latent]") {
  Random random(34);
  SourcePlan source = LatentSource(Format::kMlaFp8, 576, {2500, 3, 70, 900});
  source.keys.size = [](int64_t row) {
    return row % 300 == 299 ? static_cast<float>(row) / 100 : 1;
  };
  CheckLatent({.sources = {source},
               .queries = {1, 1, 2, 1},
               .query_heads = 4,
               .dtype = DType::kBf16,
               .max_splits = GENERATE(0, 1, 5)},
              device, random);
}

BACKEND_TEST("A latent batch of more tokens than a round attends whole", "[attention][latent]") {
  Random random(35);
  SourcePlan source = LatentSource(Format::kNvfp4, 512, {300, 20});
  source.chosen = 9;
  CheckLatent({.sources = {source},
               .queries = {290, 2},
               .query_heads = 1,
               .dtype = DType::kBf16,
               .padding_after = 230},
              device, random);
}

BACKEND_TEST("Latent rows of any finite size attend without overflow", "[attention][latent]") {
  const Format format = GENERATE(Format::kNvfp4, Format::kDsv4Fp8, Format::kBf16);
  Random random(36);
  for (const auto& [rows, queries] : {std::pair{5e37F, 2e-37F}, {1e-6F, 1e6F}, {5e37F, 5e37F}}) {
    SourcePlan source = LatentSource(format, 512, {200});
    source.keys.size = [size = rows](int64_t) { return size; };
    const AttentionModel model({.sources = {source},
                                .queries = {1},
                                .query_heads = 2,
                                .dtype = DType::kBf16,
                                .query_size = queries,
                                .max_splits = 2},
                               device, random);
    Must(model.Run());
    if (queries < 1e30F) model.Check(4 * LatentTolerance(device));
    CHECK(std::ranges::all_of(DownloadFloats(model.out), [](float x) { return std::isfinite(x); }));
  }
}

BACKEND_TEST("A latent result may have any dtype, and slots need no offsets",
             "[attention][latent]") {
  Random random(37);
  SourcePlan source = LatentSource(Format::kDsv4Fp8, 512, {90, 90});
  source.chosen = 130;
  AttentionModel model({.sources = {source},
                        .queries = {1, 1},
                        .query_heads = 2,
                        .dtype = DType::kBf16,
                        .max_splits = GENERATE(0, 1)},
                       device, random);
  const Tensor out = Poisoned(GENERATE(DType::kFp16, DType::kFp32), {2, 2, 512}, device);
  model.out = out;
  model.options.offsets.reset();
  Must(model.Run());
  model.Check(LatentTolerance(device));
}

BACKEND_TEST("A slot, a page or a length past the end is never read", "[attention][latent]") {
  Random random(38);
  SourcePlan chosen = LatentSource(Format::kNvfp4, 512, {90, 90});
  chosen.chosen = 70;
  SourcePlan entries = LatentSource(Format::kNvfp4, 512, {300, 40});
  entries.ratio = 4;
  const DType dtype = GENERATE(DType::kBf16, DType::kFp32);
  const int fault = GENERATE(0, 1, 2);
  AttentionModel model(
      {.sources = {chosen, entries}, .queries = {1, 1}, .query_heads = 2, .dtype = dtype}, device,
      random);
  const int64_t pages = model.sources[fault == 0 ? 0 : 1].keys.pages.shape[0];
  const Tensor lengths = UploadIndices({300, int64_t{1} << 40}, device);
  if (fault == 0) model.SetSlot(0, 1, 65, 64 * pages);
  if (fault == 1) model.SetPage(1, 0, 1, pages);
  if (fault == 2) model.sources[1].lengths = lengths;
  FaultRecord faults = Must(FaultRecord::Create(device));
  absl::Status status = model.Run({.faults = &faults});
  status.Update(faults.Check());
  CHECK(status.code() == BadIndexCode(device));
  if (device.is_cuda() && fault != 2) model.Check(LatentTolerance(device));
}

TEST_CASE("A source's fields that contradict one another are refused", "[attention][latent]") {
  Random random(39);
  AttentionModel model(
      {.sources = {LatentSource(Format::kFp8, 512, {9})}, .queries = {2}, .tree = true}, {},
      random);
  const AttentionSource good = model.sources[0];
  const Tensor slots = UploadIndices(Shape(6, 0), {}, {2, 3});
  const auto refusal = [&](const std::function<void(AttentionSource&)>& change) {
    change(model.sources[0] = good);
    return std::string(model.Run().message());
  };
  CHECK(refusal([](auto&) {}).empty());
  CHECK(refusal([](auto& s) { s.value_dim = 528; }).starts_with("value_dim: got 528"));
  CHECK(refusal([](auto& s) { s.value_dim = 24; }).starts_with("value_dim: got 24"));
  CHECK(refusal([](auto& s) { s.values = s.keys, s.value_dim = 16; }).ends_with("its own values"));
  CHECK(refusal([](auto& s) { s.values.pages = s.keys.pages; }).starts_with("values: layout"));
  CHECK(refusal([](auto& s) { s.ratio = 0; }).starts_with("ratio: got 0"));
  CHECK(refusal([](auto& s) { s.ratio = 4; }).starts_with("ratio: got 4 beside a tree_mask"));
  CHECK(refusal([](auto& s) { s.ratio = 4, s.window = 8; }).ends_with("has a ratio"));
  CHECK(refusal([&](auto& s) { s.slots = slots, s.keep_first = 1; }).ends_with("has slots"));
  CHECK(refusal([&](auto& s) { s.slots = slots.view().Slice(0, 0, 1); }).ends_with("of 2 tokens"));
  CHECK(refusal([&](auto& s) { s.slots = slots.view().Select(0, 0); }).starts_with("slots: got"));
}

TEST_CASE("Every one of DeepSeek's formats gets the latent kernel", "[choice]") {
  using enum Format;
  namespace attention = internal::attention;
  const auto blocks_for = [](const LayoutSpec& spec, uint32_t heads, DType dtype = DType::kBf16) {
    const PageLayout layout = Must(PageLayout::Create(spec));
    attention::AttentionJob job{
        .queries = {.rows = {.dtype = dtype, .vectorized = true}, .heads = heads},
        .source_count = 1,
        .out = {.rows = {.vectorized = true}, .dim = 512}};
    job.sources[0] = {
        .keys = {Must(layout.ViewOf({nullptr, DType::kUint8, {0, layout.page_bytes()}})),
                 {.format = spec.format, .dim = static_cast<uint32_t>(layout.spec().dim)}},
        .heads = 1,
        .keys_are_values = true};
    const auto round = attention::latent::ChooseLatent(job, {132, 227 << 10});
    return round.has_value() ? round->blocks.x : 0;
  };
  for (const Format format :
       {kNvfp4, kNvfp4Static, kNvfp4Refined, kFp8, kFp8Pow2, kFp8Static, kBf16, kMlaFp8, kDsv4Fp8,
        kDsv4Nvfp4, kDsv41Fp8, kDsv41Fp4, kDsv41Fp8Split, kDsv41Fp4Split}) {
    for (const int64_t rows : {2, 64, 256}) {
      CAPTURE(Name(format), rows);
      CHECK(blocks_for({format, DimFor(format, 512), 1, rows}, 64) == 132);
      CHECK(blocks_for({format, DimFor(format, 576), 1, rows}, 128) == 66);
    }
  }
  CHECK(blocks_for({kMxfp4, 512}, 64) == 0);
  CHECK(blocks_for({kNvfp4, 512}, 64, DType::kFp32) == 0);
  CHECK(blocks_for({kNvfp4Refined, 512, 1, 1}, 64) == 0);  // Its last plane is misaligned.
}

}  // namespace
}  // namespace kvcache::test
