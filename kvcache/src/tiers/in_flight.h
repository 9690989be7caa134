#pragma once

#include "cuda/event.h"
#include "tiers/record_pool.h"

namespace kvcache::internal {

// Holds staging while a copy that has been enqueued uses it.
class InFlight {
 public:
  static absl::StatusOr<InFlight> After(Device device, Stream stream,
                                        std::shared_ptr<RecordRows> rows) {
    absl::StatusOr<Event> event = Event::Create(device);
    absl::Status status = event.ok() ? event->Record(stream) : event.status();
    if (status.ok()) return InFlight(*std::move(event), std::move(rows));
    Synchronize(device, stream).IgnoreError();
    return status;
  }

  InFlight(InFlight&&) noexcept = default;
  ~InFlight() {
    if (rows_ != nullptr) event_.Wait().IgnoreError();
  }

  absl::StatusOr<bool> IsDone() const { return event_.IsDone(); }
  // Once it is done.
  std::shared_ptr<RecordRows> Take() { return std::move(rows_); }

 private:
  InFlight(Event event, std::shared_ptr<RecordRows> rows)
      : event_(std::move(event)), rows_(std::move(rows)) {}

  Event event_;
  std::shared_ptr<RecordRows> rows_;
};

}  // namespace kvcache::internal
