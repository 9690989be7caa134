#pragma once

#include <unistd.h>

#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace kvcache::internal {

// A ZeroMQ PUB socket, with a context of its own.
class ZmqSocket {
 public:
  static absl::StatusOr<ZmqSocket> Open(const std::string& endpoint, bool connect);

  ZmqSocket(ZmqSocket&&) noexcept = default;
  ZmqSocket& operator=(ZmqSocket&&) = delete;
  ~ZmqSocket();

  // One message. A subscriber that is too far behind loses it.
  absl::Status Send(std::span<const std::span<const std::byte>> frames);

  const std::string& endpoint() const { return endpoint_; }

 private:
  struct Library;
  using Handle = std::unique_ptr<void, int (*)(void*)>;

  explicit ZmqSocket(const Library& zmq);
  static const Library* Load();

  const Library* zmq_;
  Handle context_;  // It ends after the socket.
  Handle socket_;
  std::string endpoint_;
  pid_t process_ = getpid();
};

}  // namespace kvcache::internal
