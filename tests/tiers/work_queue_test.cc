// Waits with a limit, and what a forked child sees of its parent's threads.

#include <sys/wait.h>
#include <unistd.h>

#include "tiers/tier_support.h"

namespace kvcache::test {
namespace {

bool HoldsInForkedChild(const std::function<bool()>& check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(check() ? 0 : 1);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST_CASE("a wait with a limit leaves its request and its fetch pending") {
  using std::chrono::milliseconds;
  const auto store = std::make_shared<MemoryStore>();
  const StoreQueue queue = Must(StoreQueue::Create(store, {.timeout = std::chrono::minutes(5)}));
  Node node(store, {});
  const Tokens tokens = TokensOf(200);
  auto stall = std::make_unique<MemoryStore::Stall>(*store, StoreOp::kExists);
  const StoreRequest request = queue.Submit(StoreOp::kExists, {{"a"}});
  const StoreFetch fetch = Must(node.tier.Fetch({tokens}));
  for (const milliseconds patience : {milliseconds::min(), milliseconds(2)}) {
    CHECK_FALSE(request.WaitFor(patience));
    CHECK_FALSE(fetch.WaitFor(patience));
  }
  stall.reset();
  CHECK(request.WaitFor(milliseconds::max()));
  CHECK(fetch.WaitFor(milliseconds::max()));
  CHECK(request.Wait()[0].status == KeyStatus::kMissing);
}

TEST_CASE("a forked child is refused its parent's queue, and can destroy that and a tier") {
  const auto store = std::make_shared<MemoryStore>();
  auto queue = std::make_unique<StoreQueue>(
      Must(StoreQueue::Create(store, {.timeout = std::chrono::minutes(5)})));
  auto node = std::make_unique<Node>(store, Node::Options{});
  auto stall = std::make_unique<MemoryStore::Stall>(*store, StoreOp::kExists);
  const StoreRequest running = queue->Submit(StoreOp::kExists, {{"a"}});
  Until([&] { return store->stalled() == 1; });

  CHECK(HoldsInForkedChild([&] {
    const auto is_refused = [](const StoreRequest& request) {
      const StoreItem& item = request.Wait()[0];
      return item.status == KeyStatus::kFailed && item.error.find("forked") != std::string::npos;
    };
    const bool refused =
        is_refused(running) && is_refused(queue->Submit(StoreOp::kExists, {{"b"}}));
    queue.reset();
    node.reset();
    return refused;
  }));
  stall.reset();
  CHECK(running.Wait()[0].status == KeyStatus::kMissing);
}

}  // namespace
}  // namespace kvcache::test
