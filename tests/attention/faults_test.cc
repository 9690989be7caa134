// Inputs on which other projects' attention went wrong, bad indices, and bad arguments.

#include <cmath>

#include "support/attention_model.h"

namespace kvcache::test {
namespace {

// One for each kernel, and one for each type of the tensor cores.
Format AnyKernelsFormat() { return GENERATE(Format::kNvfp4, Format::kBf16, Format::kFp32); }

AttentionModel Checked(const AttentionPlan& plan, Device device) {
  Random random(1);
  AttentionModel model(plan, device, random);
  Must(model.Run());
  model.Check(ToleranceOn(device));
  return model;
}

BACKEND_TEST("NaN in the rest of the last page is never read", "[attention]") {
  Checked({{{{65}, {AnyKernelsFormat()}}}, {1}}, device);
}

BACKEND_TEST("An empty sequence gives zeros and an LSE of minus infinity", "[attention]") {
  const AttentionModel model = Checked({{{{70, 0, 5}, {AnyKernelsFormat()}}}, {1, 1, 1}}, device);
  CHECK(Download<float>(model.out.Select(0, 1)) == Floats(8UL * 128, 0));
  CHECK(Download<float>(model.lse.Select(0, 1)) == Floats(8, -INFINITY));
}

BACKEND_TEST("Odd groups of query heads attend", "[attention]") {
  const int64_t group = GENERATE(5, 6, 7, 16);
  Checked({{{{100, 30}, {AnyKernelsFormat()}}}, {1, 2}, 2 * group}, device);
}

BACKEND_TEST("A sink counts once, in any number of splits", "[attention]") {
  const SourcePlan source{
      .lengths = {1000}, .keys = {AnyKernelsFormat()}, .heads = 8, .window = 128};
  Checked({.sources = {source}, .queries = {1}, .sinks = true, .max_splits = GENERATE(1, 8)},
          device);
}

BACKEND_TEST("Under a short window, each query of a chunk sees just that many keys",
             "[attention]") {
  const SourcePlan source{.lengths = {264}, .keys = {AnyKernelsFormat()}, .window = 16};
  Checked({{source}, {64}}, device);
  // With equal scores, the denominator counts the keys.
  const AttentionModel flat =
      Checked({.sources = {source}, .queries = {64}, .query_size = 0}, device);
  for (const float lse : Download<float>(flat.lse)) REQUIRE(std::abs(std::exp(lse) - 16) < 1e-4);
}

BACKEND_TEST("A NaN in a query or a row that it sees shows in its result alone", "[attention]") {
  Random random(1);
  const AttentionModel model({{{{90, 70}, {AnyKernelsFormat()}}}, {1, 1}}, device, random);
  const auto nans = [&](int64_t token) {
    Must(model.Run());
    return std::ranges::count_if(Download<float>(model.out.Select(0, token)),
                                 [](float x) { return std::isnan(x); });
  };
  SECTION("in a query") {
    Must(Copy(model.query.Select(0, 0).Select(0, 3).Slice(0, 5, 1),
              Poisoned(DType::kFp32, {1}, device)));
    CHECK(nans(0) == 128);
  }
  SECTION("in the rows after those that were stored") {
    Must(Copy(model.sources[0].lengths, UploadIndices({91, 70}, device, {}, DType::kInt32)));
    CHECK(nans(0) == 8L * 128);
  }
  CHECK(nans(1) == 0);
}

BACKEND_TEST("Attention never reads a page past the end", "[attention]") {
  Random random(1);
  AttentionModel model({.sources = {{{200, 70}, {AnyKernelsFormat()}}},
                        .queries = {1, 2},
                        .index_dtype = DType::kInt64},
                       device, random);
  const int64_t page = GENERATE(int64_t{7}, int64_t{1} << 32);
  model.SetPage(0, 0, 1, page);
  FaultRecord faults = Must(FaultRecord::Create(device));
  absl::Status status = model.Run({.faults = &faults});
  status.Update(faults.Check());
  Refused(status, std::to_string(page), BadIndexCode(device));
  if (device.is_cuda()) {
    model.Check(ToleranceOn(device));
  } else {
    CHECK(Download(model.out) == Bytes(model.out.elements() * 4, 0xFF));
  }
}

BACKEND_TEST("Lengths past the table and offsets out of order are faults", "[attention]") {
  Random random(1);
  AttentionModel model({{{{128, 70}, {AnyKernelsFormat()}}}, {1, 2}}, device, random);
  model.sources[0].page_table = model.sources[0].page_table.Slice(1, 0, 2);
  const auto fault = [&](const std::string& words) {
    FaultRecord faults = Must(FaultRecord::Create(device));
    absl::Status status = model.Run({.faults = &faults});
    status.Update(faults.Check());
    Refused(status, words, BadIndexCode(device));
  };
  for (const int64_t length : {int64_t{129}, int64_t{1} << 40}) {
    const Tensor lengths = UploadIndices({length, 70}, device);
    AttentionSource source = model.sources[0];
    model.sources[0].lengths = lengths;
    fault(std::to_string(length));
    if (device.is_cuda()) {
      CHECK(std::ranges::all_of(Download<float>(model.out),
                                [](float x) { return std::isfinite(x); }));
    }
    model.sources[0] = source;
  }
  for (const Shape& offsets : {Shape{0, 3, 2}, Shape{0, 1, 44}, Shape{-5, 1, 3}}) {
    const Tensor tensor = UploadIndices(offsets, device);
    model.options.offsets = tensor;
    fault(std::to_string(offsets[0] < 0 ? offsets[0] : offsets[2]));
    if (device.is_cuda()) CHECK(Download<float>(model.out) == Floats(model.out.elements(), 0));
  }
}

BACKEND_TEST("An unusable scale or channel in attention is a fault", "[attention]") {
  Random random(1);
  AttentionModel model({{{{70}, {Format::kNvfp4Static}}}, {1}}, device, random);
  const Tensor nan = Poisoned(DType::kFp32, {128}, device);
  DecodeOptions& coding =
      GENERATE(true, false) ? model.sources[0].keys.options : model.sources[0].values.options;
  if (GENERATE(true, false)) {
    coding.scale = nan.view().Slice(0, 0, 1);
  } else {
    coding.channels.offset = nan;
  }
  FaultRecord faults = Must(FaultRecord::Create(device));
  const absl::Status status = model.Run({.faults = &faults});
  if (!device.is_cuda()) return Refused(status, "nan");
  Must(status);
  CHECK(Must(faults.Read()).bad_scales > 0);
  CHECK(std::ranges::all_of(Download<float>(model.out), [](float x) { return std::isfinite(x); }));
}

BACKEND_TEST("Attention takes strided queries, outputs and pages", "[attention]") {
  Random random(1);
  AttentionModel model(
      {{{.lengths = {150, 20}, .keys = {Format::kBf16, 64}, .heads = 4, .rows_per_page = 16}},
       {2, 2}},
      device, random);
  Must(model.Run());
  model.Check(ToleranceOn(device));
  const Floats expected = Download<float>(model.out);

  // Each head's key and value side by side, as vLLM keeps them.
  AttentionSource source = model.sources[0];
  const int64_t rows = source.keys.pages.shape[0] * 16 * 4;
  const Bytes keys = Download(source.keys.pages);
  const Bytes values = Download(source.values.pages);
  Bytes both;
  for (int64_t row = 0; row < 2 * rows; ++row) {
    const auto first = (row % 2 == 0 ? keys : values).begin() + row / 2 * 128;
    both.insert(both.end(), first, first + 128);
  }
  const Tensor joined = Upload(both, DType::kBf16, {rows / 64, 16, 4, 128}, device);
  source.keys.pages = joined.view().Slice(3, 0, 64);
  source.values.pages = joined.view().Slice(3, 64, 64);

  Floats spread;
  for (const float value : Download<float>(model.query)) spread.insert(spread.end(), {NAN, value});
  const Tensor query = UploadFloats(spread, DType::kFp32, {4, 8, 64, 2}, device);
  const Tensor out = Poisoned(DType::kFp32, {8, 4, 65}, device);
  Must(Attend(source, query.view().Select(3, 1), out.view().Transpose(0, 1).Slice(2, 1, 64), {},
              {.workspace = model.options.workspace}));
  const Floats got = Download<float>(out);
  for (int64_t i = 0; i < std::ssize(expected); ++i) {
    REQUIRE(std::abs(got[(i / 64 % 8 * 4 + i / 512) * 65 + 1 + i % 64] - expected[i]) < 1e-4);
  }
  CHECK(std::isnan(got[65]));
}

BACKEND_TEST("Attention names the argument that it refuses", "[attention]") {
  Random random(1);
  const AttentionModel model({{{{70, 9}}}, {2, 1}}, device, random);
  const AttentionModel other({{{{70}, {}, {Format::kNvfp4Static, 64}}}, {3}}, device, random);
  const auto refused = [&](const std::string& words, const auto& change) {
    std::vector<AttentionSource> sources = model.sources;
    AttentionOptions options = model.options;
    change(sources, options);
    Refused(Attend(sources, model.query, model.out, {}, options), words);
  };
  refused("sources: got 0", [](auto& sources, auto&) { sources.clear(); });
  refused("sources: got 5", [](auto& sources, auto&) { sources.resize(5, sources[0]); });
  refused("keys: layout: got none", [](auto& sources, auto&) { sources[0].keys.layout = nullptr; });
  refused("values: scale: got one",
          [](auto& sources, auto&) { sources[0].values.options = {1.0}; });
  refused("values: got 3 pages",
          [&](auto& sources, auto&) { sources[0].values = other.sources[0].values; });
  refused("sources[1]: values: got a width of 64",
          [&](auto& sources, auto&) { sources.push_back(other.sources[0]); });
  refused("lengths: got",
          [&](auto& sources, auto&) { sources[0].lengths = other.sources[0].lengths; });
  refused("window: got 0", [](auto& sources, auto&) { sources[0].window = 0; });
  refused("not causal", [](auto& sources, auto&) {
    sources[0].window = 5;
    sources[0].causal = false;
  });
  refused("cannot share 3 queries", [](auto&, auto& options) { options.offsets.reset(); });
  refused("softmax_scale: got nan", [](auto&, auto& options) { options.softmax_scale = NAN; });
  refused("softcap: got 0", [](auto&, auto& options) { options.softcap = 0; });
  refused("max_splits: got -1", [](auto&, auto& options) { options.max_splits = -1; });
  refused("sink_logits: got", [&](auto&, auto& options) { options.sink_logits = other.lse; });
  refused("tree_mask: got", [](auto&, auto& options) { options.tree_mask = options.offsets; });
  refused("lse: got", [&](auto&, auto& options) { options.lse = other.out; });
  refused("overlaps", [&](auto&, auto& options) { options.lse = model.query.Select(2, 0); });
  refused("workspace: got", [&](auto&, auto& options) { options.workspace = other.out; });
  if (device.is_cuda()) {
    refused("workspace: got none", [](auto&, auto& options) { options.workspace.reset(); });
  }
  const AttentionOptions& options = model.options;
  Refused(Attend(model.sources, model.query.Slice(1, 0, 3), model.out, {}, options),
          "multiple of the keys' 2 heads");
  Refused(Attend(model.sources, model.query.Select(1, 0), model.out, {}, options), "query: got");
  Refused(Attend(model.sources, model.query, other.out, {}, options), "out: got");
  Refused(Attend(model.sources, model.query, model.query, {}, options), "overlaps query");
  const PageLayout wide = Must(PageLayout::Create({Format::kFp8, 2 * kMaxAttentionDim}));
  refused("dim: got 2048", [&](auto& sources, auto&) { sources[0].keys.layout = &wide; });
}

BACKEND_TEST("A batch with no tokens, no sequences or no pages attends", "[attention]") {
  Random random(1);
  AttentionModel model(
      {.sources = {{{0}, {AnyKernelsFormat()}}}, .queries = {0}, .padding_after = 2}, device,
      random);
  AttentionSource& source = model.sources[0];
  Must(Attend(source, model.query.Slice(0, 0, 0), model.out.Slice(0, 0, 0), {},
              {.workspace = model.options.workspace}));
  source.keys.pages = source.keys.pages.Slice(0, 0, 0);
  source.values.pages = source.values.pages.Slice(0, 0, 0);
  source.page_table = source.page_table.Slice(0, 0, 0);
  source.lengths = source.lengths.Slice(0, 0, 0);
  model.options.offsets = model.options.offsets.value_or(TensorView()).Slice(0, 0, 1);
  Must(model.Run());
  model.Check(0);
}

}  // namespace
}  // namespace kvcache::test
