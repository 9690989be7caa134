#include <cmath>

#include "kvcache/c_api.h"
#include "support/model_pages.h"

namespace kvcache::test {
namespace {

// Random offsets and scales of [heads, dim], and what they do to rows of [tokens, heads, dim].
struct Tables {
  Floats offsets;
  Floats scales;
  Tensor offset;
  Tensor scale;

  Tables(const Shape& shape, Random& random, Device device) {
    const int64_t count = shape.size() == 1 ? shape[0] : shape[0] * shape[1];
    offsets = Normal(count, random, 3);
    scales = Normal(count, random);
    for (float& value : scales) value = std::exp(value);
    offset = UploadFloats(offsets, DType::kFp32, shape, device);
    scale = UploadFloats(scales, DType::kFp32, shape, device);
  }

  Channels channels() const { return {offset, scale}; }

  Floats Applied(Floats x) const {
    for (size_t i = 0; i < x.size(); ++i) {
      x[i] = (x[i] - offsets[i % offsets.size()]) / scales[i % scales.size()];
    }
    return x;
  }

  Floats Undone(Floats y) const {
    for (size_t i = 0; i < y.size(); ++i) {
      y[i] = y[i] * scales[i % scales.size()] + offsets[i % offsets.size()];
    }
    return y;
  }
};

BACKEND_TEST("Channels are fused into a store and undone on read, in every format", "[channels]") {
  const auto format = static_cast<Format>(GENERATE(range(size_t{0}, kFormats.size())));
  const int64_t dim = DimFor(format, GENERATE(64, 160, 4160));
  const bool per_head = GENERATE(false, true);
  CAPTURE(Name(format), dim, per_head);
  Random random(dim);
  const int64_t heads = InfoOf(format).packing.dim == 0 ? 3 : 1;
  ModelPages model({.format = format, .dim = dim, .heads = heads, .rows_per_page = 4}, 2, device);
  const Tables tables(per_head ? Shape{heads, dim} : Shape{dim}, random, device);
  const Shape slots{6, 1, 3, -1};
  const Shape shape = model.RowShape({4});
  const DType dtype = OneOf({DType::kBf16, DType::kFp16, DType::kFp32}, random);
  const Floats values = RoundedTo(dtype, Normal(4 * model.token_values(), random, 4));

  Must(Store(model.layout, model.pages, UploadIndices(slots, device),
             UploadFloats(values, dtype, shape, device), {},
             {.scale = model.scale(), .channels = tables.channels()}));
  model.Expect(slots, tables.Applied(values));
  CHECK(model.Difference() == "");

  const Tensor out = Poisoned(DType::kFp32, shape, device);
  Must(Dequantize(model.layout, model.pages, UploadIndices(slots, device), out, {},
                  {.scale = model.scale(), .channels = tables.channels()}));
  Floats expected = tables.Undone(model.Decoded(slots));
  std::fill(expected.end() - model.token_values(), expected.end(), 0);
  CHECK(Difference(DownloadFloats(out), expected) == "");
}

BACKEND_TEST("Keys can have an offset alone, and values a scale alone", "[channels]") {
  Random random(1);
  const LayoutSpec spec{.format = Format::kNvfp4, .dim = 64, .heads = 2};
  ModelPages keys(spec, 1, device);
  ModelPages values(spec, 1, device);
  Tables offset_only({2, 64}, random, device);
  Tables scale_only({2, 64}, random, device);
  offset_only.scales = {1};
  scale_only.offsets = {0};
  const Shape slots{9, 2};
  const Floats x = Normal(256, random);
  const Tensor rows = UploadFloats(x, DType::kFp32, {2, 2, 64}, device);
  Must(StoreKv({keys.layout, keys.pages, rows, {.channels = {.offset = offset_only.offset}}},
               {values.layout, values.pages, rows, {.channels = {.scale = scale_only.scale}}},
               UploadIndices(slots, device)));
  keys.Expect(slots, offset_only.Applied(x));
  values.Expect(slots, scale_only.Applied(x));
  CHECK(keys.Difference() == "");
  CHECK(values.Difference() == "");
}

BACKEND_TEST("Channels come after the norm and before the rotation", "[channels]") {
  Random random(2);
  const Shape shape{5, 3, 64};
  const Tables tables({3, 64}, random, device);
  const Tensor rows = UploadFloats(Normal(960, random), DType::kFp32, shape, device);
  const Tensor weight = UploadFloats(Normal(64, random), DType::kFp32, {64}, device);
  const QuantizedTensor stored = PoisonedPlanes({Format::kFp32}, shape, device);
  const Tensor out = Poisoned(DType::kFp32, shape, device);
  const auto error_from = [&](const Floats& expected) {
    return Must(MeasureError(UploadFloats(expected, DType::kFp32, shape, device), out))
        .relative_error;
  };
  Must(Quantize(rows, stored, {}, {.norm = RmsNorm{weight}}));
  Must(Dequantize(stored, out));
  const Floats normed = DownloadFloats(out);

  Must(Quantize(rows, stored, {},
                {.rotation = {64}, .norm = RmsNorm{weight}, .channels = tables.channels()}));
  Must(Dequantize(stored, out));
  CHECK(error_from(Rotate(tables.Applied(normed), 64)) < 1e-5);
  Must(DequantizeRows(stored, UploadIndices({0, 1, 2, 3, 4}, device), out, {},
                      {.rotation = {64}, .channels = tables.channels()}));
  CHECK(error_from(normed) < 1e-4);
}

BACKEND_TEST("An unusable channel is refused on the CPU, and zeroed on a GPU", "[channels]") {
  const auto [name, bad] = GENERATE(table<std::string, float>({{"channel_scale", 0},
                                                               {"channel_scale", -1},
                                                               {"channel_scale", NAN},
                                                               {"channel_scale", INFINITY},
                                                               {"channel_offset", NAN},
                                                               {"channel_offset", -INFINITY}}));
  CAPTURE(name, bad);
  Floats values(32, 1);
  values[20] = bad;
  const Tensor spoiled = UploadFloats(values, DType::kFp32, {32}, device);
  Channels channels;
  (name == "channel_scale" ? channels.scale : channels.offset) = spoiled;
  const Tensor rows = UploadFloats(Floats(32, 3), DType::kFp32, {32}, device);
  const QuantizedTensor stored = PoisonedPlanes({Format::kFp32}, {32}, device);
  const Tensor out = Poisoned(DType::kFp32, {32}, device);
  FaultRecord faults = Must(FaultRecord::Create(device));
  const absl::Status store = Quantize(rows, stored, {.faults = &faults}, {.channels = channels});
  const absl::Status read = Dequantize(stored, out, {.faults = &faults}, {.channels = channels});
  if (device.is_cuda()) {
    Must(store);
    Must(read);
    Floats expected(32, 3);
    expected[20] = 0;
    CHECK(DownloadFloats(out) == expected);
    CHECK(Must(faults.Read()).bad_scales == 2);
  } else {
    Refused(store, name + ": got");
    Refused(read, "at index 20");
    CHECK(DownloadPlane(stored.planes(), PlaneKind::kCodes) == Bytes(128, 0xFF));
  }
}

TEST_CASE("Channel tables of the wrong kind are refused", "[channels]") {
  const Device cpu = Device::Cpu();
  const auto quantize = [&](const Shape& shape, const TensorView& scale) {
    return Quantize(Poisoned(DType::kFp32, shape, cpu), PoisonedPlanes({Format::kFp8}, shape, cpu),
                    {}, {.channels = {.scale = scale}});
  };
  for (const Shape& shape : {Shape{}, Shape{16}, Shape{2, 32}, Shape{0, 32}, Shape{1, 3, 32}}) {
    Refused(quantize({2, 3, 32}, Poisoned(DType::kFp32, shape, cpu)), "[32] or [3, 32]");
  }
  Refused(quantize({2, 3, 32}, Poisoned(DType::kBf16, {32}, cpu)), "needs float32");
  const Tensor table = UploadFloats(Floats(96, 1), DType::kFp32, {3, 32}, cpu);
  Must(quantize({2, 3, 32}, table));
  Refused(quantize({3, 32}, table), "needs one row unless");
  Refused(quantize({2, 2, 3, 32}, table), "needs one row unless");
  TensorView strided = table;
  strided.strides = {1, 3};
  Refused(quantize({2, 3, 32}, strided), "contiguous");

  const Tensor rows = Poisoned(DType::kFp32, {4, 32}, cpu);
  Refused(Compress(rows, rows, {.ratio = 4}, Poisoned(DType::kFp32, {1, 32}, cpu), {},
                   {.channels = {.scale = table}}),
          "the compressor takes none");
}

TEST_CASE("The C API passes channels both ways", "[channels]") {
  const int64_t dim = 16;
  const auto view = [&](Floats& values) {
    return kvcache_tensor_view_of(values.data(), KVCACHE_FP32, KVCACHE_CPU, 1, &dim);
  };
  Floats x(dim, 7);
  Floats offsets(dim, 1);
  Floats scales(dim, 2);
  Floats codes(dim);
  Floats back(dim);
  const kvcache_tensor_view rows = view(x);
  const kvcache_tensor_view offset = view(offsets);
  const kvcache_tensor_view scale = view(scales);
  const kvcache_tensor_view plane = view(codes);
  const kvcache_tensor_view out = view(back);
  const kvcache_planes planes{.size = sizeof(planes), .codes = &plane};
  const kvcache_quantized stored{.size = sizeof(stored), .format = "fp32", .planes = &planes};
  const kvcache_decode_options undo{
      .size = sizeof(undo), .channel_offset = &offset, .channel_scale = &scale};
  const kvcache_encode_options options{
      .size = sizeof(options), .channel_offset = &offset, .channel_scale = &scale};
  REQUIRE(kvcache_quantize(&rows, &stored, nullptr, &options) == KVCACHE_OK);
  REQUIRE(kvcache_dequantize_rows(&stored, nullptr, &out, nullptr, &undo) == KVCACHE_OK);
  CHECK(codes == Floats(dim, 3));
  CHECK(back == x);
}

}  // namespace
}  // namespace kvcache::test
