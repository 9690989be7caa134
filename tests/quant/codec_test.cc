#include <bit>
#include <cfloat>
#include <cmath>

#include "support/reference.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

// Quantizes and dequantizes `values`, which `dtype` holds exactly, beside the naive reference.
void CheckAgainstReference(Format format, Floats values, DType dtype, int64_t dim, Device device,
                           const ReferenceOptions& options = {}) {
  values.resize((values.size() + dim - 1) / dim * dim);
  const Shape shape{std::ssize(values) / dim, dim};
  const ReferenceRows expected = Encode(format, values, dim, options);
  const QuantizedTensor got = PoisonedPlanes({format, {}, options.block_size}, shape, device);
  FaultRecord faults = Must(FaultRecord::Create(device));
  const Scale scale = ScaleFor(format, options.scale);
  Must(Quantize(UploadFloats(values, dtype, shape, device), got, {.faults = &faults},
                {scale, options.ties}));
  for (int i = 0; i < kPlaneKinds; ++i) {
    const auto kind = static_cast<PlaneKind>(i);
    INFO(Name(format) << " " << Name(kind) << " from " << Name(dtype));
    CHECK(Difference(DownloadPlane(got.planes(), kind), expected.planes[kind]) == "");
  }
  CHECK(Must(faults.Read()).non_finite_values == expected.zeroed_values);
  for (const DType out_dtype : {DType::kFp32, dtype}) {
    INFO(Name(format) << " to " << Name(out_dtype));
    const Tensor out = Poisoned(out_dtype, shape, device);
    Must(Dequantize(got, out, {}, {scale}));
    CHECK(Difference(DownloadFloats(out), RoundedTo(out_dtype, expected.decoded)) == "");
  }
}

Floats EveryValue(DType dtype) {
  Floats values;
  for (uint32_t half = 0; half < 65536; ++half) values.push_back(FromHalf(dtype, half));
  return values;
}

// Starts every 16 values with `peak`, which then sets the scales of those that are smaller.
Floats UnderPeak(const Floats& values, float peak) {
  Floats pinned;
  for (const float value : values) {
    if (pinned.size() % 16 == 0) pinned.push_back(peak);
    pinned.push_back(value);
  }
  return pinned;
}

BACKEND_TEST("All 65,536 bf16 and fp16 inputs encode as the reference says", "[codec]") {
  const Format format = GENERATE(from_range(kFormats)).format;
  const int64_t dim = DimFor(format, 128);
  for (const DType dtype : {DType::kBf16, DType::kFp16}) {
    // A NaN's payload survives only a conversion that has room for it.
    Floats values = EveryValue(dtype);
    if (dtype == DType::kFp16 && (format == Format::kBf16 || InfoOf(format).packing.tail != 0)) {
      std::ranges::replace_if(values, [](float value) { return std::isnan(value); }, NAN);
    }
    CheckAgainstReference(format, values, dtype, dim, device);
    for (const float peak : {6.0F, 448.0F}) {
      CheckAgainstReference(format, UnderPeak(values, peak), dtype, dim, device);
    }
  }
}

BACKEND_TEST("Random float32 rows of every size encode as the reference says", "[codec]") {
  const Format format = GENERATE(from_range(kFormats)).format;
  const int64_t dim = DimFor(format, 64);
  Random random(1);
  Floats values;
  for (int exponent = -152; exponent <= 124; ++exponent) {
    for (const float value : Normal(dim, random)) {
      values.push_back(
          std::ldexp(value, exponent - static_cast<int>(values.size() / 16 % 4 * (exponent & 7))));
    }
  }
  for (const float value :
       {0.0F, -0.0F, FLT_TRUE_MIN, FLT_MIN, FLT_MAX, -FLT_MAX, 6 * 0x1p-127F, 0x1.800002p-125F}) {
    values.insert(values.end(), dim, value);
  }
  const float scale = GENERATE(0.013F, 1e-30F, 1e30F);
  CheckAgainstReference(format, values, DType::kFp32, dim, device, {.scale = scale});
}

BACKEND_TEST("Every E2M1 tie, and its two neighbours, follows its rule", "[codec]") {
  const Floats ties{0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5};
  const auto [rule, expected] =
      GENERATE(table<Ties, Floats>({{Ties::kEven, {0, 1, 1, 2, 2, 4, 4}},
                                    {Ties::kTowardZero, {0, 0.5F, 1, 1.5F, 2, 3, 4}},
                                    {Ties::kAwayFromZero, {0.5F, 1, 1.5F, 2, 3, 4, 6}}}));
  Floats values = ties;
  values.resize(32, 6);
  const Floats decoded = Encode(Format::kMxfp4, values, 32, {.ties = rule}).decoded;
  CHECK(Floats(decoded.begin(), decoded.begin() + 7) == expected);

  // Sixteenths include every tie, and every edge of a refined quarter.
  Floats near;
  for (int sixteenths = -96; sixteenths <= 96; ++sixteenths) {
    const float edge = static_cast<float>(sixteenths) / 16;
    near.insert(near.end(), {edge, std::nextafter(edge, 0.0F),
                             std::clamp(std::nextafter(edge, 2 * edge), -6.0F, 6.0F)});
  }
  for (const int64_t dim : {48, 128}) {
    CheckAgainstReference(Format::kKvfp4, UnderPeak(near, 6), DType::kFp32, dim, device,
                          {.ties = rule});
    CheckAgainstReference(Format::kNvfp4Static, UnderPeak(near, 6), DType::kFp32, dim, device);
  }
  for (float& value : near) value *= 448;
  CheckAgainstReference(Format::kNvfp4Refined, UnderPeak(near, 2688), DType::kFp32, 128, device);
}

