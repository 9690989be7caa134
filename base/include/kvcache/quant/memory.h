#pragma once

// Just enough memory management for a program with no tensor library of its own. Operations take
// views, and need none of this.

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvcache/quant/tensor.h"

namespace kvcache {

// 0 with no driver, no card, or a build without CUDA.
KVCACHE_API int CudaDeviceCount();

// The first GPU if there is one, else the CPU.
KVCACHE_API Device DefaultDevice();

// Such as "NVIDIA H100 80GB HBM3" or "CPU".
KVCACHE_API absl::StatusOr<std::string> ProductName(Device device);

KVCACHE_API absl::Status Synchronize(Device device, Stream stream = nullptr);

// Enqueues a copy between contiguous tensors of one dtype and element count, on any devices.
KVCACHE_API absl::Status Copy(const TensorView& to, const TensorView& from,
                              Stream stream = nullptr);

// Enqueues zeroing a contiguous tensor.
KVCACHE_API absl::Status FillZeros(const TensorView& tensor, Stream stream = nullptr);

// Owns contiguous memory. Creating or destroying one may wait for the device.
class KVCACHE_API Tensor {
 public:
  Tensor() = default;

  static absl::StatusOr<Tensor> Empty(DType dtype, const std::vector<int64_t>& shape,
                                      Device device = {});
  static absl::StatusOr<Tensor> Zeros(DType dtype, const std::vector<int64_t>& shape,
                                      Device device = {});
  // Host memory that `peer` copies to and from without blocking. Not initialised.
  static absl::StatusOr<Tensor> Pinned(DType dtype, const std::vector<int64_t>& shape, Device peer);
  // Copies a contiguous tensor on `stream`, and waits for it.
  static absl::StatusOr<Tensor> CopyOf(const TensorView& source, Device device,
                                       Stream stream = nullptr);

  const TensorView& view() const { return view_; }
  operator const TensorView&() const { return view_; }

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
