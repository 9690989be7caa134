// Widths that are no multiple of 16. store_test.cc has them in its random layouts too.

#include <cmath>

#include "support/model_pages.h"

namespace kvcache::test {
namespace {

using enum Format;

BACKEND_TEST("Rows of any width match the reference, paged and dense", "[any_width]") {
  const Format format = GENERATE(kFp8, kFp8Pow2, kFp8Static, kBf16, kFp16, kFp32);
  const int64_t dim = GENERATE(1, 8, 46, 72, 100, 4099);
  CAPTURE(Name(format), dim);
  Random random(dim);
  ModelPages model({format, dim, 3, 5}, 2, device);
  const Shape slots{9, 0, -1, 4, 5};
  const Floats values = model.Fill(slots, random);
  CHECK(model.Difference() == "");
  model.CheckRead(UploadIndices(slots, device).view(), slots);

  const Tensor rows = UploadFloats(values, DType::kFp32, model.RowShape({5}), device);
  const QuantizedTensor dense = PoisonedPlanes({format}, model.RowShape({5}), device);
  Must(Quantize(rows, dense, {}, {model.scale()}));
  const ReferenceRows expected = Encode(format, values, dim, {ModelPages::kScale});
  CHECK(Difference(DownloadPlane(dense.planes(), PlaneKind::kCodes),
                   expected.planes[PlaneKind::kCodes]) == "");
  Must(Dequantize(dense, rows, {}, {model.scale()}));
  CHECK(Difference(DownloadFloats(rows), expected.decoded) == "");
}

BACKEND_TEST("Typed pages of any width need no alignment", "[any_width]") {
  // Each row starts at an odd byte, between bytes that are not the pages'.
  Bytes expected(size_t{2} * 4 * 3 * 92, 0xFF);
  const Tensor both = Upload(expected, DType::kUint8, {2, 4, 3, 92}, device);
  const TensorView pages = both.view().Slice(3, 47, 44);
  const PageLayout layout = Must(PageLayout::Create({kFp8Static, 44, 3, 4}));
  Random random(1);
  const Floats values = Normal(int64_t{3} * 44, random);
  const Tensor slot = UploadIndices({6}, device);
  Must(Store(layout, pages, slot, UploadFloats(values, DType::kFp32, {1, 3, 44}, device), {},
             {1.0}));
  const Bytes codes = Encode(kFp8Static, values, 44).planes[PlaneKind::kCodes];
  for (size_t i = 0; i < codes.size(); ++i) expected[(18 + i / 44) * 92 + 47 + i % 44] = codes[i];
  CHECK(Difference(Download(both), expected) == "");

  const QuantizedTensor gathered = PoisonedPlanes({kFp8Static}, {1, 3, 44}, device);
  Must(Gather(layout, pages, slot, gathered.planes()));
  CHECK(DownloadPlane(gathered.planes(), PlaneKind::kCodes) == codes);
}

BACKEND_TEST("A short chunk's padding is no part of a fault's count", "[any_width]") {
  const ModelPages model({kFp8Static, 46}, 1, device);
  Floats values(92, 1);
  values[45] = NAN;
  values[91] = 900;
  FaultRecord faults = Must(FaultRecord::Create(device));
  const Tensor rows = UploadFloats(values, DType::kFp32, {2, 46}, device);
  const Tensor slots = UploadIndices({0, 1}, device);
  Must(Store(model.layout, model.pages, slots, rows, {.faults = &faults}, {1.0}));
  CHECK(Must(faults.Read()).non_finite_values == 46);
  CHECK(Must(faults.Read()).clipped_values == 1);
  Must(Dequantize(model.layout, model.pages, slots, rows, {}, {1.0}));
  std::fill_n(values.begin(), 46, 0);
  values[91] = 448;
  CHECK(Difference(DownloadFloats(rows), values) == "");
}

TEST_CASE("What needs whole chunks refuses other widths", "[any_width]") {
  const ModelPages model({kFp8, 72}, 1, {});
  const Tensor slot = UploadIndices({0}, {});
  const Tensor rows = Must(Tensor::Zeros(DType::kFp32, {1, 1, 72}));
  const TensorView row = rows.view().Select(0, 0);
  const auto store = [&](const EncodeOptions& options) {
    return Store(model.layout, model.pages, slot, rows, {}, options);
  };
  const std::string why = ": got rows of 72, needs a width that is a multiple of 16";
  Refused(store({.rotation = {16}}), "rotation" + why);
  Refused(store({.norm = RmsNorm{row.Select(0, 0)}}), "norm_weight" + why);
  Refused(store({.rope = Rope{row.Slice(1, 0, 8), row.Slice(1, 0, 8), slot}}), "rope" + why);
  Refused(store({.channels = {.offset = row}}), "channel_offset" + why);
  const Tensor out = Poisoned(DType::kFp32, {1, 1, 72}, {});
  Refused(Dequantize(model.layout, model.pages, slot, out, {}, {.channels = {.scale = row}}),
          "channel_scale" + why);
  const AttentionPages pages{&model.layout, model.pages};
  Refused(Attend({pages, pages, UploadIndices({0}, {}, {1, 1}), slot}, rows, out),
          "keys: layout" + why);
  Refused(Compress(row, row, {1}, out.view().Select(0, 0)), "dim" + why);
  Refused(StateLayoutOf({4}, 72, DType::kFp32), "dim" + why);
  CHECK(model.Difference() == "");
}

}  // namespace
}  // namespace kvcache::test
