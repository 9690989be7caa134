#pragma once

/// @file
/// Device queries, copies and an owning `Tensor`, for a program with no tensor library of its own.
/// Operations take a `TensorView` of any memory, so they need none of this.

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvcache/quant/tensor.h"

namespace kvcache {

/// Returns the number of GPUs that CUDA can see, whatever their compute capability. Returns 0 with
/// no driver, no card, or a build without CUDA.
KVCACHE_API int CudaDeviceCount();

/// Returns the first GPU if it has compute capability 8.0 (sm_80) or later, and otherwise the CPU.
KVCACHE_API Device DefaultDevice();

/// Whether kvcache can run on `device`. The CPU always passes. A GPU gives `kFailedPrecondition`,
/// with the reason, if it does not exist, if it is older than sm_80, if the driver is too old for
/// this build, or if the build has no CUDA. Call it to learn why `DefaultDevice` chose the CPU.
KVCACHE_API absl::Status CheckDevice(Device device);

/// Returns the device's product name, such as "NVIDIA H100 80GB HBM3" or "CPU". Fails with
/// `kFailedPrecondition` for a GPU that does not exist, and for any GPU in a build without CUDA.
KVCACHE_API absl::StatusOr<std::string> ProductName(Device device);

/// Blocks until `stream`, a stream of `device`, has finished its work, and returns any CUDA error
/// that the wait reports. Does nothing for the CPU.
KVCACHE_API absl::Status Synchronize(Device device, Stream stream = nullptr);

/// Copies `from` into `to`. The tensors may be on any devices, and their shapes may differ.
///
/// If either is on a GPU, this is a `cudaMemcpyAsync` on `stream`, which belongs to the GPU of `to`
/// if it has one. Between two CPU tensors, the copy is complete on return. Fails with
/// `kInvalidArgument` unless both are contiguous, with the same dtype and number of elements.
KVCACHE_API absl::Status Copy(const TensorView& to, const TensorView& from,
                              Stream stream = nullptr);

/// Sets every byte of `tensor` to zero: on `stream` for a GPU tensor, and before returning for a
/// CPU tensor. Fails with `kInvalidArgument` unless the tensor is contiguous.
KVCACHE_API absl::Status FillZeros(const TensorView& tensor, Stream stream = nullptr);

/// Owns a contiguous, row-major tensor in host or GPU memory. It can be moved but not copied, and
/// converts to a `TensorView`. Creating or destroying one may wait for the device.
///
/// Every factory fails with `kInvalidArgument` for a negative size, more than `kMaxRank` axes or
/// more than 2^56 elements; with `kUnavailable` if memory runs out; and with `kFailedPrecondition`
/// for a GPU that does not exist.
class KVCACHE_API Tensor {
 public:
  /// Creates a tensor that owns nothing. Its data pointer is null.
  Tensor() = default;

  /// Allocates an uninitialised tensor on `device`. Fails with `kInvalidArgument` for an invalid
  /// shape, and with `kUnavailable` if memory runs out.
  static absl::StatusOr<Tensor> Empty(DType dtype, const std::vector<int64_t>& shape,
                                      Device device = {});

  /// Allocates a tensor of zeros on `device`. On a GPU it waits for the default stream, so any
  /// stream can use the result. Fails as `Tensor::Empty` does.
  static absl::StatusOr<Tensor> Zeros(DType dtype, const std::vector<int64_t>& shape,
                                      Device device = {});

  /// Allocates uninitialised page-locked host memory, which the GPU `peer` can copy to and from
  /// asynchronously. If `peer` is the CPU, the memory is ordinary. Either way, the tensor's device
  /// is the CPU. Fails as `Tensor::Empty` does.
  static absl::StatusOr<Tensor> Pinned(DType dtype, const std::vector<int64_t>& shape, Device peer);

  /// Allocates a tensor on `device`, copies `source` into it on `stream`, and blocks until the copy
  /// is complete. Fails with `kInvalidArgument` unless `source` is contiguous, and otherwise as
  /// `Tensor::Empty` does.
  static absl::StatusOr<Tensor> CopyOf(const TensorView& source, Device device,
                                       Stream stream = nullptr);

  /// Returns a view of the whole tensor. A copy of the view is valid until the memory is freed.
  const TensorView& view() const { return view_; }

  /// Lets a `Tensor` be passed wherever a `TensorView` is expected.
  operator const TensorView&() const { return view_; }

  /// Returns the address of the first element, which is a device pointer for a GPU tensor. `T` is
  /// not checked against the dtype.
  template <class T>
  T* data() const {
    return static_cast<T*>(view_.data);
  }

 private:
  struct Release {
    Device owner;
    bool pinned;
    void operator()(void* memory) const;
  };

  static absl::StatusOr<Tensor> Allocate(DType dtype, const std::vector<int64_t>& shape,
                                         Release release);

  std::unique_ptr<void, Release> memory_;
  TensorView view_;
};

}  // namespace kvcache
