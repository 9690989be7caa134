// Faults that other KV caches shipped, and the contracts for bad slots and non-finite input.

#include <cmath>
#include <numeric>

#include "support/model_pages.h"

namespace kvcache::test {
namespace {

using enum Format;

BACKEND_TEST("Offsets past 32 bits: pages 2,142 and 2,143 of a 1,002,240-byte stride", "[faults]") {
  constexpr int64_t kStride = 1002240;
  const PageLayout layout = Must(PageLayout::Create({kFp8, 128}));
  const Tensor memory =
      Must(Tensor::Empty(DType::kUint8, {4290, kStride}, device));  // Barely touched.
  const TensorView pages = memory.view().Slice(1, 0, layout.page_bytes());
  Must(ClearPages(layout, pages, UploadIndices({2142, 2143, 4288}, device)));
  Random random(1);
  const Floats values = Normal(256, random);
  const Tensor rows = UploadFloats(values, DType::kFp32, {2, 128}, device);
  Must(Store(layout, pages,
             UploadIndices({int64_t{2142} * 64, int64_t{2143} * 64}, device, {}, DType::kInt32),
             rows));
  const ReferenceRows expected = Encode(kFp8, values, 128);
  const Bytes& codes = expected.planes[PlaneKind::kCodes];
  CHECK(Download(pages.Select(0, 2143).Slice(0, 0, 128)) ==
        Bytes(codes.begin() + 128, codes.end()));

  Must(CopyPages(layout, pages, UploadIndices({4288}, device), pages,
                 UploadIndices({2143}, device)));
  for (const int64_t page : {2143, 4288}) {
    Must(Dequantize(layout, pages, UploadIndices({int64_t{2142} * 64, page * 64}, device), rows));
    CHECK(Difference(DownloadFloats(rows), expected.decoded) == "");
  }
}

BACKEND_TEST("Padding slots: a store to [5, -1, -1] changes only row 5", "[faults]") {
  Random random(2);
  ModelPages model({kFp8, 128}, 2, device);
  model.Fill({5, -1, -1}, random);
  CHECK(model.Difference() == "");
  model.CheckRead(UploadIndices({-1, 5}, device).view(), {-1, 5});
}

BACKEND_TEST("Recycled pages: a new owner sees zeros", "[faults]") {
  const Format format = GENERATE(from_range(kFormats)).format;
  const LayoutSpec spec{format, DimFor(format, 128)};
  Cache cache = Must(
      Cache::Create({.groups = {{spec, spec, 2, 1}}, .device = device, .max_batch_tokens = 64}));
  const SequenceId first = Must(cache.AddSequence());
  Must(cache.Commit(Must(cache.Reserve({{first, 64}})).step));
  const Site site{1, Part::kValues};
  const TensorView pages = Must(cache.LayerAt(site)).pages;
  Must(Copy(pages, Poisoned(DType::kUint8, {pages.elements()}, device)));
  Must(cache.Release(first));

  const Batch batch = Must(cache.Reserve({{Must(cache.AddSequence()), 1}}));
  const Floats ones(spec.dim, 1);
  const Scale scale = ScaleFor(format, 1);
  Must(cache.Store(site, batch.slots(), UploadFloats(ones, DType::kBf16, {1, spec.dim}, device), {},
                   {scale}));
  const Tensor out = Poisoned(DType::kFp32, {1, 64, spec.dim}, device);
  Must(cache.Dequantize(site, PaddedSequences{batch.page_table(), UploadIndices({64}, device), 64},
                        out, {}, {scale}));
  Floats expected = Encode(format, ones, spec.dim).decoded;
  expected.resize(64 * spec.dim);
  CHECK(Difference(DownloadFloats(out), expected) == "");
}

// The CPU refuses a bad read. A GPU gives zeros for `slots` of -1, and records each bad index.
void CheckBadRead(const ModelPages& model, const Selection& selection, const Shape& slots,
                  int64_t bad, const std::string& refusal) {
  const Device device = model.pages.view().device;
  if (device.is_cuda()) {
    FaultRecord faults = Must(FaultRecord::Create(device));
    model.CheckRead(selection, slots, {.faults = &faults});
    CHECK(Must(faults.Read()).bad_indices == 2);  // Once for each of the two reads.
    CHECK(Must(faults.Read()).last_bad_index == bad);
    return;
  }
  const Tensor out = Poisoned(DType::kFp32, model.RowShape(ShapeOf(selection)), device);
  const absl::Status status = Dequantize(model.layout, model.pages, selection, out);
  CHECK(absl::IsOutOfRange(status));
  Refused(status, refusal, Code::kOutOfRange);
  CHECK(Download(out) == Bytes(4 * out.view().elements(), 0xFF));
}

BACKEND_TEST("Reading past a table: token 128 of two pages", "[faults]") {
  Random random(3);
  ModelPages model({kFp8, 128, 2}, 3, device);
  model.Fill(Permutation(192, random), random);
  // The entry after the table's end is a valid page, so a stray read would return rows.
  const Tensor wider = UploadIndices({0, 1, 2}, device, {1, 3});
  const TensorView table = wider.view().Slice(1, 0, 2);
  const Tensor positions = UploadIndices({127, 128}, device, {1, 2});
  Shape slots(128);
  std::iota(slots.begin(), slots.end(), 0);
  slots.push_back(-1);
  CheckBadRead(model, Positions{table, positions}, {127, -1}, 128, "position 128");
  CheckBadRead(model, Positions{wider, positions, UploadIndices({128}, device)}, {127, -1}, 128,
               "position 128");
  CheckBadRead(model, PaddedSequences{table, UploadIndices({129}, device), 129}, slots, 128,
               "position 128");
  CheckBadRead(model, PackedSequences{table, UploadIndices({0, 129}, device), 129}, slots, 128,
               "position 128");
  CheckBadRead(model, Positions{UploadIndices({0, 1, 3}, device, {1, 3}), positions}, {127, -1}, 3,
               "got page 3");
  const int64_t huge = (int64_t{1} << 32) + 1;
  CheckBadRead(model, UploadIndices({0, huge}, device).view(), {0, -1}, huge,
               "slots: got 4294967297 at index 1");
}

BACKEND_TEST("Reader and writer agree on mla_fp8 scales", "[faults]") {
  const ModelPages model({kMlaFp8}, 1, device);
  Floats values(576);
  values[7] = 300;
  Must(Store(model.layout, model.pages, UploadIndices({0}, device),
             UploadFloats(values, DType::kBf16, {1, 576}, device)));
  CHECK(Download<float>(model.pages)[128] == 1);
  CHECK(Download<float>(model.pages)[129] == 0x1p-13F);
}

BACKEND_TEST("Scale lost in a cast: 1e-50, 1e300, 0 and NaN are refused", "[faults]") {
  const Format format = GENERATE(kFp8Static, kNvfp4Static);
  const ModelPages model({format, 64}, 1, device);
  const Tensor slot = UploadIndices({0}, device);
  const Tensor rows = UploadFloats(Floats(64, 1), DType::kFp32, {1, 64}, device);
  Refused(Store(model.layout, model.pages, slot, rows), "scale: got none");
  for (const double scale : {1e-50, 1e300, 0.0, -1.0, double{NAN}}) {
    Refused(Store(model.layout, model.pages, slot, rows, {}, {scale}),
            "needs a number from 1e-30 to 1e30");
    Refused(Dequantize(model.layout, model.pages, slot, rows, {}, {scale}),
            "needs a number from 1e-30 to 1e30");
  }
  CHECK(model.Difference() == "");

  const Tensor bad = UploadFloats({GENERATE(0.0F, NAN, INFINITY)}, DType::kFp32, {1}, device);
  FaultRecord faults = Must(FaultRecord::Create(device));
  const absl::Status status =
      Store(model.layout, model.pages, slot, rows, {.faults = &faults}, {bad});
  if (!device.is_cuda()) return Refused(status, "scale: got");
  Must(Dequantize(model.layout, model.pages, slot, rows, {.faults = &faults}, {bad}));
  CHECK(Must(faults.Read()).bad_scales == 2);
  CHECK(DownloadFloats(rows) == Floats(64));
  CHECK(Download(model.pages)[0] == 0);
}

BACKEND_TEST("A slot past the end never touches memory", "[faults]") {
  Random random(4);
  ModelPages keys({kFp8, 64, 2}, 2, device);
  ModelPages values({GENERATE(kFp8, kBf16), 64, 2}, 2, device);
  const Floats numbers = Normal(int64_t{3} * 128, random);
  const Tensor rows = UploadFloats(numbers, DType::kFp32, {3, 2, 64}, device);
  FaultRecord faults = Must(FaultRecord::Create(device));
  const Launch launch{.faults = &faults};
  // The calls see one page, and the second stands guard.
  const TensorView first = keys.pages.view().Slice(0, 0, 1);
  const absl::Status stored =
      StoreKv({keys.layout, first, rows}, {values.layout, values.pages.view().Slice(0, 0, 1), rows},
              UploadIndices({3, 64, int64_t{1} << 32}, device), launch);
  const absl::Status cleared = ClearPages(keys.layout, first, UploadIndices({1}, device), launch);
  const absl::Status moved =
      StoreQuantized(keys.layout, first, UploadIndices({64}, device),
                     PoisonedPlanes({kFp8}, {1, 2, 64}, device).planes(), launch);
  if (device.is_cuda()) {
    keys.Expect({3}, numbers);
    values.Expect({3}, numbers);
    Refused(faults.Check(), "indices past the end (one was 64): 4", Code::kDataLoss);
    Must(faults.Reset());
  } else {
    Refused(stored, "slots: got 64 at index 1, needs one under 64", Code::kOutOfRange);
    Refused(cleared, "page_ids: got 1", Code::kOutOfRange);
    Refused(moved, "slots: got 64", Code::kOutOfRange);
  }
  Must(faults.Check());
  CHECK(keys.Difference() == "");
  CHECK(values.Difference() == "");
}

BACKEND_TEST("The checking mode finds duplicate slots", "[faults]") {
  const PageLayout layout = Must(PageLayout::Create({kFp8Static, 16}));
  const Tensor pages = Must(Tensor::Zeros(DType::kUint8, {5000, layout.page_bytes()}, device));
  const Tensor rows = Must(Tensor::Zeros(DType::kBf16, {4, 16}, device));
  FaultRecord faults = Must(FaultRecord::Create(device));
  const auto store = [&](const Shape& slots) {
    absl::Status status = Store(layout, pages, UploadIndices(slots, device), rows,
                                {.faults = &faults, .check_duplicates = true}, {1.0});
    status.Update(faults.Check());
    return status;
  };
  Must(store({1, -1, -1, 262145}));
  Refused(store({300000, 1, 300000, 2}),
          device.is_cuda() ? "duplicate slots: 1" : "got 300000 more than once",
          device.is_cuda() ? Code::kDataLoss : Code::kInvalidArgument);
}

BACKEND_TEST("Non-finite rows are zeros and counted, unless they are padding", "[faults]") {
  ModelPages model({kFp8, 128}, 1, device);
  Floats values(int64_t{3} * 128, 1);
  values[5] = NAN;
  values[130] = -INFINITY;
  FaultRecord faults = Must(FaultRecord::Create(device));
  Must(Store(model.layout, model.pages, UploadIndices({0, -1, 2}, device),
             UploadFloats(values, DType::kBf16, {3, 128}, device), {.faults = &faults}));
  model.Expect({0, -1, 2}, values);
  CHECK(model.Decoded({0}) == Floats(128));
  CHECK(model.Difference() == "");
  CHECK(Must(faults.Read()).non_finite_values == 128);
}

}  // namespace
}  // namespace kvcache::test
