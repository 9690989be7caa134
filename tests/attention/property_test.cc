// Seeded batches of attention, against a float64 reference.

#include "support/attention_model.h"

namespace kvcache::test {
namespace {

bool Chance(double share, Random& random) { return std::bernoulli_distribution(share)(random); }

PartPlan RandomPart(Format format, int64_t dim, Random& random) {
  PartPlan part{format, dim};
  for (const int size : {16, 32, 64, 128}) {
    if (dim % size == 0 && Chance(0.12, random)) part.rotation = size;
  }
  part.own_matrix = Chance(0.3, random);
  part.channels = Chance(0.3, random);
  part.scale_for_each_head = Chance(0.5, random);
  return part;
}

// All but its sources.
AttentionPlan RandomBatch(int64_t query_heads, Random& random) {
  AttentionPlan plan{.query_heads = query_heads};
  const int64_t drafts = Chance(0.4, random) ? Between(1, 8, random) : 0;
  for (int64_t i = Between(1, 4, random); i > 0; --i) {
    const int64_t longest = query_heads <= 8 && Chance(0.15, random) ? 70 : 3;
    plan.queries.push_back(drafts != 0 ? drafts : Between(0, longest, random));
  }
  plan.dtype = OneOf({DType::kBf16, DType::kFp16, DType::kFp32, DType::kFp32}, random);
  plan.query_size = OneOf({1.0F, 3.0F}, random);
  if (Chance(0.2, random)) plan.padding_before = Between(0, 3, random);
  if (Chance(0.2, random)) plan.padding_after = Between(0, 3, random);
  if (Chance(0.3, random)) plan.softmax_scale = OneOf({0.05, -0.1}, random);
  if (Chance(0.3, random)) plan.softcap = OneOf({2.0, 50.0}, random);
  plan.sinks = Chance(0.3, random);
  plan.tree = Chance(0.3, random);
  plan.max_splits = OneOf({0, 0, 1, 2, 3, 8}, random);
  plan.index_dtype = OneOf({DType::kInt32, DType::kInt64}, random);
  return plan;
}

SourcePlan RandomSource(const AttentionPlan& plan, const PartPlan& keys, const PartPlan& values,
                        int64_t heads, Random& random) {
  SourcePlan source{{}, keys, values, heads};
  const int64_t longest = std::min<int64_t>(100000 / (heads * keys.dim), 600);
  for (const int64_t queries : plan.queries) {
    // Now and then a sequence has fewer rows than queries.
    source.lengths.push_back(Chance(0.1, random) ? Between(0, queries, random)
                                                 : queries + Between(0, longest, random));
  }
  source.rows_per_page = OneOf({16, 32, 48, 64, 128, 256}, random);
  source.order = OneOf({HeadOrder::kNhd, HeadOrder::kHnd}, random);
  source.causal = Chance(0.85, random);
  if (source.causal && Chance(0.4, random)) source.window = OneOf({1, 3, 16, 70}, random);
  source.holes = OneOf({0.0, 0.0, 0.3}, random);
  return source;
}

void RunAndCheck(const AttentionPlan& plan, Device device, double tolerance, Random& random) {
  const AttentionModel model(plan, device, random);
  FaultRecord faults = Must(FaultRecord::Create(device));
  Must(model.Run({.faults = &faults}));
  model.Check(tolerance);
  Must(faults.Check());
  const Bytes first = Download(model.out);
  Must(model.Run());
  CHECK(Difference(Download(model.out), first).empty());
}

BACKEND_TEST("The tuned formats and widths attend as the reference does", "[attention]") {
  using enum Format;
  Random random(14);
  for (const Format format :
       {kNvfp4, kNvfp4Static, kNvfp4Refined, kMxfp4, kFp8, kFp8Pow2, kFp8Static, kBf16, kFp16}) {
    for (int trial = 0; trial < (device.is_cuda() ? 18 : 3); ++trial) {
      const int64_t dim = 64 << (trial % 3);
      const int64_t heads = OneOf({1, 2, 3, 4, 5, 8, 10, 12, 16}, random);
      const int64_t group = heads > 8 ? Between(1, 3, random) : OneOf({1, 2, 4, 7, 8, 20}, random);
      AttentionPlan plan = RandomBatch(heads * group, random);
      plan.sources = {RandomSource(plan, RandomPart(format, dim, random),
                                   RandomPart(format, dim, random), heads, random)};
      INFO(Name(format) << " trial " << trial << ": " << heads << " x " << group);
      RunAndCheck(plan, device, ToleranceOn(device), random);
    }
  }
}

BACKEND_TEST("Keys and values of any format and width attend in fp32", "[attention]") {
  Random random(15);
  for (size_t trial = 0; trial < 2 * kFormats.size(); ++trial) {
    const Format key_format = kFormats[trial % kFormats.size()].format;
    const Format value_format =
        kFormats[(trial + trial / kFormats.size() * 5) % kFormats.size()].format;
    const auto part = [&](Format format) {
      return RandomPart(format, DimFor(format, OneOf({32, 96, 192, 320}, random)), random);
    };
    const int64_t heads = Between(1, 3, random);
    AttentionPlan plan = RandomBatch(heads * OneOf({1, 3, 5}, random), random);
    const PartPlan keys = part(key_format);
    plan.sources = {RandomSource(plan, keys, part(value_format), heads, random)};
    plan.sources[0].rows_per_page = OneOf({1, 5, 64}, random);
    INFO(Name(key_format) << " and " << Name(value_format) << ", trial " << trial);
    RunAndCheck(plan, device, 2e-5, random);
  }
}

BACKEND_TEST("Several sources are one softmax", "[attention]") {
  using enum Format;
  Random random(16);
  for (int trial = 0; trial < 12; ++trial) {
    AttentionPlan plan = RandomBatch(12, random);
    for (int i = 0; i < 2 + trial % 3; ++i) {
      const Format keys = OneOf({kNvfp4, kNvfp4Static, kBf16, kFp8, kFp32}, random);
      const Format values = Chance(0.3, random) ? kNvfp4 : keys;
      const PartPlan key_part = RandomPart(keys, 128, random);
      const PartPlan value_part = RandomPart(values, 128, random);
      plan.sources.push_back(
          RandomSource(plan, key_part, value_part, OneOf({1, 2, 3, 4}, random), random));
    }
    INFO("trial " << trial);
    RunAndCheck(plan, device, ToleranceOn(device), random);
  }
}

BACKEND_TEST("A source has just the ends of its rows, all but them, or sinks behind its window",
             "[attention]") {
  using enum Format;
  Random random(24);
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t heads = OneOf({1, 2, 8}, random);
    AttentionPlan plan = RandomBatch(heads * OneOf({1, 4}, random), random);
    const PartPlan part{OneOf({kNvfp4Static, kBf16, kFp8, kFp32}, random),
                        OneOf({64, 128}, random)};
    SourcePlan source = RandomSource(plan, part, part, heads, random);
    source.causal = true;
    source.first = OneOf({0, 1, 4, 16, 37}, random);
    source.recent = OneOf({0, 1, 2, 32, 50}, random);
    if (Chance(0.4, random)) source.keep_first = source.first + OneOf({0, 3, 40}, random);
    source.only_ends = trial % 3 != 0 && source.first + source.recent > 0;
    plan.sources = {source};
    if (trial % 3 == 2 && source.only_ends) {
      source.only_ends = false;
      source.keys = source.values = RandomPart(kNvfp4Static, part.dim, random);
      plan.sources.push_back(source);
    }
    INFO("trial " << trial);
    RunAndCheck(plan, device, ToleranceOn(device), random);
  }
}

BACKEND_TEST("Blocks share long ends that have a gap between them", "[attention]") {
  Random random(25);
  const PartPlan part{GENERATE(Format::kNvfp4, Format::kBf16, Format::kFp32), 64};
  for (const int splits : {0, 1, 3}) {
    const SourcePlan source{.lengths = {3000, 1203, 1100},
                            .keys = part,
                            .heads = 4,
                            .first = 500,
                            .recent = 700,
                            .only_ends = true};
    RunAndCheck({.sources = {source}, .queries = {1, 5, 2}, .max_splits = splits}, device,
                ToleranceOn(device), random);
  }
}

BACKEND_TEST("A batch of more tokens than a round attends whole", "[attention]") {
  Random random(17);
  const PartPlan part{GENERATE(Format::kNvfp4, Format::kFp32), 64};
  AttentionPlan plan{.queries = Shape(530, 1), .query_heads = 2, .padding_after = 500};
  plan.queries[1] = 600;
  plan.sources = {{.lengths = Shape(530, 3), .keys = part, .heads = 1, .rows_per_page = 16}};
  plan.sources[0].lengths[1] = 650;
  RunAndCheck(plan, device, ToleranceOn(device), random);
}

// Long enough for pairs of tiles, and for the ring of stages to turn.
BACKEND_TEST("Long sequences attend, with peaks that keep rising", "[attention]") {
  using enum Format;
  Random random(22);
  for (const Format format : {kNvfp4, kNvfp4Refined, kMxfp4, kFp8, kBf16}) {
    for (int trial = 0; trial < (device.is_cuda() ? 6 : 1); ++trial) {
      const PartPlan values{format, 64 << (trial % 3)};
      PartPlan keys = values;
      keys.size = [](int64_t row) { return row % 300 == 299 ? static_cast<float>(row) / 150 : 1; };
      const int64_t queries = 1 + trial / 3 * 2;
      SourcePlan source{{1500, 900}, keys, values, 4, OneOf({16, 64}, random)};
      source.holes = OneOf({0.0, 0.05}, random);
      INFO(Name(format) << " trial " << trial);
      RunAndCheck({.sources = {source},
                   .queries = {queries, queries},
                   .query_heads = 16,
                   .max_splits = OneOf({1, 2}, random)},
                  device, 2 * ToleranceOn(device), random);
    }
  }
}

BACKEND_TEST("A long sequence attends among many short ones", "[attention]") {
  Random random(23);
  const PartPlan part{GENERATE(Format::kNvfp4, Format::kFp32), 64};
  AttentionPlan plan{.queries = Shape(250, 1), .query_heads = 2, .sinks = true};
  plan.sources = {{.lengths = Shape(250, 2), .keys = part, .heads = 1, .rows_per_page = 16}};
  plan.sources[0].lengths[7] = plan.sources[0].lengths[9] = 5000;
  plan.sources[0].values.rotation = 32;
  RunAndCheck(plan, device, ToleranceOn(device), random);
}

BACKEND_TEST("The most heads and the greatest width fit in the workspace", "[attention]") {
  Random random(18);
  const PartPlan part{Format::kFp8, GENERATE(int64_t{256}, kMaxAttentionDim)};
  RunAndCheck({{{.lengths = {5}, .keys = part, .heads = 1}}, {3}, kMaxQueryHeads}, device,
              ToleranceOn(device), random);
}

BACKEND_TEST("Rows of any finite size attend without overflow", "[attention]") {
  using enum Format;
  const Format format = GENERATE(kNvfp4, kNvfp4Refined, kMxfp4, kFp8, kBf16, kFp32);
  Random random(19);
  const auto always = [](float size) { return [size](int64_t) { return size; }; };
  const auto check = [&](const char* what, float query_size, const auto& key_size,
                         const auto& value_size, DType dtype = DType::kFp32, double slack = 1) {
    INFO(Name(format) << ": " << what);
    const SourcePlan source{
        {300, 70}, {.format = format, .size = key_size}, {.format = format, .size = value_size}};
    RunAndCheck({.sources = {source},
                 .queries = {2, 1},
                 .query_heads = 4,
                 .dtype = dtype,
                 .query_size = query_size,
                 .max_splits = 2},
                device, slack * ToleranceOn(device), random);
  };
  check("huge keys and values", 1e-33F, always(1e33F), always(5e37F));
  check("huge queries, and tiny keys and values", 1e6F, always(1e-6F), always(1e-7F));
  check("scores of a billion", 1e4F, always(1e5F), always(1), DType::kBf16);
  check("values that grow by 10^36", 1, always(1),
        [](int64_t row) { return std::pow(10.0F, 0.12F * static_cast<float>(row) - 3); });
  // Scores of 40 carry that many times the error.
  check(
      "huge values under tiny weights", 1, [](int64_t row) { return row % 7 == 0 ? 20.0F : 1; },
      [](int64_t row) { return row % 7 == 0 ? 1 : 1e12F; }, DType::kFp32, 8);
  check("results past fp16's range", 1, always(1), always(1e6F), DType::kFp16);
}

BACKEND_TEST("Static scales at both ends of their range attend without overflow", "[attention]") {
  const Format format = GENERATE(Format::kNvfp4Static, Format::kFp8Static);
  const float scale = GENERATE(1e-30F, 1e30F);
  Random random(20);
  const PartPlan part{
      .format = format, .static_scale = scale, .size = [&](int64_t) { return 100 * scale; }};
  RunAndCheck({.sources = {{{200}, part}}, .queries = {1}, .query_size = 0.01F / scale}, device,
              ToleranceOn(device), random);
}

BACKEND_TEST("Scores past fp32's range still give finite results", "[attention]") {
  Random random(21);
  const PartPlan keys{.format = GENERATE(Format::kNvfp4, Format::kBf16, Format::kFp32),
                      .size = [](int64_t) { return 5e37F; }};
  const AttentionModel model(
      {.sources = {{{200}, keys, {keys.format}}}, .queries = {2}, .query_size = 5e37F}, device,
      random);
  Must(model.Run());
  for (const TensorView& result : {model.out, model.lse}) {
    CHECK(std::ranges::all_of(DownloadFloats(result), [](float x) { return std::isfinite(x); }));
  }
}

}  // namespace
}  // namespace kvcache::test
