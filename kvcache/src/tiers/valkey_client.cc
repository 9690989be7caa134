#include "tiers/valkey_client.h"

#include <fcntl.h>
#include <valkey/cluster.h>

#include "absl/strings/str_join.h"
#include "errors.h"

namespace kvcache::internal {
namespace {

// A command as libvalkey takes it.
struct Arguments {
  explicit Arguments(const ValkeyCommand& command) : count(static_cast<int>(command.size())) {
    for (const std::string_view word : command) {
      words.push_back(word.empty() ? "" : word.data());  // NOLINT(*-stringview-data-usage)
      sizes.push_back(word.size());
    }
  }

  int count;
  std::vector<const char*> words;
  std::vector<size_t> sizes;
};

ValkeyReply Own(void* reply) { return ValkeyReply(static_cast<valkeyReply*>(reply)); }

timeval TimevalOf(std::chrono::milliseconds time) {
  return {time.count() / 1000, time.count() % 1000 * 1000};
}

// Or a program that the host starts would inherit a connection that is logged in.
void CloseOnExec(const valkeyContext* connection, int /*status*/ = VALKEY_OK) {
  if (connection->err == 0) fcntl(connection->fd, F_SETFD, FD_CLOEXEC);
}

// libvalkey reports a time-out in several ways, so the clock tells whether a failure was one.
class Attempt {
 public:
  explicit Attempt(const ValkeyConfig& config)
      : late_(std::chrono::steady_clock::now() + config.timeout * 9 / 10) {}

  absl::Status Failure(const char* reason) const {
    if (std::chrono::steady_clock::now() >= late_) {
      return absl::DeadlineExceededError("no answer within timeout_ms");
    }
    return absl::UnavailableError(reason);
  }

 private:
  std::chrono::steady_clock::time_point late_;
};

class ServerClient final : public ValkeyClient {
 public:
  explicit ServerClient(const ValkeyConfig& config) : config_(config) {}

  absl::Status Run(std::span<const ValkeyCommand> commands,
                   std::span<ValkeyReply> replies) override {
    if (context_ != nullptr) {
      // The server may have closed an idle connection, or restarted. Then a new one will do.
      absl::Status status = Pipeline(commands, replies);
      if (!absl::IsUnavailable(status)) return status;
    }
    KVCACHE_RETURN_IF_ERROR(Connect());
    return Pipeline(commands, replies);
  }

 private:
  absl::Status Disconnect(absl::Status why) {
    context_.reset();
    return why;
  }

  absl::Status Connect() {
    const timeval timeout = TimevalOf(config_.timeout);
    valkeyOptions options{};
    VALKEY_OPTIONS_SET_TCP(&options, config_.addresses[0].host.c_str(), config_.addresses[0].port);
    options.connect_timeout = options.command_timeout = &timeout;
    const Attempt attempt(config_);
    context_.reset(valkeyConnectWithOptions(&options));
    if (context_ == nullptr) return attempt.Failure("out of memory");
    CloseOnExec(context_.get());
    if (config_.tls != nullptr) config_.tls->Start(context_.get());
    if (context_->err != 0) return Disconnect(attempt.Failure(context_->errstr));

    const std::string database = std::to_string(config_.database);
    std::vector<ValkeyCommand> greeting;
    if (!config_.user.empty()) {
      greeting.push_back({"AUTH", config_.user, config_.password});
    } else if (!config_.password.empty()) {
      greeting.push_back({"AUTH", config_.password});
    }
    if (config_.database != 0) greeting.push_back({"SELECT", database});
    std::vector<ValkeyReply> replies(greeting.size());
    KVCACHE_RETURN_IF_ERROR(Pipeline(greeting, replies));
    for (const ValkeyReply& reply : replies) {
      if (reply->type == VALKEY_REPLY_ERROR) return Disconnect(absl::UnavailableError(reply->str));
    }
    return absl::OkStatus();
  }

  absl::Status Pipeline(std::span<const ValkeyCommand> commands, std::span<ValkeyReply> replies) {
    for (const ValkeyCommand& command : commands) {
      Arguments arguments(command);
      if (valkeyAppendCommandArgv(context_.get(), arguments.count, arguments.words.data(),
                                  arguments.sizes.data()) != VALKEY_OK) {
        return Disconnect(absl::UnavailableError(context_->errstr));
      }
    }
    for (ValkeyReply& reply : replies) {
      const Attempt attempt(config_);
      void* received = nullptr;
      if (valkeyGetReply(context_.get(), &received) != VALKEY_OK || received == nullptr) {
        return Disconnect(attempt.Failure(context_->errstr));
      }
      reply = Own(received);
    }
    return absl::OkStatus();
  }

