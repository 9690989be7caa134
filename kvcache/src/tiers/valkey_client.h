#pragma once

// libvalkey's two blocking clients behind one interface. It has all the protocol and routing.

#include <valkey/valkey.h>

#include <chrono>
#include <span>

#include "tiers/valkey_tls.h"

namespace kvcache::internal {

struct ValkeyConfig {
  std::vector<Url::Address> addresses;
  std::string user;
  std::string password;
  int database = 0;
  bool cluster = false;
  std::chrono::milliseconds timeout{};  // For connecting, and for each read and write.
  std::shared_ptr<ValkeyTls> tls;
};

using ValkeyCommand = std::vector<std::string_view>;

struct FreeValkeyReply {
  void operator()(valkeyReply* reply) const { freeReplyObject(reply); }
};
using ValkeyReply = std::unique_ptr<valkeyReply, FreeValkeyReply>;

// A reply, or else kDeadlineExceeded or kUnavailable, in words that may come from the server.
using ValkeyOutcome = absl::StatusOr<ValkeyReply>;

// For one thread at a time. It connects when it has to.
class ValkeyClient {
 public:
  // `config` must outlive the client.
  static std::unique_ptr<ValkeyClient> Create(const ValkeyConfig& config);
  virtual ~ValkeyClient() = default;

  // A server that has timed out is not asked again until this is called: one time-out is enough
  // for a call of the store.
  virtual void BeginCall() = 0;

  // Pipelines commands that are safe to repeat. The second word of each is its key, and ends in a
  // null.
  virtual std::vector<ValkeyOutcome> Run(std::span<const ValkeyCommand> commands) = 0;
};

}  // namespace kvcache::internal
