#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "kvcache/quant/macros.h"

struct CUstream_st;

namespace kvcache {

enum class DType : uint8_t { kUint8, kInt32, kInt64, kBf16, kFp16, kFp32, kE4m3, kE8m0 };

KVCACHE_HD constexpr int SizeOf(DType dtype) {
  constexpr uint32_t kSizes = 0x11422841;  // A nibble each, in the order of DType from the right.
  return static_cast<int>((kSizes >> (4 * (static_cast<uint32_t>(dtype) % 8))) & 0xF);
}

// The name that NumPy and PyTorch use, such as "bfloat16".
KVCACHE_API std::string_view Name(DType dtype);

// Where memory lives. It also picks the back end of an operation.
struct Device {
  int cuda_index = -1;  // Negative for the CPU.

  static constexpr Device Cpu() { return {}; }
  static constexpr Device Cuda(int index = 0) { return {index}; }
  constexpr bool is_cuda() const { return cuda_index >= 0; }
  friend constexpr bool operator==(Device, Device) = default;
};

// "cpu" or "cuda:N".
KVCACHE_API std::string Name(Device device);

// A cudaStream_t. Null is the legacy default stream. The CPU back end ignores it.
using Stream = CUstream_st*;

inline constexpr int kMaxRank = 8;

// A non-owning view, as in DLPack: strides count elements. The caller keeps the memory alive until
// the stream has run every operation that was given the view.
struct KVCACHE_API TensorView {
  void* data = nullptr;
  DType dtype = DType::kUint8;
  Device device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  TensorView() = default;

  // A row-major view. Operations write only through the arguments that they document as outputs.
  TensorView(const void* data, DType dtype, std::span<const int64_t> shape, Device device = {});
  TensorView(const void* data, DType dtype, std::initializer_list<int64_t> shape,
             Device device = {})
      : TensorView(data, dtype, std::span(shape.begin(), shape.size()), device) {}

  std::span<const int64_t> sizes() const;
  int64_t elements() const;

  // These three do not check their arguments.
  TensorView Slice(int axis, int64_t start, int64_t count) const;
  TensorView Select(int axis, int64_t index) const;
  TensorView Transpose(int first, int second) const;
};

// Such as "bfloat16[64, 128]".
KVCACHE_API std::string Describe(const TensorView& tensor);

}  // namespace kvcache