  const ValkeyConfig& config_;
  std::unique_ptr<valkeyContext, void (*)(valkeyContext*)> context_{nullptr, valkeyFree};
};

class ClusterClient final : public ValkeyClient {
 public:
  explicit ClusterClient(const ValkeyConfig& config) : config_(config) {}

  absl::Status Run(std::span<const ValkeyCommand> commands,
                   std::span<ValkeyReply> replies) override {
    if (context_ == nullptr) KVCACHE_RETURN_IF_ERROR(Connect());
    KVCACHE_RETURN_IF_ERROR(Pipeline(commands, replies));

    // libvalkey follows redirections and failovers only for commands that go one at a time.
    absl::Status status;
    for (size_t i = 0; i < commands.size() && !absl::IsDeadlineExceeded(status); ++i) {
      if (replies[i] != nullptr && replies[i]->type != VALKEY_REPLY_ERROR) continue;
      const Attempt attempt(config_);
      Arguments arguments(commands[i]);
      replies[i] = Own(valkeyClusterCommandArgv(context_.get(), arguments.count,
                                                arguments.words.data(), arguments.sizes.data()));
      if (replies[i] == nullptr) status = attempt.Failure(context_->errstr);
    }
    // If no node that it knows answers, the next call starts again from the URL's.
    if (absl::IsUnavailable(status) && valkeyClusterUpdateSlotmap(context_.get()) != VALKEY_OK) {
      context_.reset();
    }
    return status;
  }

 private:
  absl::Status Connect() {
    const timeval timeout = TimevalOf(config_.timeout);
    const std::string nodes =
        absl::StrJoin(config_.addresses, ",", [](std::string* out, const Url::Address& address) {
          absl::StrAppend(out, address.host, ":", address.port);
        });
    valkeyClusterOptions options{
        .initial_nodes = nodes.c_str(),
        .connect_timeout = &timeout,
        .command_timeout = &timeout,
        .username = config_.user.empty() ? nullptr : config_.user.c_str(),
        .password = config_.password.empty() ? nullptr : config_.password.c_str(),
        .select_db = config_.database,
        .connect_callback = CloseOnExec,
        .tls = config_.tls.get(),
        .tls_init_fn = [](valkeyContext* connection, valkeyTLSContext* tls) {
          return reinterpret_cast<const ValkeyTls*>(tls)->Start(connection);
        }};
    const Attempt attempt(config_);
    context_.reset(valkeyClusterConnectWithOptions(&options));
    if (context_ == nullptr) return attempt.Failure("out of memory");
    if (context_->err == 0) return absl::OkStatus();
    absl::Status status = attempt.Failure(context_->errstr);
    context_.reset();
    return status;
  }

  // Fails only on a time-out. Any other trouble leaves commands with no reply.
  absl::Status Pipeline(std::span<const ValkeyCommand> commands, std::span<ValkeyReply> replies) {
    Attempt attempt(config_);
    bool going = true;
    for (size_t i = 0; going && i < commands.size(); ++i) {
      Arguments arguments(commands[i]);
      going =
          valkeyClusterAppendCommandArgv(context_.get(), arguments.count, arguments.words.data(),
                                         arguments.sizes.data()) == VALKEY_OK;
    }
    for (size_t i = 0; going && i < commands.size(); ++i) {
      attempt = Attempt(config_);
      void* received = nullptr;
      going = valkeyClusterGetReply(context_.get(), &received) == VALKEY_OK;
      replies[i] = Own(received);
    }
    absl::Status status = going ? absl::OkStatus() : attempt.Failure("");
    if (!absl::IsDeadlineExceeded(status)) {
      valkeyClusterReset(context_.get());
      return absl::OkStatus();
    }
    context_.reset();  // A silent node may have been replaced, so the map is read again.
    return status;
  }

  const ValkeyConfig& config_;
  std::unique_ptr<valkeyClusterContext, void (*)(valkeyClusterContext*)> context_{
      nullptr, valkeyClusterFree};
};

}  // namespace

std::unique_ptr<ValkeyClient> ValkeyClient::Create(const ValkeyConfig& config) {
  if (config.cluster) return std::make_unique<ClusterClient>(config);
  return std::make_unique<ServerClient>(config);
}

}  // namespace kvcache::internal
