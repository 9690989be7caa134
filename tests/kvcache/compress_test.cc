#include <cmath>

#include "support/compressor_model.h"
#include "support/model_pages.h"

namespace kvcache::test {
namespace {

Tensor UploadInputs(const CompressorModel& model, const Floats& inputs, DType dtype,
                    Device device) {
  return UploadFloats(inputs, dtype, {std::ssize(inputs) / (2 * model.width), 2, model.width},
                      device);
}

Tensor CompressAll(const CompressorModel& model, const TensorView& inputs,
                   DType dtype = DType::kFp32) {
  Tensor out =
      Poisoned(dtype, {inputs.shape[0] / model.compressor.ratio, model.dim}, inputs.device);
  Must(
      Compress(inputs.Select(1, 0), inputs.Select(1, 1), model.compressor, out, {}, model.options));
  return out;
}

BACKEND_TEST("Compress matches float64 at any size, with any stages", "[compress]") {
  const auto [ratio, overlap, dim] = GENERATE(table<int, bool, int64_t>({{4, true, 512},
                                                                         {128, false, 512},
                                                                         {4, true, 128},
                                                                         {1, false, 16},
                                                                         {3, true, 48},
                                                                         {5, false, 576},
                                                                         {40, true, 80},
                                                                         {33, false, 1024},
                                                                         {256, true, 32},
                                                                         {2, false, 4096}}));
  Random random(GENERATE(1, 2, 3) + dim);
  const auto coin = [&] { return OneOf({false, true, true}, random); };
  const auto any_float = [&] { return OneOf({DType::kFp32, DType::kBf16, DType::kFp16}, random); };
  const CompressorModel model(ratio, overlap, dim,
                              {coin(), coin(), coin(), coin() && dim % 128 == 0 ? 128 : 0}, 1024,
                              device, random, any_float());
  const DType dtype = any_float();
  CAPTURE(ratio, dim, Name(dtype));
  const Floats inputs =
      model.RandomInputs(Between(2 * int64_t{ratio}, 4 * ratio - 1, random), dtype, random);
  CHECK(
      RelativeError(DownloadFloats(CompressAll(model, UploadInputs(model, inputs, dtype, device))),
                    model.Entries(inputs)) < 1e-5);
}

BACKEND_TEST("Gates of 1e4, -1e4 and -infinity give the right entries", "[compress]") {
  const int ratio = GENERATE(4, 128);
  Random random(1);
  const CompressorModel model(ratio, ratio == 4, 128, {}, 1024, device, random);
  Floats inputs = model.RandomInputs(3 * int64_t{ratio}, DType::kFp32, random);
  for (int64_t i = 0; i < std::ssize(inputs); ++i) {
    if (i / model.width % 2 == 0) continue;
    // Channel 0 has no finite gate at all, and channel 1 none in its first segments.
    const bool closed = i % 128 == 0 || (i % 128 == 1 && i / (2 * model.width) % ratio < ratio - 1);
    inputs[i] = closed ? -INFINITY : OneOf({1e4F, -1e4F, -1e4F, -INFINITY, inputs[i]}, random);
  }
  CHECK(RelativeError(
            DownloadFloats(CompressAll(model, UploadInputs(model, inputs, DType::kFp32, device))),
            model.Entries(inputs)) < 1e-5);
}

BACKEND_TEST("A sequence shorter than a window has no entries", "[compress]") {
  Random random(2);
  const CompressorModel model(4, true, 128, {}, 8, device, random);
  const Tensor inputs = UploadInputs(
      model, model.RandomInputs(GENERATE(0, 3), DType::kBf16, random), DType::kBf16, device);
  CHECK(Describe(CompressAll(model, inputs)) == "float32[0, 128]");
}

BACKEND_TEST("A quantized result is the unquantized one, quantized", "[compress]") {
  const Format format = GENERATE(from_range(kFormats)).format;
  Random random(3);
  const CompressorModel model(4, true, DimFor(format, GENERATE(96, 1024)), {}, 64, device, random);
  const Tensor inputs =
      UploadInputs(model, model.RandomInputs(22, DType::kBf16, random), DType::kBf16, device);
  const QuantizedTensor got = PoisonedPlanes({format}, {5, model.dim}, device);
  EncodeOptions options = model.options;
  options.scale = ScaleFor(format, 0.02F);
  Must(Compress(inputs.view().Select(1, 0), inputs.view().Select(1, 1), model.compressor, got, {},
                options));
  const ReferenceRows expected =
      Encode(format, DownloadFloats(CompressAll(model, inputs)), model.dim, {0.02F});
  for (int i = 0; i < kPlaneKinds; ++i) {
    CHECK(Difference(DownloadPlane(got.planes(), static_cast<PlaneKind>(i)),
                     expected.planes.items[i]) == "");
  }
}

BACKEND_TEST("Compressed entries reach their cosine", "[compress]") {
  const auto [ratio, tokens] = GENERATE(table<int, int64_t>({{4, 32}, {128, 256}}));
  Random random(4);
  const CompressorModel model(ratio, ratio == 4, 512, {.rope = false}, 0, device, random);
  const Tensor inputs =
      UploadInputs(model, model.RandomInputs(tokens, DType::kFp32, random), DType::kFp32, device);
  const Tensor plain = CompressAll(model, inputs, DType::kBf16);
  const auto cosine = [&](Format format, ScaleSearch search) {
    const QuantizedTensor quantized = PoisonedPlanes({format}, {tokens / ratio, 512}, device);
    const Tensor out = Poisoned(DType::kFp32, {tokens / ratio, 512}, device);
    Must(Compress(inputs.view().Select(1, 0), inputs.view().Select(1, 1), model.compressor,
                  quantized, {}, {.search = search, .norm = model.options.norm}));
    Must(Dequantize(quantized, out));
    return Must(MeasureError(plain, out)).cosine;
  };
  CHECK(cosine(Format::kFp8, ScaleSearch::kNone) >= 0.999);
  CHECK(cosine(Format::kNvfp4Refined, ScaleSearch::kNone) >= 0.999);
  CHECK(cosine(Format::kNvfp4, ScaleSearch::kQuick) >= 0.995);
  CHECK(cosine(Format::kNvfp4, ScaleSearch::kThorough) >= 0.995);
}

BACKEND_TEST("Compress matches Transformers' DeepSeek-V4", "[compress][vectors]") {
  const auto [folder, ratio] = GENERATE(table<std::string, int>({{"csa/", 4}, {"hca/", 128}}));
  const auto load = [&, folder = folder](const char* name) {
    return Must(Tensor::CopyOf(Vector(folder + name), device));
  };
  const Tensor expected = load("entries");
  const Tensor out = Poisoned(DType::kFp32, {expected.view().shape[0], 512}, device);
  Must(Compress(load("kv"), load("gate"), {ratio, ratio == 4, load("bias")}, out, {},
                {.norm = RmsNorm{load("norm_weight")}, .rope = Rope{load("cos"), load("sin")}}));
  CHECK(Must(MeasureError(expected, out)).relative_error < 1e-5);
}

BACKEND_TEST("A plain store fuses norm and RoPE, with the same bytes on both back ends",
             "[compress]") {
  const int64_t dim = GENERATE(48, 512, 576, 2048);
  const auto store = [&](Device on) {
    Random random(5);
    const CompressorModel model(1, false, dim, {.bias = false}, 50, on, random);
    const Floats values = RoundedTo(DType::kBf16, Normal(dim * 5 * 2, random));
    const ModelPages pages({Format::kFp32, dim, 2, 2}, 2, on);
    const Shape positions{49, 0, 999, 7, 7};  // That of the padding slot does not matter.
    const Tensor position_tensor = UploadIndices(positions, on);
    EncodeOptions options = model.options;
    options.rope =
        Rope{options.rope.value_or(Rope{}).cos, options.rope.value_or(Rope{}).sin, position_tensor};
    FaultRecord faults = Must(FaultRecord::Create(on));
    Must(Store(pages.layout, pages.pages, UploadIndices({0, 1, -1, 2, 3}, on),
               UploadFloats(values, DType::kBf16, {5, 2, dim}, on), {.faults = &faults}, options));
    Must(faults.Check());
    Floats expected;
    for (const int64_t row : {0, 1, 2, 3, 6, 7, 8, 9}) {
      std::ranges::copy(model.Finish({values.begin() + row * dim, values.begin() + (row + 1) * dim},
                                     positions[row / 2]),
                        std::back_inserter(expected));
    }
    Floats got = Download<float>(pages.pages);
    CHECK(RelativeError(got, expected) < 1e-6);
    return got;
  };
  CHECK(Difference(store(device), store(Device::Cpu())) == "");
}

BACKEND_TEST("A store's position past the RoPE table is a reported fault", "[compress]") {
  Random random(6);
  const CompressorModel model(1, false, 512, {}, 50, device, random);
  const ModelPages pages({Format::kDsv4Fp8, 512, 1, 2}, 1, device);
  const Tensor positions = UploadIndices({50}, device);
  const Rope tables = model.options.rope.value_or(Rope{});
  FaultRecord faults = Must(FaultRecord::Create(device));
  absl::Status status =
      Store(pages.layout, pages.pages, UploadIndices({0}, device),
            Must(Tensor::Zeros(DType::kBf16, {1, 512}, device)), {.faults = &faults},
            {.rope = Rope{tables.cos, tables.sin, positions}});
  status.Update(faults.Check());
  Refused(status, device.is_cuda() ? "one was 50" : "rope: got position 50", BadIndexCode(device));
  CHECK(pages.Difference() == "");
}

TEST_CASE("Compress says what is wrong with its arguments", "[compress]") {
  const Tensor kv = Must(Tensor::Zeros(DType::kFp32, {8, 64}));
  const Tensor out = Poisoned(DType::kFp32, {2, 64}, {});
  Refused(Compress(kv, kv, {0}, out), "ratio: got 0");
  Refused(Compress(kv, kv, {4, true}, out), "kv: got float32[8, 64], needs shape [8, 128]");
  Refused(Compress(kv, kv, {2}, out), "needs shape [4, 64]");
  Refused(Compress(kv, Poisoned(DType::kBf16, {8, 64}, {}), {4}, out), "gate: got bfloat16");
  Refused(Compress(kv, kv, {4, false, kv}, out), "bias: got float32[8, 64], needs shape [4, 64]");
  Refused(Compress(kv, kv, {4}, out, {}, {.norm = RmsNorm{kv}}), "norm_weight: got");
  Refused(Compress(kv, kv, {4}, out, {}, {.rope = Rope{kv, kv}}), "multiple of 8 up to 32");
  const TensorView table = kv.view().Slice(1, 0, 32).Slice(0, 0, 4);
  Refused(Compress(kv, kv, {4}, out, {}, {.rope = Rope{table, table}}), "rope: got position 4",
          Code::kOutOfRange);
  Refused(Quantize(out, {Format::kFp32, {{out}}}, {}, {.rope = Rope{table, table}}),
          "positions: got none");
}

}  // namespace
}  // namespace kvcache::test
