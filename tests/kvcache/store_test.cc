#include <cmath>

#include "support/model_pages.h"

namespace kvcache::test {
namespace {

using enum Format;

Shape SomeSlots(int64_t count, int64_t limit, Random& random) {
  Shape slots = Permutation(limit, random);
  slots.resize(count);
  return slots;
}

BACKEND_TEST("Stores to permuted slots round-trip, and leave every other byte alone", "[store]") {
  const int64_t tokens = GENERATE(1, 32, 64, 128, 257, 512);
  Random random(tokens);
  ModelPages model({GENERATE(kFp8, kFp8Pow2), 128}, tokens / 64 + 2, device);
  const Shape slots = SomeSlots(tokens, model.slot_count(), random);
  const Floats values = model.Fill(slots, random);
  CHECK(model.Difference() == "");
  const Tensor out = Poisoned(DType::kBf16, {tokens, 128}, device);
  Must(Dequantize(model.layout, model.pages, UploadIndices(slots, device), out));
  CHECK(std::ranges::equal(DownloadFloats(out), values, [](float got, float stored) {
    return std::abs(got - stored) <= 0.05F + 0.15F * std::abs(stored);
  }));
}

BACKEND_TEST("A zero row has scale 1e-4 / 448 and zero codes", "[store]") {
  const ModelPages model({kFp8, 128}, 1, device);
  Must(Store(model.layout, model.pages, UploadIndices({0}, device),
             Must(Tensor::Zeros(DType::kBf16, {1, 128}, device))));
  const Bytes bytes = Download(model.pages);
  CHECK(Bytes(bytes.begin(), bytes.begin() + 128) == Bytes(128));
  CHECK(Download<float>(model.pages)[8192 / 4] == 1e-4F / 448);
}

BACKEND_TEST("Random layouts, dtypes, strides and slots match the reference", "[store]") {
  const Format format = GENERATE(from_range(kFormats)).format;
  const int seed = GENERATE(range(0, 10));
  Random random(100 * static_cast<int>(format) + seed);
  const int64_t width = seed >= 8 && InfoOf(format).traits.block_size == 0
                            ? Between(1, 200, random)
                            : OneOf({16, 48, 64, 128, 160, 256, 512, 576}, random);
  const LayoutSpec spec{format, DimFor(format, format == kMxfp4 && width % 32 != 0 ? 96 : width),
                        OneOf({1, 2, 3}, random), OneOf({1, 2, 7, 16, 64}, random),
                        OneOf({HeadOrder::kNhd, HeadOrder::kHnd}, random)};
  const DType dtype = OneOf({DType::kBf16, DType::kFp16, DType::kFp32}, random);
  CAPTURE(Name(format), seed, spec.dim, spec.heads, spec.rows_per_page, Name(dtype));
  const Shape tokens{Between(1, 3, random), Between(1, 13, random)};
  const int64_t count = tokens[0] * tokens[1];
  ModelPages model(spec, count / spec.rows_per_page + 2, device);
  Shape slots = SomeSlots(count, model.slot_count(), random);
  slots[count / 2] = OneOf<int64_t>({-1, INT32_MIN, slots[count / 2]}, random);
  const Tensor indices =
      UploadIndices(slots, device, tokens, OneOf({DType::kInt32, DType::kInt64}, random));

  // The rows are a slice of a wider tensor with the heads before the tokens, as from a model. An
  // odd start misaligns them, and a step of 2 spreads their values.
  const int64_t start = OneOf({0, 8, 1}, random);
  const int64_t step = OneOf({1, 1, 1, 2}, random);
  const Shape wide{tokens[0], spec.heads, tokens[1], 8 + step * spec.dim};
  const auto rows_of = [&](const TensorView& tensor) {
    TensorView rows = tensor.Transpose(1, 2).Slice(3, start, spec.dim);
    rows.strides[3] = step;
    return rows;
  };
  const auto index_of = [&](int64_t i) {
    const int64_t token = i / model.token_values();
    const int64_t head = i / spec.dim % spec.heads;
    return ((token / tokens[1] * spec.heads + head) * tokens[1] + token % tokens[1]) * wide[3] +
           start + i % spec.dim * step;
  };
  const Floats values = RoundedTo(dtype, Normal(count * model.token_values(), random));
  Floats spread(count * spec.heads * wide[3], NAN);
  for (int64_t i = 0; i < std::ssize(values); ++i) spread[index_of(i)] = values[i];
  const Tensor source = UploadFloats(spread, dtype, wide, device);
  Must(Store(model.layout, model.pages, indices, rows_of(source), {}, {model.scale()}));
  model.Expect(slots, values);
  CHECK(model.Difference() == "");
  model.CheckRead(indices.view(), slots);

  const Floats decoded = RoundedTo(dtype, model.Decoded(slots));
  for (int64_t i = 0; i < std::ssize(values); ++i) spread[index_of(i)] = decoded[i];
  Must(Dequantize(model.layout, model.pages, indices, rows_of(source), {}, {model.scale()}));
  CHECK(Difference(DownloadFloats(source), spread) == "");

  ModelPages copy(spec, model.pages.view().shape[0], device);
  const QuantizedTensor gathered = PoisonedPlanes({format}, model.RowShape(tokens), device);
  Must(Gather(model.layout, model.pages, indices, gathered.planes()));
  Must(StoreQuantized(copy.layout, copy.pages, indices, gathered.planes()));
  copy.Expect(slots, values);
  CHECK(copy.Difference() == "");
}

BACKEND_TEST("Keys and values are stored together", "[store]") {
  const auto [key_spec, value_spec] = GENERATE(table<LayoutSpec, LayoutSpec>({
      {{kFp8, 128, 2}, {kFp8, 128, 2}},
      {{kFp8, 192, 2}, {kFp8, 64, 5}},
      {{kNvfp4, 48, 2}, {kNvfp4, 1024, 1}},
      {{kFp8, 8192}, {kFp8, 64}},
      {{kFp8, 72, 2}, {kFp8, 46, 13}},
      {{kBf16, 16}, {kBf16, 8}},
      {{kFp8Static, 64, 3}, {kNvfp4Static, 64, 3}},
  }));
  Random random(1);
  ModelPages keys(key_spec, 2, device);
  ModelPages values(value_spec, 2, device);
  const Shape slots = SomeSlots(45, 128, random);
  const auto rows_for = [&](ModelPages& model, DType dtype) {
    const Floats numbers = RoundedTo(dtype, Normal(45 * model.token_values(), random));
    model.Expect(slots, numbers);
    return UploadFloats(numbers, dtype, model.RowShape({45}), device);
  };
  Must(StoreKv({keys.layout, keys.pages, rows_for(keys, DType::kBf16), {keys.scale()}},
               {values.layout, values.pages, rows_for(values, DType::kFp32), {values.scale()}},
               UploadIndices(slots, device)));
  CHECK(keys.Difference() == "");
  CHECK(values.Difference() == "");
}

BACKEND_TEST("A static scale can be given for each head", "[store]") {
  const Format format = GENERATE(kFp8Static, kNvfp4Static);
  const ModelPages model({format, 64, 2}, 1, device);
  Random random(2);
  const Floats values = Normal(128, random);
  const Tensor scales = UploadFloats({0.01F, 0.3F}, DType::kFp32, {2}, device);
  const Tensor rows = UploadFloats(values, DType::kFp32, {1, 2, 64}, device);
  const Tensor slot = UploadIndices({9}, device);
  Must(Store(model.layout, model.pages, slot, rows, {}, {scales}));
  Must(Dequantize(model.layout, model.pages, slot, rows, {}, {scales}));
  Floats expected = Encode(format, std::span(values).first(64), 64, {0.01F}).decoded;
  std::ranges::copy(Encode(format, std::span(values).last(64), 64, {0.3F}).decoded,
                    std::back_inserter(expected));
  CHECK(Difference(DownloadFloats(rows), expected) == "");
}

BACKEND_TEST("Pages can be a typed tensor with the caller's strides", "[store]") {
  // Keys and values side by side in each row, with heads before rows.
  const Tensor both = Must(Tensor::Zeros(DType::kBf16, {2, 3, 4, 32}, device));
  const TensorView value_pages = both.view().Transpose(1, 2).Slice(3, 16, 16);
  Random random(3);
  const Floats values = RoundedTo(DType::kBf16, Normal(48, random));
  Must(Store(Must(PageLayout::Create({kBf16, 16, 3, 4})), value_pages, UploadIndices({6}, device),
             UploadFloats(values, DType::kBf16, {1, 3, 16}, device)));
  Floats expected(both.view().elements());
  for (int64_t i = 0; i < 48; ++i) expected[((3 + i / 16) * 4 + 2) * 32 + 16 + i % 16] = values[i];
  CHECK(Difference(DownloadFloats(both), expected) == "");
}

BACKEND_TEST("A paged store takes the options of a dense quantize", "[store]") {
  Random random(4);
  const ModelPages model({kNvfp4, 128, 2}, 1, device);
  const Tensor rows =
      UploadFloats(Normal(int64_t{3} * 256, random), DType::kBf16, {3, 2, 128}, device);
  const Tensor slots = UploadIndices({7, 0, 63}, device);
  const Tensor masks = Poisoned(DType::kUint8, {2, 3, 2, 16}, device);
  EncodeOptions options{
      .search = ScaleSearch::kQuick, .rotation = {64}, .clip_mask = masks.view().Select(0, 0)};
  Must(Store(model.layout, model.pages, slots, rows, {}, options));
  const QuantizedTensor dense = PoisonedPlanes({kNvfp4}, {3, 2, 128}, device);
  options.clip_mask = masks.view().Select(0, 1);
  Must(Quantize(rows, dense, {}, options));
  CHECK(Download(masks.view().Select(0, 0)) == Download(masks.view().Select(0, 1)));
  const Tensor out = Poisoned(DType::kBf16, {3, 2, 128}, device);
  Must(Dequantize(model.layout, model.pages, slots, out, {}, {.rotation = {64}}));
  Must(Dequantize(dense, rows, {}, {.rotation = {64}}));
  CHECK(Difference(Download(out), Download(rows)) == "");
}

BACKEND_TEST("An empty batch succeeds", "[store]") {
  const ModelPages model({kFp8, 128}, 1, device);
  const TensorView slots(nullptr, DType::kInt32, {0}, device);
  Must(
      Store(model.layout, model.pages, slots, TensorView(nullptr, DType::kBf16, {0, 128}, device)));
  Must(ClearPages(model.layout, model.pages, slots));
  model.CheckRead(slots, {});
  CHECK(model.Difference() == "");
}

BACKEND_TEST("Pages of every layer are copied and cleared", "[store]") {
  const PageLayout layout = Must(PageLayout::Create({kFp8, GENERATE(16, 128, 1024)}));
  const int64_t size = layout.page_bytes();
  Random random(5);
  Bytes expected(10 * size);
  std::ranges::generate(expected, [&] { return random(); });
  const Tensor pages = Upload(expected, DType::kUint8, {2, 5, size}, device);
  Must(CopyPages(layout, pages, UploadIndices({4, -1, 2}, device), pages,
                 UploadIndices({0, 1, -1}, device, {}, DType::kInt32)));
  Must(ClearPages(layout, pages.view().Select(0, 1), UploadIndices({1, -1}, device)));
  for (const int64_t first : {0, 5}) {
    std::copy_n(&expected[first * size], size, &expected[(first + 4) * size]);
  }
  std::fill_n(&expected[6 * size], size, 0);
  CHECK(Difference(Download(pages), expected) == "");
}

TEST_CASE("A store says what is wrong with its arguments, and changes nothing", "[store]") {
  const ModelPages model({kFp8, 128}, 2, {});
  const TensorView& pages = model.pages;
  const Tensor slots = UploadIndices({0, 1}, {});
  const Tensor rows = Must(Tensor::Zeros(DType::kBf16, {2, 128}));
  const auto store = [&](const TensorView& p, const TensorView& s, const TensorView& r) {
    return Store(model.layout, p, s, r);
  };
  Refused(store(pages.Slice(1, 0, 8192), slots, rows),
          "pages: got uint8[2, 8192], needs uint8[num_pages, 8448]");
  Refused(store({model.pages.data<char>() + 4, DType::kUint8, {1, 8448}}, slots, rows),
          "misaligned pointer");
  Refused(store(pages, rows, rows), "slots: got bfloat16, needs int32 or int64");
  Refused(store(pages, slots, slots), "rows: got int64, needs bfloat16, float16 or float32");
  Refused(store(pages, slots, rows.view().Slice(1, 0, 64)),
          "rows: got bfloat16[2, 64], needs shape [2, 128]");
  Refused(store(pages, slots, {nullptr, DType::kBf16, {2, 128}}), "rows: got a null pointer");
  Refused(store(pages, slots, {rows.data<char>() + 1, DType::kBf16, {2, 128}}),
          "rows: got a misaligned pointer");
  Refused(store(pages, slots, {rows.data<char>(), DType::kBf16, {2, 128}, Device::Cuda()}),
          "on cuda:0, needs one on cpu");
  Refused(store(pages, {slots.data<char>(), DType::kInt64, {1, 1, 1, 1, 1, 1, 1, 1, 2}}, rows),
          "9 axes");
  Refused(store(pages, {slots.data<char>(), DType::kInt64, {-2}}, rows), "sizes from 0 up");
  Refused(Store(model.layout, pages, slots, rows, {}, {1.0}), "scale: got one, but fp8 takes none");
  Refused(StoreKv({model.layout, pages, rows}, {model.layout, pages, slots}, slots),
          "values: got int64");
  Refused(CopyPages(model.layout, pages, slots, pages, slots.view().Slice(0, 0, 1)),
          "from_ids: got int64[1]");
  TensorView overlapping = pages;
  overlapping.strides[0] = 16;
  Refused(store(overlapping, slots, rows), "at least 8448");
  TensorView broadcast = rows;
  broadcast.strides[0] = 0;
  Refused(Dequantize(model.layout, pages, slots, broadcast), "not broadcast");
  CHECK(model.Difference() == "");
}

}  // namespace
}  // namespace kvcache::test
