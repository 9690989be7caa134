#include "cuda/runtime.h"
#include "errors.h"

namespace kvcache::cuda {
namespace {

absl::Status NoCuda() {
  return internal::Error(
      absl::StatusCode::kFailedPrecondition,
      "device: got a GPU, but this kvcache was built without CUDA and needs the CPU");
}

}  // namespace

int DeviceCount() { return 0; }
absl::Status CheckCard(int) {
  return internal::Error(absl::StatusCode::kFailedPrecondition,
                         "this kvcache was built without CUDA");
}
absl::StatusOr<std::string> ProductName(int) { return NoCuda(); }
absl::Status ToStatus(int) { return NoCuda(); }
absl::StatusOr<Entered> Enter(int) { return NoCuda(); }
absl::Status Leave(const Entered&) { return NoCuda(); }
absl::StatusOr<void*> Allocate(size_t, bool) { return NoCuda(); }
absl::Status Free(void*, bool) { return NoCuda(); }
absl::Status Copy(void*, const void*, size_t, Stream) { return NoCuda(); }
bool CanCopyMany(Stream) { return false; }
absl::Status CopyMany(void* const*, const void* const*, const size_t*, size_t, Stream) {
  return NoCuda();
}
absl::Status Fill(void*, int, size_t, Stream) { return NoCuda(); }
absl::Status Synchronize(Stream) { return NoCuda(); }
absl::StatusOr<bool> IsCapturing(Stream) { return NoCuda(); }
absl::StatusOr<Event> CreateEvent() { return NoCuda(); }
absl::Status DestroyEvent(Event) { return NoCuda(); }
absl::Status Record(Event, Stream) { return NoCuda(); }
absl::Status Wait(Event) { return NoCuda(); }
absl::Status Wait(Event, Stream) { return NoCuda(); }
absl::StatusOr<bool> IsDone(Event) { return NoCuda(); }
absl::StatusOr<Stream> CreateStream() { return NoCuda(); }
absl::Status DestroyStream(Stream) { return NoCuda(); }
absl::StatusOr<bool> IsPinned(const void*) { return NoCuda(); }

}  // namespace kvcache::cuda
