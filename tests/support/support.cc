#include "support/support.h"

#include <bit>
#include <cstdlib>
#include <filesystem>
#include <numeric>

#include "absl/strings/str_format.h"
#include "readers/array.h"
#include "support/reference.h"

namespace kvcache::test {

Device Gpu() {
  if (DefaultDevice().is_cuda()) return Device::Cuda();
  if (std::getenv("KVCACHE_REQUIRE_GPU") != nullptr) {
    FAIL("KVCACHE_REQUIRE_GPU is set, and there is no GPU");
  }
  SKIP("no GPU");
  return {};
}

Tensor Vector(const std::string& name) {
  const char* chosen = std::getenv("KVCACHE_SHARED_DIR");
  const std::string folder =
      std::string(chosen != nullptr ? chosen : KVCACHE_SHARED_DIR) + "/vectors/";
  if (!std::filesystem::exists(folder)) SKIP("no test vectors in " << folder);
  tools::File file = Must(tools::File::Open(folder + name + ".npy"));
  return Must(tools::ReadNpy(file));
}

Tensor UploadIndices(const Shape& values, Device device, const Shape& shape, DType dtype) {
  const Shape sizes = shape.empty() ? Shape{std::ssize(values)} : shape;
  if (dtype == DType::kInt64) return Upload(values, dtype, sizes, device);
  return Upload(std::vector<int32_t>(values.begin(), values.end()), dtype, sizes, device);
}

Tensor UploadFloats(const Floats& values, DType dtype, const Shape& shape, Device device) {
  if (dtype == DType::kFp32) return Upload(values, dtype, shape, device);
  std::vector<uint16_t> halves(values.size());
  std::ranges::transform(values, halves.begin(),
                         [dtype](float value) { return ToHalf(dtype, value); });
  return Upload(halves, dtype, shape, device);
}

Floats DownloadFloats(const TensorView& tensor) {
  if (tensor.dtype == DType::kFp32) return Download<float>(tensor);
  Floats values(tensor.elements());
  std::ranges::transform(Download<uint16_t>(tensor), values.begin(),
                         [&](uint16_t half) { return FromHalf(tensor.dtype, half); });
  return values;
}

Tensor Poisoned(DType dtype, const Shape& shape, Device device) {
  return Upload(Bytes(TensorView(nullptr, dtype, shape).elements() * SizeOf(dtype), 0xFF), dtype,
                shape, device);
}

QuantizedTensor PoisonedPlanes(const Quantized& like, const Shape& shape, Device device) {
  QuantizedTensor tensor = Must(QuantizedTensor::Empty(like, shape, device));
  for (const auto& plane : tensor.planes().items) {
    if (plane.has_value()) {
      Must(Copy(*plane, Poisoned(plane->dtype, {plane->elements()}, Device::Cpu())));
    }
  }
  return tensor;
}

Bytes DownloadPlane(const Planes& planes, PlaneKind kind) {
  const std::optional<TensorView>& plane = planes[kind];
  return plane.has_value() ? Download(*plane) : Bytes();
}

Floats Normal(int64_t count, Random& random, float deviation) {
  Floats values(count);
  std::normal_distribution<float> normal;  // Scaled below, since it refuses a deviation of 0.
  for (float& value : values) value = normal(random) * deviation;
  return values;
}

Floats RoundedTo(DType dtype, Floats values) {
  if (dtype == DType::kFp32) return values;
  for (float& value : values) value = FromHalf(dtype, ToHalf(dtype, value));
  return values;
}

Shape Permutation(int64_t count, Random& random) {
  Shape order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  return order;
}

int64_t Between(int64_t low, int64_t high, Random& random) {
  return std::uniform_int_distribution<int64_t>(low, high)(random);
}

int64_t DimFor(Format format, int64_t dim) {
  return InfoOf(format).packing.dim != 0 ? InfoOf(format).packing.dim : dim;
}

Scale ScaleFor(Format format, double scale) {
  return InfoOf(format).traits.outer_scale == OuterScale::kStatic ? Scale(scale) : Scale();
}

std::string Difference(const Bytes& got, const Bytes& expected) {
  if (got.size() != expected.size()) {
    return absl::StrFormat("%d bytes, not %d", got.size(), expected.size());
  }
  const auto [a, b] = std::ranges::mismatch(got, expected);
  return a == got.end() ? "" : absl::StrFormat("byte %d is %#x, not %#x", a - got.begin(), *a, *b);
}

std::string Difference(const Floats& got, const Floats& expected) {
  if (got.size() != expected.size()) {
    return absl::StrFormat("%d values, not %d", got.size(), expected.size());
  }
  const auto bits = [](float value) { return std::bit_cast<uint32_t>(value); };
  const auto [a, b] = std::ranges::mismatch(got, expected, {}, bits, bits);
  return a == got.end() ? "" : absl::StrFormat("value %d is %a, not %a", a - got.begin(), *a, *b);
}

}  // namespace kvcache::test
