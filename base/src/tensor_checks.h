#pragma once

// Checks the caller's tensors. `name` is the argument's.

#include <optional>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "kvcache/quant/tensor.h"

namespace kvcache::internal {

// Kernels number rows and slots with 31 bits. Byte offsets have 64.
inline constexpr int64_t kMaxRows = (int64_t{1} << 31) - 1;
// Far past any real memory, and low enough that byte offsets cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 56;

// Saturates above kMaxElements.
int64_t Product(std::span<const int64_t> sizes);
std::span<const int64_t> StridesOf(const TensorView& tensor);

// The rank and sizes are in range.
absl::Status CheckShape(std::string_view name, const TensorView& tensor);
// That, and it is on `device` with a pointer that fits its dtype.
absl::Status CheckTensor(std::string_view name, const TensorView& tensor, Device device);
absl::Status CheckContiguous(std::string_view name, const TensorView& tensor, Device device);
absl::Status CheckFloat(std::string_view name, const TensorView& tensor);

// The stride in bytes that steps through axes [first, last) as one, if there is one.
std::optional<int64_t> MergedStride(const TensorView& tensor, int first, int last);

}  // namespace kvcache::internal
