#include "cuda/event.h"

#include "errors.h"

namespace kvcache::internal {

absl::StatusOr<Event> Event::Create(Device device) {
  Event made;
  if (!device.is_cuda()) return made;
  KVCACHE_ASSIGN_OR_RETURN(cuda::Event event, cuda::OnDevice(device, cuda::CreateEvent));
  made.event_ = {event, {device}};
  return made;
}

void Event::Destroy::operator()(cuda::Event event) const {
  cuda::OnDevice(device, [&] { return cuda::DestroyEvent(event); }).IgnoreError();
}

absl::Status Event::Record(Stream stream) const {
  if (event_ == nullptr) return absl::OkStatus();
  return cuda::OnDevice(device(), [&] { return cuda::Record(event_.get(), stream); });
}

absl::Status Event::Wait() const {
  if (event_ == nullptr) return absl::OkStatus();
  return cuda::OnDevice(device(), [&] { return cuda::Wait(event_.get()); });
}

absl::Status Event::MakeWait(Stream stream) const {
  if (event_ == nullptr) return absl::OkStatus();
  return cuda::OnDevice(device(), [&] { return cuda::Wait(event_.get(), stream); });
}

absl::StatusOr<bool> Event::IsDone() const {
  if (event_ == nullptr) return true;
  return cuda::OnDevice(device(), [&] { return cuda::IsDone(event_.get()); });
}

absl::Status RefuseCapture(Device device, Stream stream, const char* call) {
  if (!device.is_cuda()) return absl::OkStatus();
  KVCACHE_ASSIGN_OR_RETURN(const bool capturing,
                           cuda::OnDevice(device, [&] { return cuda::IsCapturing(stream); }));
  if (!capturing) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "stream: got one that is capturing a graph, but ", call,
               " plans on the host; call it before capture and between replays");
}

}  // namespace kvcache::internal
