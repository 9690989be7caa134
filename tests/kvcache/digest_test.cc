// Pages are stored and sent, so their bytes may never change. The digests are those of 0.1.0.

#include <map>

#include "absl/strings/str_format.h"
#include "fingerprint.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

// From the generator's bits alone, since the standard leaves its distributions to each library.
// Runs of 16 differ in size by up to 2^15, and some are zeros.
Floats SeededValues(int64_t count) {
  Random random(2026);
  Floats values(count);
  float size = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (i % 16 == 0)
      size = random() % 9 == 0 ? 0 : static_cast<float>(1 << random() % 16) * 0x1p-20F;
    values[i] = static_cast<float>(static_cast<int>(random() % 8193) - 4096) * size;
  }
  return values;
}

template <class T>
std::string DigestOf(const std::vector<T>& values) {
  return absl::StrFormat(
      "%016x", internal::FingerprintOf(
                   {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)}));
}

BACKEND_TEST("Each format writes and reads the bytes that it was released with", "[digest]") {
  // Of the pages, and of what they decode to.
  const std::map<std::string_view, std::string> digests{
      {"fp8", "3dd4a3dfca279e3f 9107c1b1b5b1abc5"},
      {"fp8_pow2", "d39f2159f6760d96 32a98fc61e3f9fa5"},
      {"fp8_static", "62f4fd5d0e3e72ce 0468b2e929e11307"},
      {"bf16", "63d91107d6d47b4b 7f35b24ffe715493"},
      {"fp16", "307988ddc0dc6f77 0c1049006b44722a"},
      {"fp32", "8dec1fd22cc5eda7 f82a6ba141efaf47"},
      {"nvfp4", "5a0eebf718f351b7 5987296dcb45ae07"},
      {"nvfp4_static", "02958174c878cc5b 14c9a7dadec2db1b"},
      {"nvfp4_refined", "793e701905f35734 9203179ec7d61a51"},
      {"mxfp4", "fad5fd1d754abc49 294db46f9d463da9"},
      {"kvfp4", "de20cc931ba9e0f1 c30f41e091a5ea7c"},
      {"mla_fp8", "8bf045580d3fddd5 ac5e1f953c58d802"},
      {"dsv4_fp8", "f29e2752d0e944dd 92c243402b16e214"},
      {"dsv4_nvfp4", "f82f510e2fe89820 ce15fd76e9804962"},
      {"dsv41_fp8", "ef807b2b24ab1e95 3a58c5fcf7b9c1d6"},
      {"dsv41_fp4", "58d8cffd565f50bf 22e48e413cc7f6c2"},
      {"dsv41_fp8_split", "9474f76f21afcd8d 3a58c5fcf7b9c1d6"},
      {"dsv41_fp4_split", "94fe81992d0d320b 22e48e413cc7f6c2"},
  };
  for (const FormatInfo& info : kFormats) {
    CAPTURE(info.name);
    const int64_t dim = DimFor(info.format, 128);
    const PageLayout layout = Must(PageLayout::Create({info.format, dim, 2}));
    const Tensor rows =
        UploadFloats(SeededValues(100L * 2 * dim), DType::kFp32, {100, 2, dim}, device);
    Shape order(100);
    for (int64_t i = 0; i < 100; ++i) order[i] = i * 37 % 128;
    const Tensor slots = UploadIndices(order, device);
    const Tensor pages = Must(Tensor::Zeros(DType::kUint8, {2, layout.page_bytes()}, device));
    const Scale scale = ScaleFor(info.format, 0.15);
    Must(Store(layout, pages, slots, rows, {}, {scale}));
    Must(Dequantize(layout, pages, slots, rows, {}, {scale}));
    const auto pinned = digests.find(info.name);
    CHECK(DigestOf(Download(pages)) + " " + DigestOf(Download(rows)) ==
          (pinned != digests.end() ? pinned->second : ""));
  }
}

}  // namespace
}  // namespace kvcache::test
