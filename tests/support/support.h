#pragma once

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

#include "kvcache/kvcache.h"
#include "support/checks.h"

// Defines a test for each back end. The body sees `device`.
#define BACKEND_TEST(name, tags) BACKEND_TEST_AS(KVCACHE_JOIN(BackEndTest, __COUNTER__), name, tags)
#define BACKEND_TEST_AS(function, name, tags)                 \
  static void function(Device device);                        \
  TEST_CASE(name " (CPU)", tags) { function(Device::Cpu()); } \
  TEST_CASE(name " (GPU)", tags "[gpu]") { function(Gpu()); } \
  static void function(Device device)

namespace kvcache::test {

using Bytes = std::vector<uint8_t>;
using Floats = std::vector<float>;
using Shape = std::vector<int64_t>;
using Random = std::mt19937_64;

// Skips the test if there is no card, or fails it if KVCACHE_REQUIRE_GPU is set.
Device Gpu();

// The CPU refuses a call with a bad index. On a GPU it is FaultRecord::Check that fails.
inline Code BadIndexCode(Device device) {
  return device.is_cuda() ? Code::kDataLoss : Code::kOutOfRange;
}

// An array of the shared test vectors. Skips the test if they are not beside the checkout, or in
// KVCACHE_SHARED_DIR.
Tensor Vector(const std::string& name);

template <class T>
Tensor Upload(const std::vector<T>& data, DType dtype, const Shape& shape, Device device) {
  const TensorView view(data.data(), dtype, shape);
  REQUIRE(view.elements() * SizeOf(dtype) == static_cast<int64_t>(data.size() * sizeof(T)));
  return Must(Tensor::CopyOf(view, device));
}

template <class T = uint8_t>
std::vector<T> Download(const TensorView& tensor) {
  std::vector<T> data(tensor.elements() * SizeOf(tensor.dtype) / sizeof(T));
  Must(Copy(TensorView(data.data(), tensor.dtype, tensor.sizes()), tensor));
  Must(Synchronize(tensor.device));
  return data;
}

// With no shape, one axis.
Tensor UploadIndices(const Shape& values, Device device, const Shape& shape = {},
                     DType dtype = DType::kInt64);
Tensor UploadFloats(const Floats& values, DType dtype, const Shape& shape, Device device);
Floats DownloadFloats(const TensorView& tensor);

// Every byte is 0xFF, which is NaN in every float format.
Tensor Poisoned(DType dtype, const Shape& shape, Device device);
QuantizedTensor PoisonedPlanes(const Quantized& like, const Shape& shape, Device device);
Bytes DownloadPlane(const Planes& planes, PlaneKind kind);

Floats Normal(int64_t count, Random& random, float deviation = 1);
Floats RoundedTo(DType dtype, Floats values);
Shape Permutation(int64_t count, Random& random);
int64_t Between(int64_t low, int64_t high, Random& random);

template <class T>
T OneOf(std::initializer_list<T> choices, Random& random) {
  return choices.begin()[Between(0, std::ssize(choices) - 1, random)];
}

// The format's own width if it has one, and otherwise `dim`.
int64_t DimFor(Format format, int64_t dim);
// `scale` if the format takes one.
Scale ScaleFor(Format format, double scale);

// "" if the bits are equal, and otherwise where and how they first differ.
std::string Difference(const Bytes& got, const Bytes& expected);
std::string Difference(const Floats& got, const Floats& expected);

template <class T>
double ShareDifferent(const std::vector<T>& a, const std::vector<T>& b) {
  REQUIRE(a.size() == b.size());
  double different = 0;
  for (size_t i = 0; i < a.size(); ++i) different += a[i] != b[i] ? 1 : 0;
  return a.empty() ? 0 : different / static_cast<double>(a.size());
}

}  // namespace kvcache::test
