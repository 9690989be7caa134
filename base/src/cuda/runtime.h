#pragma once

// The CUDA runtime behind Status. A build without CUDA links no_runtime.cc in its place.

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "cuda/launch.h"
#include "kvcache/quant/status_macros.h"

struct CUctx_st;
struct CUevent_st;

namespace kvcache::cuda {

using Event = CUevent_st*;

int DeviceCount();
// Fails, and says why, unless that GPU exists and is new enough for the kernels.
absl::Status CheckCard(int index);
absl::StatusOr<std::string> ProductName(int index);

// `error` is a cudaError_t.
absl::Status ToStatus(int error);

// What the thread had before Enter. Putting back a context, and not a device's index, makes none on
// a GPU that the caller never used.
struct Entered {
  bool switched = false;
  CUctx_st* context = nullptr;
};
absl::StatusOr<Entered> Enter(int index);
absl::Status Leave(const Entered& entered);

// These act on the current device.
// How many threads it holds at once. That steers speed alone, so errors are left to the launch.
uint32_t ResidentThreads();
Card CurrentCard();
absl::StatusOr<void*> Allocate(size_t bytes, bool pinned);
absl::Status Free(void* memory, bool pinned);
absl::Status Copy(void* to, const void* from, size_t bytes, Stream stream);
// Copies in no order among themselves. It needs CUDA 13, and a stream that is neither the legacy
// one nor capturing.
bool CanCopyMany(Stream stream);
absl::Status CopyMany(void* const* to, const void* const* from, const size_t* bytes, size_t count,
                      Stream stream);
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
  KVCACHE_ASSIGN_OR_RETURN(const Entered entered, Enter(device.cuda_index));
  auto result = work();
  if (entered.switched) KVCACHE_RETURN_IF_ERROR(Leave(entered));
  return result;
}

// `enqueue` launches kernels and returns a cudaError_t. Without CUDA it is never referred to, so
// the kernels need not exist.
template <class Enqueue>
absl::Status Run(Device device, [[maybe_unused]] const Enqueue& enqueue) {
#if KVCACHE_HAS_CUDA
  return OnDevice(device, [&] { return ToStatus(enqueue()); });
#else
  return Enter(device.cuda_index).status();
#endif
}

}  // namespace kvcache::cuda
