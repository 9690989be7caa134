#include "tiers/valkey_client.h"

#include <fcntl.h>
#include <valkey/cluster.h>

#include <algorithm>
#include <map>
#include <set>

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

absl::Status Silence() { return absl::DeadlineExceededError("no answer within timeout_ms"); }

// libvalkey reports a time-out in several ways, so the clock tells whether a failure was one.
class Attempt {
 public:
  explicit Attempt(const ValkeyConfig& config)
      : late_(std::chrono::steady_clock::now() + config.timeout * 9 / 10) {}

  absl::Status Failure(const char* reason) const {
    if (std::chrono::steady_clock::now() >= late_) {
      return Silence();
    }
    return absl::UnavailableError(reason);
  }

 private:
  std::chrono::steady_clock::time_point late_;
};

// Commands after a failure get no reply, and the connection is then of no further use.
absl::Status Pipeline(const ValkeyConfig& config, valkeyContext& connection,
                      std::span<const ValkeyCommand> commands, std::span<ValkeyReply> replies) {
  for (const ValkeyCommand& command : commands) {
    Arguments arguments(command);
    if (valkeyAppendCommandArgv(&connection, arguments.count, arguments.words.data(),
                                arguments.sizes.data()) != VALKEY_OK) {
      return absl::UnavailableError(connection.errstr);
    }
  }
  for (ValkeyReply& reply : replies) {
    const Attempt attempt(config);
    void* received = nullptr;
    if (valkeyGetReply(&connection, &received) != VALKEY_OK || received == nullptr) {
      return attempt.Failure(connection.errstr);
    }
    reply = Own(received);
  }
  return absl::OkStatus();
}

std::vector<ValkeyOutcome> OutcomesOf(std::vector<ValkeyReply> replies,
                                      const absl::Status& failure) {
  std::vector<ValkeyOutcome> outcomes;
  outcomes.reserve(replies.size());
  for (ValkeyReply& reply : replies) {
    outcomes.push_back(reply != nullptr ? ValkeyOutcome(std::move(reply)) : failure);
  }
  return outcomes;
}

// The second is what a replica says, even to reads, if it may not serve stale data.
bool IsFromReplica(const ValkeyReply& reply) {
  if (reply == nullptr || reply->type != VALKEY_REPLY_ERROR) return false;
  const std::string_view error = reply->str;
  return error.starts_with("READONLY") || error.starts_with("MASTERDOWN");
}

class ServerClient final : public ValkeyClient {
 public:
  explicit ServerClient(const ValkeyConfig& config) : config_(config) {}

  void BeginCall() override { is_silent_ = false; }

  std::vector<ValkeyOutcome> Run(std::span<const ValkeyCommand> commands) override {
    std::vector<ValkeyReply> replies(commands.size());
    const absl::Status status = is_silent_ ? Silence() : Exchange(commands, replies);
    is_silent_ = absl::IsDeadlineExceeded(status);
    return OutcomesOf(std::move(replies), status);
  }

 private:
  absl::Status Exchange(std::span<const ValkeyCommand> commands, std::span<ValkeyReply> replies) {
    if (context_ != nullptr) {
      // The server may have closed an idle connection, or restarted, or a failover may have given
      // its address to another. Then a new connection will do.
      absl::Status status = Send(commands, replies);
      if (context_ != nullptr || absl::IsDeadlineExceeded(status)) return status;
    }
    KVCACHE_RETURN_IF_ERROR(Connect());
    return Send(commands, replies);
  }

  absl::Status Send(std::span<const ValkeyCommand> commands, std::span<ValkeyReply> replies) {
    absl::Status status = Pipeline(config_, *context_, commands, replies);
    if (!status.ok() || std::ranges::any_of(replies, IsFromReplica)) context_.reset();
    return status;
  }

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
    KVCACHE_RETURN_IF_ERROR(Send(greeting, replies));
    for (const ValkeyReply& reply : replies) {
      if (reply->type == VALKEY_REPLY_ERROR) return Disconnect(absl::UnavailableError(reply->str));
    }
    return absl::OkStatus();
  }

  const ValkeyConfig& config_;
  std::unique_ptr<valkeyContext, void (*)(valkeyContext*)> context_{nullptr, valkeyFree};
  bool is_silent_ = false;
};

// Each node has a pipeline of its own. libvalkey's for a whole cluster ends at the first failure.
class ClusterClient final : public ValkeyClient {
 public:
  explicit ClusterClient(const ValkeyConfig& config) : config_(config) {}

