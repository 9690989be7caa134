#include "tensor_checks.h"

#include <algorithm>

#include "errors.h"

namespace kvcache::internal {

int64_t Product(std::span<const int64_t> sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (__builtin_mul_overflow(product, size, &product) || product > kMaxElements) {
      product = kMaxElements + 1;
    }
  }
  return product;
}

std::span<const int64_t> StridesOf(const TensorView& tensor) {
  return {tensor.strides.data(), tensor.sizes().size()};
}

absl::Status CheckShape(std::string_view name, const TensorView& tensor) {
  if (tensor.rank < 0 || tensor.rank > kMaxRank) {
    return Invalid(name, ": got ", tensor.rank, " axes, needs at most ", kMaxRank);
  }
  if (std::ranges::any_of(tensor.sizes(), [](int64_t size) { return size < 0; }) ||
      Product(tensor.sizes()) > kMaxElements) {
    return Invalid(name, ": got ", tensor, ", needs sizes from 0 up, and at most 2^56 elements");
  }
  return absl::OkStatus();
}

absl::Status CheckTensor(std::string_view name, const TensorView& tensor, Device device) {
  KVCACHE_RETURN_IF_ERROR(CheckShape(name, tensor));
  if (tensor.device != device) {
    return Invalid(name, ": got a tensor on ", tensor.device, ", needs one on ", device);
  }
  if (tensor.elements() == 0) return absl::OkStatus();
  if (tensor.data == nullptr) {
    return Invalid(name, ": got a null pointer, needs memory for ", tensor);
  }
  if (reinterpret_cast<uintptr_t>(tensor.data) % SizeOf(tensor.dtype) != 0) {
    return Invalid(name, ": got a misaligned pointer, needs a multiple of ", SizeOf(tensor.dtype),
                   " for ", tensor.dtype);
  }
  for (int axis = 0; axis < tensor.rank; ++axis) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(tensor.strides[axis], tensor.shape[axis] - 1, &reach) ||
        reach > kMaxElements || reach < -kMaxElements) {
      return Invalid(name, ": got strides ", StridesOf(tensor), ", needs offsets under 2^56");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckContiguous(std::string_view name, const TensorView& tensor, Device device) {
  KVCACHE_RETURN_IF_ERROR(CheckTensor(name, tensor, device));
  if (tensor.elements() > 1 && MergedStride(tensor, 0, tensor.rank) != SizeOf(tensor.dtype)) {
    return Invalid(name, ": got ", tensor, " with strides ", StridesOf(tensor),
                   ", needs a contiguous tensor");
  }
  return absl::OkStatus();
}

absl::Status CheckFloat(std::string_view name, const TensorView& tensor) {
  if (tensor.dtype == DType::kBf16 || tensor.dtype == DType::kFp16 ||
      tensor.dtype == DType::kFp32) {
    return absl::OkStatus();
  }
  return Invalid(name, ": got ", tensor.dtype, ", needs bfloat16, float16 or float32");
}

std::optional<int64_t> MergedStride(const TensorView& tensor, int first, int last) {
  if (tensor.elements() == 0) return 0;
  int64_t stride = 0;
  int64_t merged = 1;
  for (int axis = last - 1; axis >= first; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (merged == 1) stride = tensor.strides[axis];
    if (tensor.strides[axis] != stride * merged) return std::nullopt;
    merged *= tensor.shape[axis];
  }
  return stride * SizeOf(tensor.dtype);
}

}  // namespace kvcache::internal
