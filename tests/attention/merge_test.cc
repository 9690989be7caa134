#include <cmath>

#include "support/attention_model.h"

namespace kvcache::test {
namespace {

BACKEND_TEST("Sources attended apart merge into their one softmax", "[attention]") {
  Random random(1);
  const PartPlan part{Format::kFp8, GENERATE(48, 128)};
  const SourcePlan prefix{.lengths = {130, 0, 0}, .keys = part, .causal = false};
  const AttentionModel model({.sources = {prefix, {{20, 9, 0}, part}, {{3, 70, 0}, part}},
                              .queries = {3, 1, 1},
                              .padding_after = 1,
                              .sinks = GENERATE(false, true)},
                             device, random);
  std::vector<Tensor> tensors;
  std::vector<PartialAttention> parts;
  AttentionOptions options = model.options;
  for (const AttentionSource& source : model.sources) {
    const TensorView out = tensors.emplace_back(Poisoned(DType::kFp32, {6, 8, part.dim}, device));
    const TensorView lse = tensors.emplace_back(Poisoned(DType::kFp32, {8, 6}, device));
    options.lse = lse.Transpose(0, 1);
    Must(Attend(source, model.query, out, {}, options));
    options.sink_logits.reset();
    parts.push_back({out, lse.Transpose(0, 1)});
  }
  // Other kernels leave anything in the output of a query that saw nothing.
  Must(Copy(parts[1].out.Select(0, 4), Poisoned(DType::kFp32, {8, part.dim}, device)));
  Must(MergeAttention(parts, model.out, {}, model.lse));
  model.Check(ToleranceOn(device));

  Refused(MergeAttention({}, model.out), "parts: got 0");
  Refused(MergeAttention(parts, parts[0].out), "out: got memory that overlaps parts");
  Refused(MergeAttention(parts, model.lse), "out: got");
  parts[2].lse = model.out;
  Refused(MergeAttention(parts, model.out), "parts[2]: lse: got");
  parts[0].out = parts[0].out.Slice(2, 0, 8);
  Refused(MergeAttention(parts, model.out), "a multiple of 16");
}

BACKEND_TEST("A merge of the largest values and LSEs stays finite", "[attention]") {
  const Tensor rows = UploadFloats(Floats(16, 3e38F), DType::kFp32, {1, 1, 16}, device);
  const Tensor lse = UploadFloats({3e38F}, DType::kFp32, {1, 1}, device);
  const Tensor out = Poisoned(DType::kFp32, {1, 1, 16}, device);
  Must(MergeAttention(std::vector<PartialAttention>(kMaxAttentionParts, {rows, lse}), out));
  for (const float value : Download<float>(out)) REQUIRE(std::abs(value / 3e38F - 1) < 1e-6);
}

}  // namespace
}  // namespace kvcache::test