BACKEND_TEST("dsv41_fp4 divides: every tie and its neighbours, under every scale", "[codec]") {
  Floats values;
  for (uint8_t code = 1; code < 127; ++code) {
    const float scale = E4m3Value(code);
    Floats near{0.0F, -0.0F, -FLT_TRUE_MIN};
    for (const float tie : {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F}) {
      for (const float edge : {tie * scale, -tie * scale}) {
        near.insert(near.end(), {edge, std::nextafter(edge, 0.0F), std::nextafter(edge, 2 * edge)});
      }
    }
    std::ranges::copy(UnderPeak(near, 6 * scale), std::back_inserter(values));
  }
  CheckAgainstReference(Format::kDsv41Fp4, values, DType::kFp32, 512, device);
}

BACKEND_TEST("Every block size of the MX formats matches the reference", "[codec]") {
  const Format format = GENERATE(Format::kMxfp4, Format::kKvfp4);
  const int block_size = GENERATE(16, 32, 64, 128);
  Random random(2);
  for (const int64_t dim : {block_size, 3 * block_size, 8320}) {
    Floats values = RoundedTo(DType::kBf16, Normal(5 * dim, random));
    values[dim + 3] = INFINITY;
    CheckAgainstReference(
        format, values, DType::kBf16, dim, device,
        {.block_size = block_size, .ties = OneOf({Ties::kDefault, Ties::kEven}, random)});
  }
}

BACKEND_TEST("Rows of any width share one scale", "[codec]") {
  const Format format = GENERATE(Format::kFp8, Format::kFp8Static, Format::kNvfp4,
                                 Format::kNvfp4Refined, Format::kBf16);
  Random random(3);
  for (const int64_t dim : {16, 32, 48, 80, 96, 192, 576, 1024, 2064, 4096, 4112, 8192, 21760}) {
    Floats values = RoundedTo(DType::kBf16, Normal(9 * dim, random));
    values[Between(0, dim - 1, random)] = 100;
    values[3 * dim - 1] = NAN;
    CheckAgainstReference(format, values, DType::kBf16, dim, device, {.scale = 0.25F});
  }
}

BACKEND_TEST("Every code decodes under every E4M3 scale", "[codec]") {
  Bytes codes;
  Bytes scales;
  Bytes quarters;
  Floats expected;
  for (int i = 0; i < 4 * 256; ++i) {
    const int scale = i / 4;
    if (scale % 128 == 127) continue;
    codes.insert(codes.end(), {0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE});
    scales.push_back(scale);
    quarters.insert(quarters.end(), 4, std::rotr<uint8_t>(0b11100100, 2 * (i % 4)));
    for (uint8_t code = 0; code < 16; ++code) {
      expected.push_back(RefinedValue(code, (code + i) % 4) * E4m3Value(scale) * 0.3F);
    }
  }
  const int64_t dim = std::ssize(expected);
  const Tensor planes[] = {Upload(codes, DType::kUint8, {dim / 2}, device),
                           Upload(scales, DType::kE4m3, {dim / 16}, device),
                           Upload(Floats{0.3F}, DType::kFp32, {}, device),
                           Upload(quarters, DType::kUint8, {dim / 4}, device)};
  const Tensor out = Poisoned(DType::kFp32, {dim}, device);
  Must(Dequantize({Format::kNvfp4Refined, {{planes[0], planes[1], planes[2], planes[3]}}}, out));
  CHECK(Difference(DownloadFloats(out), expected) == "");
}

TEST_CASE("Divider agrees with division", "[codec]") {
  Random random(4);
  int wrong = 0;
  for (int i = 0; i < 100000; ++i) {
    const auto divisor =
        static_cast<uint32_t>(std::max<int64_t>(Between(1, INT32_MAX, random) >> (i % 31), 1));
    const auto number =
        static_cast<uint32_t>(i % 7 == 0 ? INT32_MAX : Between(0, INT32_MAX, random));
    const auto [quotient, remainder] = codec::Divider(divisor).Divide(number);
    wrong += quotient != number / divisor || remainder != number % divisor ? 1 : 0;
  }
  CHECK(wrong == 0);
}

}  // namespace
}  // namespace kvcache::test
