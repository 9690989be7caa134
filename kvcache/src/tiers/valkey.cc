// One string a key, on a Valkey or Redis server or cluster. The server's maxmemory bounds it.

#include <csignal>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "errors.h"
#include "tiers/back_ends.h"
#include "tiers/store_call.h"
#include "tiers/valkey_client.h"

namespace kvcache::internal {
namespace {

// libvalkey copies a whole pipeline into one buffer.
constexpr size_t kPipelineBytes = size_t{4} << 20;
constexpr size_t kPipelineCommands = 1024;
// A server hangs up on a longer value, unless its proto-max-bulk-len is raised.
constexpr size_t kUsualValueBytes = size_t{512} << 20;
// libvalkey's cluster client holds a command's length in an int.
constexpr size_t kMaxValueBytes = size_t{2047} << 20;

// A large value goes alone, so that a server which refuses it takes no other with it.
size_t PipelineLength(std::span<const StoreItem> items) {
  size_t count = 1;
  for (size_t bytes = items[0].bytes.size(); count < std::min(items.size(), kPipelineCommands);
       ++count) {
    bytes += items[count].bytes.size();
    if (bytes > kPipelineBytes) break;
  }
  return count;
}

// libvalkey's write to a server that has died raises SIGPIPE, which would end the host.
class NoSigpipe {
 public:
  NoSigpipe() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_, &before_);
  }
  NoSigpipe(const NoSigpipe&) = delete;
  NoSigpipe& operator=(const NoSigpipe&) = delete;
  ~NoSigpipe() {
    if (sigismember(&before_, SIGPIPE) == 1) return;
    const timespec at_once{};
    sigtimedwait(&pipe_, nullptr, &at_once);
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }

 private:
  sigset_t pipe_{};
  sigset_t before_{};
};

class Valkey final : public RecordStore {
 public:
  Valkey(ValkeyConfig config, std::string name)
      : config_(std::move(config)), name_(std::move(name)) {}

  void Put(std::span<StoreItem> items) override { Call("SET", StoreOp::kPut, items); }
  void Get(std::span<StoreItem> items) override { Call("GET", StoreOp::kGet, items); }
  // Unlike EXISTS, TOUCH counts as a use.
  void Exists(std::span<StoreItem> items) override { Call("TOUCH", StoreOp::kExists, items); }
  std::string Name() const override { return name_; }

 private:
  void Call(std::string_view verb, StoreOp op, std::span<StoreItem> items) {
    const NoSigpipe no_sigpipe;
    std::unique_ptr<ValkeyClient> client = TakeClient();
    client->BeginCall();
    while (!items.empty()) {
      const size_t first_bytes = op == StoreOp::kPut ? items[0].bytes.size() : 0;
      if (first_bytes > kMaxValueBytes) {
        Fail(items[0], KeyStatus::kFailed,
             absl::StrCat("value: got ", first_bytes, " bytes, needs at most ", kMaxValueBytes));
        items = items.subspan(1);
        continue;
      }
      const size_t count = PipelineLength(items);
      std::vector<std::string> keys(count);
      std::vector<ValkeyCommand> commands(count);
      for (size_t i = 0; i < count; ++i) {
        keys[i] = "kvcache:" + items[i].key;
        commands[i] = {verb, keys[i]};
        if (op != StoreOp::kPut) continue;
        commands[i].emplace_back(reinterpret_cast<const char*>(items[i].bytes.data()),
                                 items[i].bytes.size());
      }
      const std::vector<ValkeyOutcome> outcomes = client->Run(commands);
      for (size_t i = 0; i < count; ++i) Answer(op, outcomes[i], items[i]);
      if (first_bytes > kUsualValueBytes && items[0].status == KeyStatus::kFailed) {
        absl::StrAppend(&items[0].error, "; a value of ", first_bytes,
                        " bytes needs the server's proto-max-bulk-len and "
                        "client-query-buffer-limit to be larger");
      }
      items = items.subspan(count);
    }
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(client));
  }

  std::unique_ptr<ValkeyClient> TakeClient() {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return ValkeyClient::Create(config_);
    std::unique_ptr<ValkeyClient> client = std::move(idle_.back());
    idle_.pop_back();
    return client;
  }

  void Answer(StoreOp op, const ValkeyOutcome& outcome, StoreItem& item) const {
    const absl::Status& status = outcome.status();
    const valkeyReply* reply = outcome.ok() ? outcome->get() : nullptr;
    if (reply == nullptr) {
      Fail(item, absl::IsDeadlineExceeded(status) ? KeyStatus::kTimedOut : KeyStatus::kFailed,
           Censored(std::string(status.message())));
    } else if (reply->type == VALKEY_REPLY_ERROR) {
      std::string error = reply->str;
      if (error.starts_with("MOVED")) error = "the server is in a cluster: add ?cluster=true";
      Fail(item, error.starts_with("OOM") ? KeyStatus::kFull : KeyStatus::kFailed, Censored(error));
    } else if (op == StoreOp::kPut && reply->type == VALKEY_REPLY_STATUS) {
      item.status = KeyStatus::kOk;
    } else if (op == StoreOp::kGet && reply->type == VALKEY_REPLY_STRING) {
      Deliver(item, {reinterpret_cast<const uint8_t*>(reply->str), reply->len});
    } else if (op == StoreOp::kGet && reply->type == VALKEY_REPLY_NIL) {
      item.status = KeyStatus::kMissing;
    } else if (op == StoreOp::kExists && reply->type == VALKEY_REPLY_INTEGER) {
      item.status = reply->integer != 0 ? KeyStatus::kOk : KeyStatus::kMissing;
    } else {
      Fail(item, KeyStatus::kFailed, "a reply of the wrong type");
    }
  }

  // A server that does not know a command quotes its arguments, perhaps cut short.
  std::string Censored(std::string error) const {
    error.resize(std::min(error.size(), error.find(", with args")));
    return absl::StrReplaceAll(error, {{config_.password, "***"}, {config_.user, "***"}});
  }

  const ValkeyConfig config_;
  const std::string name_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<ValkeyClient>> idle_;  // At most one for each caller at a time.
};

