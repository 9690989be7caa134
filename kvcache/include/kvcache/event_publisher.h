#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kvcache/allocator/prefix.h"
#include "kvcache/quant/macros.h"

namespace kvcache {

struct PublisherOptions {
  // A port of * takes a free one. Events hold prompts' tokens, and nothing authenticates readers.
  std::string endpoint = "tcp://127.0.0.1:5557";
  bool connect = false;  // To a subscriber that binds. By default the publisher binds.
  std::string topic{};
  std::optional<int64_t> data_parallel_rank{};
  bool as_arrays = false;  // Each event is an array, as in older vLLMs, and not a map.
};

// Sends prefix events to cache-aware routers, over ZeroMQ in vLLM's format. One thread at a time
// may use it, in the process that made it.
class KVCACHE_API EventPublisher {
 public:
  // It loads libzmq.so.5, and gives kFailedPrecondition if there is none.
  static absl::StatusOr<EventPublisher> Create(const PublisherOptions& options = {});

  EventPublisher(EventPublisher&&) noexcept;
  EventPublisher& operator=(EventPublisher&&) noexcept;
  // It waits up to a second for subscribers to get what was published.
  ~EventPublisher();

  // Sends all that one TakeEvents gave, of an allocator with `detailed_events`, as one message. It
  // never waits. After a gap in their numbers it says that all was cleared, so that a router knows
  // too little and never too much. Checkpoints are left out.
  absl::Status Publish(std::span<const PrefixEvent> events);

  // With the port that was chosen.
  const std::string& endpoint() const;

 private:
  struct State;
  explicit EventPublisher(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kvcache
