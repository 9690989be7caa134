#pragma once

// The CUDA runtime behind Status. A build without CUDA links no_runtime.cc in its place.

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "kvcache/quant/status_macros.h"
#include "kvcache/quant/tensor.h"

struct CUevent_st;

namespace kvcache::cuda {

using Event = CUevent_st*;

int DeviceCount();
absl::StatusOr<std::string> ProductName(int index);

// `error` is a cudaError_t.
absl::Status ToStatus(int error);

// Makes `index` current, and returns the device that was.
absl::StatusOr<int> ExchangeDevice(int index);

// These act on the current device.
absl::StatusOr<void*> Allocate(size_t bytes, bool pinned);
absl::Status Free(void* memory, bool pinned);
absl::Status Copy(void* to, const void* from, size_t bytes, Stream stream);
absl::Status Fill(void* memory, int byte, size_t bytes, Stream stream);
absl::Status Synchronize(Stream stream);
absl::StatusOr<bool> IsCapturing(Stream stream);
absl::StatusOr<Event> CreateEvent();
absl::Status DestroyEvent(Event event);
absl::Status Record(Event event, Stream stream);
absl::Status Wait(Event event);
absl::Status Wait(Event event, Stream stream);  // The stream waits, and the host does not.
absl::StatusOr<bool> IsDone(Event event);
absl::StatusOr<Stream> CreateStream();  // Non-blocking.
absl::Status DestroyStream(Stream stream);
// Whether kernels can use this host memory at this address.
absl::StatusOr<bool> IsPinned(const void* memory);

// Runs `work` with `device` current, and then restores the caller's.
template <class Work>
auto OnDevice(Device device, const Work& work) -> decltype(work()) {
  KVCACHE_ASSIGN_OR_RETURN(const int previous, ExchangeDevice(device.cuda_index));
  auto result = work();
  if (previous != device.cuda_index) KVCACHE_RETURN_IF_ERROR(ExchangeDevice(previous).status());
  return result;
}

// `enqueue` launches kernels and returns a cudaError_t. Without CUDA it is never referred to, so
// the kernels need not exist.
template <class Enqueue>
absl::Status Run(Device device, [[maybe_unused]] const Enqueue& enqueue) {
#if KVCACHE_HAS_CUDA
  return OnDevice(device, [&] { return ToStatus(enqueue()); });
#else
  return ExchangeDevice(device.cuda_index).status();
#endif
}

}  // namespace kvcache::cuda
