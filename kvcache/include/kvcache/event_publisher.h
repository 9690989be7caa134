#pragma once

/// @file
/// Publishes a prefix cache's events to cache-aware routers, as vLLM's KV events over ZeroMQ. See
/// docs/monitoring.md.

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kvcache/allocator/prefix.h"
#include "kvcache/quant/macros.h"

namespace kvcache {

/// The socket and the message format of an `EventPublisher`.
struct PublisherOptions {
  /// The ZeroMQ endpoint. A port of `*` binds a free one, which `EventPublisher::endpoint` reports.
  /// Events contain the token ids of prompts and nothing authenticates subscribers, so anyone who
  /// can reach the endpoint can read them.
  std::string endpoint = "tcp://127.0.0.1:5557";
  /// Whether to connect to a subscriber that binds `endpoint`. By default the publisher binds.
  bool connect = false;
  std::string topic{};  ///< The first frame of every message, by which subscribers can filter.
  /// The data-parallel rank to send with every batch of events, 0 or more. With none, it is nil.
  std::optional<int64_t> data_parallel_rank{};
  /// Whether each event is a MessagePack array, as in older vLLM releases, instead of a map.
  bool as_arrays = false;
};

/// Sends prefix events to cache-aware routers, over a ZeroMQ PUB socket in vLLM's format. One
/// thread at a time may use it, in the process that created it.
class KVCACHE_API EventPublisher {
 public:
  /// Loads libzmq.so.5, and binds or connects the socket. Fails with `kFailedPrecondition` if that
  /// library is missing, and with `kInvalidArgument` for a rank out of range or an endpoint that
  /// ZeroMQ refuses, such as a port in use.
  static absl::StatusOr<EventPublisher> Create(const PublisherOptions& options = {});

  /// Takes another publisher's socket. The source may then only be destroyed or assigned to.
  EventPublisher(EventPublisher&&) noexcept;
  /// Closes this publisher's socket as the destructor does, and takes another's.
  EventPublisher& operator=(EventPublisher&&) noexcept;
  /// Closes the socket, after waiting up to a second for published messages to be sent.
  ~EventPublisher();

  /// Sends `events` as one message, without blocking. Pass everything that one `TakeEvents`
  /// returned, from an allocator with `AllocatorOptions::detailed_events`.
  ///
  /// A gap in the events' numbers means that some were dropped. The publisher then sends
  /// `AllBlocksCleared`, so that a router never counts on a block that is gone. Events about
  /// checkpoints are left out. Fails with `kFailedPrecondition` in a forked child, and with
  /// `kInternal` if ZeroMQ cannot send.
  absl::Status Publish(std::span<const PrefixEvent> events);

  /// Returns the endpoint in use, with the chosen port in place of a `*`.
  const std::string& endpoint() const;

 private:
  struct State;
  explicit EventPublisher(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kvcache
