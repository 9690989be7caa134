// Outputs of other projects' code. These are skipped where the vectors are absent.

#include "support/reference.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

using enum Format;
using enum PlaneKind;

Shape SizesOf(const TensorView& tensor) { return {tensor.sizes().begin(), tensor.sizes().end()}; }

Tensor RowsOf(const std::string& folder, Device device) {
  const Tensor rows = Vector(folder + "/rows");
  return UploadFloats(DownloadFloats(rows), DType::kBf16, SizesOf(rows), device);
}

QuantizedTensor QuantizeVector(Format format, const std::string& folder, Device device,
                               const EncodeOptions& options = {}) {
  const Tensor rows = RowsOf(folder, device);
  QuantizedTensor quantized = PoisonedPlanes({format}, SizesOf(rows), device);
  Must(Quantize(rows, quantized, {}, options));
  return quantized;
}

Bytes WithPositiveZeros(Bytes codes) {
  for (uint8_t& pair : codes) {
    pair = ((pair & 0x0F) == 0x08 ? 0 : pair & 0x0F) | ((pair & 0xF0) == 0x80 ? 0 : pair & 0xF0);
  }
  return codes;
}

BACKEND_TEST("fp8 pages match SGLang's index store", "[vectors]") {
  const Bytes expected = Download(Vector("fp8/pages"));
  const Tensor pages = Must(Tensor::Zeros(DType::kUint8, {2, 8448}, device));
  Must(Store(Must(PageLayout::Create({kFp8, 128})), pages,
             Must(Tensor::CopyOf(Vector("fp8/slots"), device)), RowsOf("fp8", device)));
  const Bytes got = Download(pages);
  int one_step_off = 0;
  int wrong = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] != expected[i]) {
      ++(i % 8448 < 8192 && std::abs(got[i] - expected[i]) == 1 ? one_step_off : wrong);
    }
  }
  CHECK(wrong == 0);
  CHECK(one_step_off < 0.001 * 100 * 128);
}

BACKEND_TEST("fp8_pow2 matches DeepGEMM's cast", "[vectors]") {
  const QuantizedTensor got = QuantizeVector(kFp8Pow2, "fp8_pow2", device);
  CHECK(Difference(DownloadPlane(got.planes(), kCodes), Download(Vector("fp8_pow2/codes"))) == "");
  CHECK(Difference(DownloadPlane(got.planes(), kRowScales),
                   Download(Vector("fp8_pow2/row_scales"))) == "");
}

BACKEND_TEST("mxfp4, kvfp4 and nvfp4_static match SGLang and FlashInfer", "[vectors]") {
  const Format format = GENERATE(kMxfp4, kKvfp4, kNvfp4Static);
  const std::string folder(Name(format));
  const Scale scale = ScaleFor(format, DownloadFloats(Vector("nvfp4_static/global_scale"))[0]);
  const QuantizedTensor got = QuantizeVector(format, folder, device, {scale});
  CHECK(Difference(WithPositiveZeros(DownloadPlane(got.planes(), kCodes)),
                   WithPositiveZeros(Download(Vector(folder + "/codes")))) == "");
  CHECK(Difference(DownloadPlane(got.planes(), kBlockScales),
                   Download(Vector(folder + "/block_scales"))) == "");
}

BACKEND_TEST("nvfp4 reads vultr's planes, and finds the same block scales", "[vectors]") {
  const auto plane = [&](const char* name) {
    return Must(Tensor::CopyOf(Vector(std::string("nvfp4/") + name), device));
  };
  const Tensor out = Poisoned(DType::kBf16, {32, 512}, device);
  Must(Dequantize({kNvfp4, {{plane("codes"), plane("block_scales"), plane("row_scales")}}}, out));
  CHECK(ShareDifferent(DownloadFloats(out), DownloadFloats(plane("decoded"))) == 0);
  CHECK(Difference(DownloadPlane(QuantizeVector(kNvfp4, "nvfp4", device).planes(), kBlockScales),
                   Download(plane("block_scales"))) == "");
}

BACKEND_TEST("Rotated nvfp4_static matches vLLM's reference for QuTLASS", "[vectors]") {
  const int size = GENERATE(16, 32, 64, 128);
  const std::string suffix = "_" + std::to_string(size);
  Floats identity(int64_t{size} * size);
  for (int64_t i = 0; i < size; ++i) identity[i * size + i] = 1;
  const Tensor matrix = UploadFloats(Rotate(identity, size), DType::kBf16, {size, size}, device);
  const Tensor mask = Poisoned(DType::kUint8, {16, 64}, device);
  const QuantizedTensor got =
      QuantizeVector(kNvfp4Static, "rotated", device,
                     {.scale = 1.0 / 6, .rotation = {size, matrix}, .clip_mask = mask});
  const Tensor out = Poisoned(DType::kFp32, {16, 512}, device);
  Must(Dequantize(got, out, {}, {1.0 / 6}));
  // The reference divides by 6 in float64, so the last bit of a float32 may differ.
  CHECK(ShareDifferent(
            RoundedTo(DType::kFp16, DownloadFloats(out)),
            RoundedTo(DType::kFp16, DownloadFloats(Vector("rotated/decoded" + suffix)))) < 0.001);
  CHECK(ShareDifferent(DownloadPlane(got.planes(), kBlockScales),
                       Download(Vector("rotated/block_scales" + suffix))) < 0.001);
  CHECK(ShareDifferent(Download(mask), Download(Vector("rotated/clip_mask" + suffix))) < 0.001 * 8);
}

BACKEND_TEST("mla_fp8 and dsv4_fp8 pages match FlashMLA's", "[vectors]") {
  const Format format = GENERATE(kMlaFp8, kDsv4Fp8);
  const std::string folder(Name(format));
  const PageLayout layout = Must(PageLayout::Create({format}));
  Bytes expected = Download(Vector(folder + "/pages"));
  expected.resize(layout.page_bytes(), 0xFF);
  Shape order(64);
  for (int i = 0; i < 64; ++i) order[i] = i;
  const Tensor slots = UploadIndices(order, device);
  const Tensor pages = Poisoned(DType::kUint8, {1, layout.page_bytes()}, device);
  const Tensor rows = RowsOf(folder, device);
  Must(Store(layout, pages, slots, rows));
  CHECK(Difference(Download(pages), expected) == "");
  Must(Dequantize(layout, pages, slots, rows));
  CHECK(Difference(DownloadFloats(rows), DownloadFloats(Vector(folder + "/decoded"))) == "");
}

}  // namespace
}  // namespace kvcache::test
