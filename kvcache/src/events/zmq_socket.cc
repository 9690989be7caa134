#include "events/zmq_socket.h"

#include <dlfcn.h>

#include <array>
#include <cerrno>
#include <tuple>

#include "errors.h"

namespace kvcache::internal {
namespace {

// These and the prototypes below are part of libzmq's stable ABI.
constexpr char kLibrary[] = "libzmq.so.5";
constexpr int kPub = 1;
constexpr int kDontWait = 1;
constexpr int kSendMore = 2;
constexpr int kLinger = 17;
constexpr int kSendHighWaterMark = 23;
constexpr int kLastEndpoint = 32;

constexpr int kLingerMilliseconds = 1000;
constexpr int kWaitingMessages = 100000;  // For each subscriber.

}  // namespace

struct ZmqSocket::Library {
  template <class Function>
  Function* Find(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(handle, name));
  }

  void* handle;  // It stays loaded.
  void* (*new_context)() = Find<void*()>("zmq_ctx_new");
  int (*end_context)(void*) = Find<int(void*)>("zmq_ctx_term");
  void* (*socket)(void*, int) = Find<void*(void*, int)>("zmq_socket");
  int (*close)(void*) = Find<int(void*)>("zmq_close");
  int (*set)(void*, int, const void*,
             size_t) = Find<int(void*, int, const void*, size_t)>("zmq_setsockopt");
  int (*get)(void*, int, void*, size_t*) = Find<int(void*, int, void*, size_t*)>("zmq_getsockopt");
  int (*bind)(void*, const char*) = Find<int(void*, const char*)>("zmq_bind");
  int (*connect)(void*, const char*) = Find<int(void*, const char*)>("zmq_connect");
  int (*send)(void*, const void*, size_t,
              int) = Find<int(void*, const void*, size_t, int)>("zmq_send");
  const char* (*describe)(int) = Find<const char*(int)>("zmq_strerror");
};

const ZmqSocket::Library* ZmqSocket::Load() {
  void* handle = dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) return nullptr;
  static const Library kLoaded{handle};
  return &kLoaded;
}

ZmqSocket::ZmqSocket(const Library& zmq)
    : zmq_(&zmq),
      context_(zmq.new_context(), zmq.end_context),
      socket_(zmq.socket(context_.get(), kPub), zmq.close) {}

ZmqSocket::~ZmqSocket() {
  if (process_ == getpid()) return;
  // A forked child has none of ZeroMQ's threads, and would wait for them for ever.
  std::ignore = socket_.release();
  std::ignore = context_.release();
}

absl::StatusOr<ZmqSocket> ZmqSocket::Open(const std::string& endpoint, bool connect) {
  if (endpoint.find('\0') != std::string::npos)
    return Invalid("endpoint: got a NUL in it, needs one such as tcp://127.0.0.1:5557");
  const Library* zmq = Load();
  if (zmq == nullptr) {
    return Error(absl::StatusCode::kFailedPrecondition, "a publisher needs ", kLibrary,
                 ", which the package libzmq5 or zeromq has");
  }
  ZmqSocket made(*zmq);
  void* socket = made.socket_.get();
  std::array<char, 1024> chosen{};
  size_t size = chosen.size();
  if (socket == nullptr || zmq->set(socket, kLinger, &kLingerMilliseconds, sizeof(int)) != 0 ||
      zmq->set(socket, kSendHighWaterMark, &kWaitingMessages, sizeof(int)) != 0 ||
      (connect ? zmq->connect : zmq->bind)(socket, endpoint.c_str()) != 0 ||
      zmq->get(socket, kLastEndpoint, chosen.data(), &size) != 0) {
    return Invalid("endpoint: got \"", endpoint, "\", which ZeroMQ cannot ",
                   connect ? "connect to: " : "bind: ", zmq->describe(errno));
  }
  made.endpoint_ = chosen.data();
  return made;
}

absl::Status ZmqSocket::Send(std::span<const std::span<const std::byte>> frames) {
  if (process_ != getpid()) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "the publisher is the parent process's; a forked child needs one of its own");
  }
  for (const std::span<const std::byte>& frame : frames) {
    const int flags = kDontWait | (&frame != &frames.back() ? kSendMore : 0);
    while (zmq_->send(socket_.get(), frame.data(), frame.size(), flags) < 0) {
      if (errno != EINTR)
        return Error(absl::StatusCode::kInternal, "ZeroMQ could not send: ", zmq_->describe(errno));
    }
  }
  return absl::OkStatus();
}

}  // namespace kvcache::internal
