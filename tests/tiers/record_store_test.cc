// The back ends under threads and sanitizers. tests/python has clusters, TLS, kills and full disks.

#include <arpa/inet.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "tiers/support.h"

namespace kvcache::test {
namespace {

using enum KeyStatus;
using enum StoreOp;

class ValkeyServer {
 public:
  ValkeyServer() {
    std::string program = KVCACHE_SOURCE_DIR "/build/valkey/bin/valkey-server";
    if (!std::filesystem::exists(program)) program = "valkey-server";
    const std::string port = std::to_string(FreePort());
    const std::string folder = folder_.path();
    const std::vector<const char*> words = {
        program.c_str(), "--bind", "127.0.0.1", "--port",       port.c_str(), "--save", "",
        "--requirepass", "secret", "--dir",     folder.c_str(), "--logfile",  "log",    nullptr};
    if (!HasValkey() || posix_spawnp(&process_, words[0], nullptr, nullptr,
                                     const_cast<char* const*>(words.data()), environ) != 0) {
      if (std::getenv("KVCACHE_REQUIRE_SERVERS") != nullptr) FAIL("no Valkey");
      SKIP("no Valkey");
    }
    store_ = *OpenStore("valkey://:secret@127.0.0.1:" + port + "?timeout_ms=60000");
  }
  ValkeyServer(const ValkeyServer&) = delete;
  ValkeyServer& operator=(const ValkeyServer&) = delete;
  ~ValkeyServer() { Kill(); }

  const std::shared_ptr<RecordStore>& WhenUp() const {
    Until([&] {
      StoreItem item{"probe"};
      CallStore(*store_, kExists, {&item, 1});
      return item.status == kMissing;
    });
    return store_;
  }

  void Kill() {
    if (process_ <= 0) return;
    kill(process_, SIGKILL);
    waitpid(std::exchange(process_, 0), nullptr, 0);
  }

 private:
  static int FreePort() {
    const int probe = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    REQUIRE(bind(probe, reinterpret_cast<sockaddr*>(&address), size) == 0);
    REQUIRE(getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size) == 0);
    close(probe);
    return ntohs(address.sin_port);
  }

  Folder folder_;
  pid_t process_ = 0;
  std::shared_ptr<RecordStore> store_;
};

// Threads put and get the same keys. A value is its length's low byte throughout, so a torn one
// shows.
void CheckUnderThreads(const std::shared_ptr<RecordStore>& store) {
  const StoreQueue queue = Must(StoreQueue::Create(store, {4, 256, std::chrono::minutes(5)}));
  std::atomic<int> whole = 0;
  std::atomic<int> wrong = 0;
  const auto work = [&](int seed) {
    Random random(seed);
    for (int round = 0; round < 100; ++round) {
      const std::string key = std::to_string(Between(0, 7, random));
      const int64_t length = Between(1, 40'000, random);
      Bytes value(length, static_cast<uint8_t>(length));
      wrong += queue.Submit(kPut, {{key, value}}).Wait()[0].status != kOk;

      Bytes room(40'000);
      const StoreRequest get = queue.Submit(kGet, {{std::to_string(Between(0, 7, random)), room}});
      const StoreItem& item = get.Wait()[0];
      if (item.status == kMissing) continue;
      const bool good = item.status == kOk && item.size > 0 &&
                        std::count(room.begin(), room.begin() + item.size,
                                   static_cast<uint8_t>(item.size)) == item.size;
      ++(good ? whole : wrong);
    }
  };
  {
    const std::jthread threads[] = {std::jthread(work, 1), std::jthread(work, 2),
                                    std::jthread(work, 3)};
  }
  CHECK(wrong == 0);
  CHECK(whole > 50);
}

TEST_CASE("Threads share a directory that keeps evicting", "[stores]") {
  const Folder folder;
  CheckUnderThreads(Must(OpenStore(folder.url() + "?capacity=160KiB")));
  uintmax_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder.path())) {
    if (file.path().extension() != ".usage") bytes += file.file_size();
  }
  CHECK(bytes <= 160 << 10);
}

TEST_CASE("Threads share a Valkey server", "[stores]") {
  const ValkeyServer server;
  CheckUnderThreads(server.WhenUp());
}

TEST_CASE("A Valkey server that dies in mid-transfer raises no signal", "[stores]") {
  ValkeyServer server;
  const std::shared_ptr<RecordStore> store = server.WhenUp();
  Bytes value(16 << 20, 7);
  StoreItem item{"large", value};
  std::atomic<int> puts = 0;
  std::jthread writer([&](const std::stop_token& stop) {
    do {
      CallStore(*store, kPut, {&item, 1});
      ++puts;
    } while (item.status == kOk && !stop.stop_requested());
  });
  Until([&] { return puts > 1; });
  server.Kill();
  writer.join();
  CHECK(item.status == kFailed);
  CHECK(item.error.find("secret") == std::string::npos);
}

TEST_CASE("A call that outlasts its time-out keeps its bytes alive", "[stores]") {
  const auto store = std::make_shared<MemoryStore>();
  store->Edit([](auto& values) { values["a"] = Bytes(64, 1); });
  std::weak_ptr<Bytes> watched;
  {
    const StoreQueue queue = Must(StoreQueue::Create(store, {1, 1, std::chrono::milliseconds(50)}));
    const MemoryStore::Stall stall(*store, kGet);
    // On a busy machine a request can time out before it starts.
    while (store->stalled() == 0) {
      const auto room = std::make_shared<Bytes>(64);
      watched = room;
      const StoreRequest request = queue.Submit(kGet, {{"a", *room}}, room);
      CHECK(request.Wait()[0].status == kTimedOut);
      CHECK(request.Wait()[0].bytes.empty());
    }
    CHECK_FALSE(watched.expired());
  }
  CHECK(watched.expired());
}

TEST_CASE("A store that throws fails its batch", "[stores]") {
  MemoryStore store;
  store.before_item = [](StoreOp, StoreItem&) -> bool { throw std::runtime_error("secret"); };
  StoreItem item{"a"};
  CallStore(store, kExists, {&item, 1});
  CHECK(item.status == kFailed);
  CHECK(item.error == "the store threw an exception");
}

}  // namespace
}  // namespace kvcache::test
