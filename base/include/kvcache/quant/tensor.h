#pragma once

/// @file
/// `TensorView`, through which every operation takes the caller's memory, with its dtypes, devices
/// and streams.

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "kvcache/quant/macros.h"

struct CUstream_st;

namespace kvcache {

/// The type of a tensor's elements.
enum class DType : uint8_t {
  kUint8,  ///< Raw bytes, such as pages, or FP4 codes packed two to a byte.
  kInt32,  ///< A signed 32-bit integer.
  kInt64,  ///< A signed 64-bit integer.
  kBf16,   ///< bfloat16.
  kFp16,   ///< IEEE half precision.
  kFp32,   ///< IEEE single precision.
  kE4m3,   ///< FP8 with 4 exponent and 3 mantissa bits: PyTorch's `float8_e4m3fn`.
  kE8m0    ///< A power of two, as its exponent plus 127: PyTorch's `float8_e8m0fnu`.
};

/// Returns the size of one element of `dtype`, in bytes.
KVCACHE_HD constexpr int SizeOf(DType dtype) {
  constexpr uint32_t kSizes = 0x11422841;  // A nibble each, in the order of DType from the right.
  return static_cast<int>((kSizes >> (4 * (static_cast<uint32_t>(dtype) % 8))) & 0xF);
}

/// Returns the name that NumPy and PyTorch use for `dtype`, such as "bfloat16", or "unknown" for a
/// value outside the enum. The string is never freed.
KVCACHE_API std::string_view Name(DType dtype);

/// Where memory lives: the CPU, which is the default, or one GPU. An operation runs on the device
/// of its tensors.
struct Device {
  int cuda_index = -1;  ///< The CUDA device ordinal, or a negative number for the CPU.

  /// Returns the CPU.
  static constexpr Device Cpu() { return {}; }
  /// Returns the GPU with ordinal `index`, without checking that it exists.
  static constexpr Device Cuda(int index = 0) { return {index}; }
  /// Returns whether the device is a GPU.
  constexpr bool is_cuda() const { return cuda_index >= 0; }
  /// Two devices are equal if they have the same `cuda_index`.
  friend constexpr bool operator==(Device, Device) = default;
};

/// Returns "cpu" or "cuda:N", which `ParseDevice` reads back.
KVCACHE_API std::string Name(Device device);

/// The same type as `cudaStream_t`, without the need for a CUDA header. Null is the legacy default
/// stream. The CPU back end ignores the stream, and finishes each call before it returns.
using Stream = CUstream_st*;

/// The most axes that a tensor can have.
inline constexpr int kMaxRank = 8;

/// A strided view of memory that the caller owns. As in DLPack, strides count elements, not bytes.
///
/// Keep the memory alive until the stream has run every operation that was given the view. A view
/// checks nothing itself: the operation that takes it does.
struct KVCACHE_API TensorView {
  void* data = nullptr;  ///< The address of the first element, aligned to the element's size.
  DType dtype = DType::kUint8;  ///< The type of the elements.
  Device device;                ///< Where `data` lives. Pinned host memory counts as the CPU.
  int rank = 0;                 ///< The number of axes, at most `kMaxRank`.
  /// The size of each axis. Only the first `rank` values count.
  std::array<int64_t, kMaxRank> shape{};
  /// The step along each axis, in elements. Only the first `rank` values count.
  std::array<int64_t, kMaxRank> strides{};

  /// Creates a view of no memory, with a null pointer and no axes.
  TensorView() = default;

  /// Views contiguous, row-major memory, and copies `shape`. `data` may point to const, because
  /// operations write only through the arguments that they document as outputs.
  TensorView(const void* data, DType dtype, std::span<const int64_t> shape, Device device = {});
  /// Views contiguous, row-major memory, with the shape as a braced list such as
  /// `{tokens, heads, dim}`. Operations write only through the arguments that they document as
  /// outputs.
  TensorView(const void* data, DType dtype, std::initializer_list<int64_t> shape,
             Device device = {})
      : TensorView(data, dtype, std::span(shape.begin(), shape.size()), device) {}

  /// Returns the first `rank` values of `shape`. The span points into this view.
  std::span<const int64_t> sizes() const;
  /// Returns the number of elements: the product of `sizes()`, which is 1 with no axes.
  int64_t elements() const;

  /// Returns a view of `count` indices of `axis`, from `start`. The arguments are not checked.
  TensorView Slice(int axis, int64_t start, int64_t count) const;
  /// Returns a view of one index of `axis`, with that axis removed. The arguments are not checked.
  TensorView Select(int axis, int64_t index) const;
  /// Returns a view with two axes swapped. The arguments are not checked.
  TensorView Transpose(int first, int second) const;
};

/// Returns a tensor's dtype and shape as error messages show them, such as `bfloat16[64, 128]`.
KVCACHE_API std::string Describe(const TensorView& tensor);

}  // namespace kvcache
