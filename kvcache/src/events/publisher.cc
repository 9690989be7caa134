#include <endian.h>

#include <chrono>

#include "errors.h"
#include "events/vllm_format.h"
#include "events/zmq_socket.h"

namespace kvcache {

struct EventPublisher::State {
  PublisherOptions options;
  internal::ZmqSocket socket;
  uint64_t next_event = 0;
  uint64_t next_message = 0;
};

EventPublisher::EventPublisher(std::unique_ptr<State> state) : state_(std::move(state)) {}
EventPublisher::EventPublisher(EventPublisher&&) noexcept = default;
EventPublisher& EventPublisher::operator=(EventPublisher&&) noexcept = default;
EventPublisher::~EventPublisher() = default;

absl::StatusOr<EventPublisher> EventPublisher::Create(const PublisherOptions& options) try {
  KVCACHE_RETURN_IF_ERROR(internal::CheckRange(
      "data_parallel_rank", options.data_parallel_rank.value_or(0), 0, INT32_MAX));
  KVCACHE_ASSIGN_OR_RETURN(internal::ZmqSocket socket,
                           internal::ZmqSocket::Open(options.endpoint, options.connect));
  return EventPublisher(std::make_unique<State>(State{options, std::move(socket)}));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status EventPublisher::Publish(std::span<const PrefixEvent> events) try {
  if (events.empty()) return absl::OkStatus();
  State& state = *state_;
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::string batch =
      internal::VllmBatchOf(events, state.next_event, now.count(), state.options);
  if (!batch.empty()) {
    const uint64_t number = htobe64(state.next_message);
    const std::span<const std::byte> frames[] = {std::as_bytes(std::span(state.options.topic)),
                                                 std::as_bytes(std::span(&number, 1)),
                                                 std::as_bytes(std::span(batch))};
    KVCACHE_RETURN_IF_ERROR(state.socket.Send(frames));
    ++state.next_message;
  }
  state.next_event = events.back().number + 1;
  return absl::OkStatus();
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

const std::string& EventPublisher::endpoint() const { return state_->socket.endpoint(); }

}  // namespace kvcache
