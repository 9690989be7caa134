#include "kvcache/quant/tensor.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace kvcache {

std::string_view Name(DType dtype) {
  constexpr std::array<std::string_view, 8> kNames{"uint8",         "int32",         "int64",
                                                   "bfloat16",      "float16",       "float32",
                                                   "float8_e4m3fn", "float8_e8m0fnu"};
  const auto index = static_cast<size_t>(dtype);
  return index < kNames.size() ? kNames[index] : "unknown";
}

std::string Name(Device device) {
  return device.is_cuda() ? absl::StrCat("cuda:", device.cuda_index) : "cpu";
}

TensorView::TensorView(const void* data, DType dtype, std::span<const int64_t> shape, Device device)
    : data(const_cast<void*>(data)),
      dtype(dtype),
      device(device),
      rank(static_cast<int>(shape.size())) {
  // A rank past kMaxRank is kept, so that the operation which gets this view can refuse it.
  uint64_t stride = 1;
  for (int axis = std::min(rank, kMaxRank) - 1; axis >= 0; --axis) {
    this->shape[axis] = shape[axis];
    strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(shape[axis]);
  }
}

std::span<const int64_t> TensorView::sizes() const {
  return {shape.data(), static_cast<size_t>(std::clamp(rank, 0, kMaxRank))};
}

int64_t TensorView::elements() const {
  uint64_t product = 1;
  for (const int64_t size : sizes()) product *= static_cast<uint64_t>(size);
  return static_cast<int64_t>(product);
}

TensorView TensorView::Slice(int axis, int64_t start, int64_t count) const {
  TensorView slice = *this;
  if (data != nullptr) {
    slice.data = static_cast<char*>(data) + start * strides[axis] * SizeOf(dtype);
  }
  slice.shape[axis] = count;
  return slice;
}

TensorView TensorView::Select(int axis, int64_t index) const {
  TensorView selected = Slice(axis, index, 1);
  --selected.rank;
  for (int i = axis; i < selected.rank; ++i) {
    selected.shape[i] = shape[i + 1];
    selected.strides[i] = strides[i + 1];
  }
  return selected;
}

TensorView TensorView::Transpose(int first, int second) const {
  TensorView transposed = *this;
  std::swap(transposed.shape[first], transposed.shape[second]);
  std::swap(transposed.strides[first], transposed.strides[second]);
  return transposed;
}

std::string Describe(const TensorView& tensor) {
  return absl::StrCat(std::string(Name(tensor.dtype)), "[", absl::StrJoin(tensor.sizes(), ", "),
                      "]");
}

}  // namespace kvcache