  void BeginCall() override {
    // A silent node may have been replaced.
    if (!silent_nodes_.empty()) ReadMapAgain();
    silent_nodes_.clear();
    is_silent_ = false;
  }

  std::vector<ValkeyOutcome> Run(std::span<const ValkeyCommand> commands) override {
    std::vector<ValkeyReply> replies(commands.size());
    if (context_ == nullptr) {
      const absl::Status status = is_silent_ ? Silence() : Connect();
      is_silent_ = absl::IsDeadlineExceeded(status);
      if (!status.ok()) return OutcomesOf(std::move(replies), status);
    }
    std::map<valkeyClusterNode*, std::vector<size_t>> shares;
    for (size_t i = 0; i < commands.size(); ++i) shares[NodeOf(commands[i])].push_back(i);
    for (const auto& [node, share] : shares) {
      if (node != nullptr && !IsSilent(node)) SendShare(*node, share, commands, replies);
    }

    std::vector<ValkeyOutcome> outcomes;
    outcomes.reserve(commands.size());
    bool failed = false;
    for (size_t i = 0; i < commands.size(); ++i) {
      const bool answered = replies[i] != nullptr && replies[i]->type != VALKEY_REPLY_ERROR;
      outcomes.push_back(answered ? std::move(replies[i]) : SendAlone(commands[i]));
      failed = failed || absl::IsUnavailable(outcomes.back().status());
    }
    if (failed) ReadMapAgain();
    return outcomes;
  }

 private:
  // Null if no node serves its slot. Reading the map replaces every node.
  valkeyClusterNode* NodeOf(const ValkeyCommand& command) const {
    // NOLINTNEXTLINE(*-stringview-data-usage)
    return valkeyClusterGetNodeByKey(context_.get(), const_cast<char*>(command[1].data()));
  }

  bool IsSilent(const valkeyClusterNode* node) const {
    return node != nullptr && silent_nodes_.contains(node->addr);
  }

  // If no node that it knows answers, it starts again from the URL's.
  void ReadMapAgain() {
    if (context_ != nullptr && valkeyClusterUpdateSlotmap(context_.get()) != VALKEY_OK)
      context_.reset();
  }

  void SendShare(valkeyClusterNode& node, std::span<const size_t> share,
                 std::span<const ValkeyCommand> commands, std::span<ValkeyReply> replies) {
    std::vector<ValkeyCommand> own;
    for (const size_t i : share) own.push_back(commands[i]);
    std::vector<ValkeyReply> received(share.size());
    const Attempt attempt(config_);
    valkeyContext* connection = valkeyClusterGetValkeyContext(context_.get(), &node);
    const absl::Status status = connection != nullptr && connection->err == 0
                                    ? Pipeline(config_, *connection, own, received)
                                    : attempt.Failure("");
    for (size_t i = 0; i < share.size(); ++i) replies[share[i]] = std::move(received[i]);
    if (!status.ok()) valkeyFree(std::exchange(node.con, nullptr));
    if (absl::IsDeadlineExceeded(status)) silent_nodes_.insert(node.addr);
  }

  // libvalkey follows redirections and failovers only for commands that go one at a time.
  ValkeyOutcome SendAlone(const ValkeyCommand& command) {
    if (IsSilent(NodeOf(command))) return Silence();
    const Attempt attempt(config_);
    Arguments arguments(command);
    ValkeyReply reply = Own(valkeyClusterCommandArgv(
        context_.get(), arguments.count, arguments.words.data(), arguments.sizes.data()));
    if (reply != nullptr) return reply;
    absl::Status status = attempt.Failure(context_->errstr);
    // A node whose connection is sound has only passed the command on.
    const valkeyClusterNode* node = NodeOf(command);
    if (absl::IsDeadlineExceeded(status) && node != nullptr &&
        (node->con == nullptr || node->con->err != 0)) {
      silent_nodes_.insert(node->addr);
    }
    return status;
  }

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

  const ValkeyConfig& config_;
  std::unique_ptr<valkeyClusterContext, void (*)(valkeyClusterContext*)> context_{
      nullptr, valkeyClusterFree};
  bool is_silent_ = false;              // None of the URL's nodes answered.
  std::set<std::string> silent_nodes_;  // By address.
};

}  // namespace

std::unique_ptr<ValkeyClient> ValkeyClient::Create(const ValkeyConfig& config) {
  if (config.cluster) return std::make_unique<ClusterClient>(config);
  return std::make_unique<ServerClient>(config);
}

}  // namespace kvcache::internal
