#pragma once

#include <memory>

#include "cuda/runtime.h"

namespace kvcache::internal {

// A point in a stream. On the CPU, and before its first Record, it has already passed.
class Event {
 public:
  Event() = default;
  static absl::StatusOr<Event> Create(Device device);

  absl::Status Record(Stream stream) const;
  absl::Status Wait() const;
  absl::Status MakeWait(Stream stream) const;  // cudaStreamWaitEvent: the host does not wait.
  absl::StatusOr<bool> IsDone() const;

 private:
  struct Destroy {
    Device device;
    void operator()(cuda::Event event) const;
  };

  Device device() const { return event_.get_deleter().device; }

  std::unique_ptr<CUevent_st, Destroy> event_;
};

// For calls that plan on the host, which a graph would not replay.
absl::Status RefuseCapture(Device device, Stream stream, const char* call);

}  // namespace kvcache::internal