absl::StatusOr<ValkeyConfig> ConfigOf(const Url& url) {
  const bool tls = url.scheme == "valkeys" || url.scheme == "rediss";
  std::vector<std::string> options = {"cluster", "timeout_ms", "password_env"};
  if (tls) options.insert(options.end(), {"ca", "cert", "key", "server_name"});
  KVCACHE_RETURN_IF_ERROR(url.AllowOptions(options));

  ValkeyConfig config{url.addresses, url.user, url.password};
  if (!absl::SimpleAtob(url.Option("cluster", "false"), &config.cluster)) {
    return Invalid("cluster: needs true or false");
  }
  if (config.addresses.empty() || (config.addresses.size() > 1 && !config.cluster)) {
    return Invalid("url: got ", config.addresses.size(),
                   " hosts, needs one, or several with ?cluster=true");
  }
  for (Url::Address& address : config.addresses) {
    if (address.port == 0) address.port = 6379;
  }
  if (url.path.size() > 1 &&
      (!absl::SimpleAtoi(url.path.substr(1), &config.database) || config.database < 0)) {
    return Invalid("url: got a path, needs none or a database's number");
  }
  int timeout = 0;
  if (!absl::SimpleAtoi(url.Option("timeout_ms", "2000"), &timeout) || timeout < 1) {
    return Invalid("timeout_ms: needs a whole number, 1 or more");
  }
  config.timeout = std::chrono::milliseconds(timeout);
  if (const std::string variable = url.Option("password_env"); !variable.empty()) {
    const char* password = std::getenv(variable.c_str());
    if (password == nullptr || *password == '\0') {
      return Invalid("password_env: needs the name of an environment variable that is set");
    }
    // The URL's lone word, if it has one, is then the user.
    if (config.user.empty()) config.user = config.password;
    config.password = password;
  }
  if (tls) {
    KVCACHE_ASSIGN_OR_RETURN(config.tls, ValkeyTls::Create(url));
  }
  return config;
}

}  // namespace

absl::StatusOr<std::shared_ptr<RecordStore>> OpenValkey(const Url& url) {
  KVCACHE_ASSIGN_OR_RETURN(ValkeyConfig config, ConfigOf(url));
  std::string name = absl::StrCat(
      url.scheme, "://",
      absl::StrJoin(config.addresses, ",", [](std::string* out, const Url::Address& address) {
        const bool ipv6 = address.host.find(':') != std::string::npos;
        absl::StrAppend(out, ipv6 ? "[" : "", address.host, ipv6 ? "]:" : ":", address.port);
      }));
  if (config.database != 0) absl::StrAppend(&name, "/", config.database);
  return std::make_shared<Valkey>(std::move(config), std::move(name));
}

}  // namespace kvcache::internal
