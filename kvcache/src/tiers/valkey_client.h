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

// For one thread at a time. It connects when it has to.
class ValkeyClient {
 public:
  // `config` must outlive the client.
  static std::unique_ptr<ValkeyClient> Create(const ValkeyConfig& config);
  virtual ~ValkeyClient() = default;

  // Pipelines commands that are safe to repeat, and gives each its reply. If any is left with none,
  // the result is kDeadlineExceeded or kUnavailable, in words that may come from the server.
  virtual absl::Status Run(std::span<const ValkeyCommand> commands,
                           std::span<ValkeyReply> replies) = 0;
};

}  // namespace kvcache::internal
