#include "kvcache/quant/memory.h"

#include <cstring>
#include <new>

#include "cuda/runtime.h"
#include "errors.h"
#include "tensor_checks.h"

namespace kvcache {
namespace {

using internal::Invalid;

constexpr std::align_val_t kHostAlignment{64};

size_t BytesOf(const TensorView& tensor) { return tensor.elements() * SizeOf(tensor.dtype); }

}  // namespace

int CudaDeviceCount() { return cuda::DeviceCount(); }

absl::Status CheckDevice(Device device) {
  return device.is_cuda() ? cuda::CheckCard(device.cuda_index) : absl::OkStatus();
}

Device DefaultDevice() { return CheckDevice(Device::Cuda()).ok() ? Device::Cuda() : Device::Cpu(); }

absl::StatusOr<std::string> ProductName(Device device) try {
  if (!device.is_cuda()) return "CPU";
  return cuda::ProductName(device.cuda_index);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status Synchronize(Device device, Stream stream) {
  if (!device.is_cuda()) return absl::OkStatus();
  return cuda::OnDevice(device, [&] { return cuda::Synchronize(stream); });
}

absl::Status Copy(const TensorView& to, const TensorView& from, Stream stream) {
  KVCACHE_RETURN_IF_ERROR(internal::CheckContiguous("to", to, to.device));
  KVCACHE_RETURN_IF_ERROR(internal::CheckContiguous("from", from, from.device));
  if (to.dtype != from.dtype || to.elements() != from.elements()) {
    return Invalid("to: got ", to, ", needs the dtype and size of ", from);
  }
  if (to.elements() == 0) return absl::OkStatus();
  const Device device = to.device.is_cuda() ? to.device : from.device;
  if (device.is_cuda()) {
    return cuda::OnDevice(device,
                          [&] { return cuda::Copy(to.data, from.data, BytesOf(to), stream); });
  }
  std::memmove(to.data, from.data, BytesOf(to));
  return absl::OkStatus();
}

void Tensor::Release::operator()(void* memory) const {
  if (owner.is_cuda()) {
    cuda::OnDevice(owner, [&] { return cuda::Free(memory, pinned); }).IgnoreError();
  } else {
    ::operator delete(memory, kHostAlignment);
  }
}

absl::StatusOr<Tensor> Tensor::Allocate(DType dtype, const std::vector<int64_t>& shape,
                                        Release release) try {
  Tensor tensor;
  tensor.view_ = TensorView(nullptr, dtype, shape, release.pinned ? Device::Cpu() : release.owner);
  KVCACHE_RETURN_IF_ERROR(internal::CheckShape("shape", tensor.view_));
  const size_t bytes = std::max<size_t>(BytesOf(tensor.view_), 1);
  if (release.owner.is_cuda()) {
    KVCACHE_ASSIGN_OR_RETURN(tensor.view_.data, cuda::OnDevice(release.owner, [&] {
                               return cuda::Allocate(bytes, release.pinned);
                             }));
  } else {
    tensor.view_.data = ::operator new(bytes, kHostAlignment, std::nothrow);
  }
  if (tensor.view_.data == nullptr) {
    return internal::Error(absl::StatusCode::kUnavailable, "out of host memory: ", tensor.view_,
                           " needs ", bytes, " bytes");
  }
  tensor.memory_ = {tensor.view_.data, release};
  return tensor;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<Tensor> Tensor::Empty(DType dtype, const std::vector<int64_t>& shape,
                                     Device device) {
  return Allocate(dtype, shape, {device, false});
}

absl::StatusOr<Tensor> Tensor::Pinned(DType dtype, const std::vector<int64_t>& shape, Device peer) {
  return Allocate(dtype, shape, {peer, true});
}

absl::StatusOr<Tensor> Tensor::Zeros(DType dtype, const std::vector<int64_t>& shape,
                                     Device device) {
  KVCACHE_ASSIGN_OR_RETURN(Tensor tensor, Empty(dtype, shape, device));
  KVCACHE_RETURN_IF_ERROR(FillZeros(tensor, nullptr));
  // Non-blocking streams do not wait for the default one.
  KVCACHE_RETURN_IF_ERROR(Synchronize(device));
  return tensor;
}

absl::StatusOr<Tensor> Tensor::CopyOf(const TensorView& source, Device device, Stream stream) try {
  KVCACHE_ASSIGN_OR_RETURN(
      Tensor tensor, Empty(source.dtype, {source.sizes().begin(), source.sizes().end()}, device));
  KVCACHE_RETURN_IF_ERROR(Copy(tensor, source, stream));
  KVCACHE_RETURN_IF_ERROR(Synchronize(device.is_cuda() ? device : source.device, stream));
  return tensor;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status FillZeros(const TensorView& tensor, Stream stream) {
  KVCACHE_RETURN_IF_ERROR(internal::CheckContiguous("tensor", tensor, tensor.device));
  if (tensor.elements() == 0) return absl::OkStatus();
  if (tensor.device.is_cuda()) {
    return cuda::OnDevice(tensor.device,
                          [&] { return cuda::Fill(tensor.data, 0, BytesOf(tensor), stream); });
  }
  std::memset(tensor.data, 0, BytesOf(tensor));
  return absl::OkStatus();
}

}  // namespace kvcache
