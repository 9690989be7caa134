#include <cmath>

#include "support/reference.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

// Orthogonal and not symmetric: Hadamard's rows, shuffled.
Floats ShuffledHadamard(int size, Random& random) {
  Floats permutation(int64_t{size} * size);
  const Shape order = Permutation(size, random);
  for (int64_t row = 0; row < size; ++row) permutation[row * size + order[row]] = 1;
  return Rotate(permutation, size);
}

BACKEND_TEST("Rotation is fused into quantize, and dequantize can undo it", "[rotation]") {
  const int size = GENERATE(16, 32, 64, 128);
  const bool own_matrix = GENERATE(false, true);
  const Format format = GENERATE(Format::kFp8, Format::kNvfp4, Format::kMxfp4, Format::kFp32);
  const DType dtype = GENERATE(DType::kBf16, DType::kFp16, DType::kFp32);
  CAPTURE(size, own_matrix, Name(format), Name(dtype));
  Random random(size);
  const Shape shape{21, 384};
  const Floats values = RoundedTo(dtype, Normal(shape[0] * shape[1], random));
  const Floats matrix = own_matrix ? ShuffledHadamard(size, random) : Floats();
  Tensor on_device;
  Rotation rotation{size};
  if (own_matrix) {
    on_device = UploadFloats(matrix, DType::kFp32, {size, size}, device);
    rotation.matrix = on_device;
  }
  const Tensor rows = UploadFloats(values, dtype, shape, device);
  const QuantizedTensor quantized = PoisonedPlanes({format}, shape, device);
  Must(Quantize(rows, quantized, {}, {.rotation = rotation}));

  const Floats rotated = Rotate(values, size, matrix);
  const Tensor out = Poisoned(DType::kFp32, shape, device);
  Must(Dequantize(quantized, out));
  const double stored_error =
      Must(MeasureError(UploadFloats(rotated, DType::kFp32, shape, device), out)).relative_error;
  if (format == Format::kFp32) {
    CHECK(stored_error < 1e-6);
  } else {
    CHECK(ShareDifferent(DownloadPlane(quantized.planes(), PlaneKind::kCodes),
                         Encode(format, rotated, shape[1]).planes[PlaneKind::kCodes]) < 0.003);
  }
  Must(Dequantize(quantized, out, {}, {.rotation = rotation}));
  CHECK(std::abs(Must(MeasureError(rows, out)).relative_error - stored_error) < 1e-5);
}

TEST_CASE("After a rotation the back ends differ in under 0.1% of bytes", "[rotation][gpu]") {
  const Device gpu = Gpu();
  const int size = GENERATE(16, 32, 64, 128);
  const Format format = GENERATE(Format::kNvfp4, Format::kNvfp4Static, Format::kNvfp4Refined,
                                 Format::kMxfp4, Format::kKvfp4);
  const DType dtype = GENERATE(DType::kBf16, DType::kFp16);
  Random random(size);
  const Shape shape{250, 512};
  const Floats values = Normal(shape[0] * shape[1], random, 25);
  const auto quantize = [&](Device device) {
    const QuantizedTensor quantized = PoisonedPlanes({format}, shape, device);
    Must(Quantize(UploadFloats(values, dtype, shape, device), quantized, {},
                  {.scale = ScaleFor(format, 1), .rotation = {size}}));
    Bytes all;
    for (int i = 0; i < kPlaneKinds; ++i) {
      std::ranges::copy(DownloadPlane(quantized.planes(), static_cast<PlaneKind>(i)),
                        std::back_inserter(all));
    }
    return all;
  };
  CHECK(ShareDifferent(quantize(gpu), quantize(Device::Cpu())) < 0.001);
}

BACKEND_TEST("A NaN spoils only its own run of a rotation", "[rotation]") {
  const int size = GENERATE(16, 128);
  Floats values(1024, 1);
  values[300] = NAN;
  const QuantizedTensor quantized = PoisonedPlanes({Format::kKvfp4}, {4, 256}, device);
  FaultRecord faults = Must(FaultRecord::Create(device));
  Must(Quantize(UploadFloats(values, DType::kBf16, {4, 256}, device), quantized,
                {.faults = &faults}, {.rotation = {size}}));
  CHECK(Must(faults.Read()).non_finite_values == size);
}

BACKEND_TEST("The clip mask marks scaled magnitudes under 6", "[rotation]") {
  Floats values(32, 1);
  values[2] = 6;
  values[9] = -6;
  values[31] = 5;
  const QuantizedTensor quantized = PoisonedPlanes({Format::kKvfp4}, {32}, device);
  const Tensor mask = Poisoned(DType::kUint8, {4}, device);
  Must(Quantize(UploadFloats(values, DType::kBf16, {32}, device), quantized, {},
                {.clip_mask = mask}));
  CHECK(Download(mask) == Bytes{0xFB, 0xFD, 0xFF, 0xFF});
}

}  // namespace
}  // namespace kvcache::test
