#include "threaded.h"

#include <algorithm>
#include <future>
#include <thread>
#include <unordered_set>

#include "process_bound.h"

namespace kvcache::python {
namespace {

thread_local nb::handle running_callback;
std::thread::id exiting_thread;  // From CloseAll on.

}  // namespace

// The object's destructor waits for calls that nothing can interrupt, so it runs on a thread of its
// own, the closer, and whoever closes waits for that. The GIL guards all here but `object`, which
// is the closer's once that has started.
struct Lifetime::State : std::enable_shared_from_this<State> {
  // Owns each state until its object is destroyed. So a forked child frees none of its parent's.
  static std::unordered_set<std::shared_ptr<State>>& Living() {
    static auto* const living = new std::unordered_set<std::shared_ptr<State>>;
    return *living;
  }

  ~State() {
    if (process != getpid()) std::construct_at(&closer);  // It names no thread of this process.
    if (closer.joinable()) closer.detach();
  }

  // Returns whether this thread can wait for the closer.
  bool StartClosing() {
    if (process != getpid()) return false;
    closed = true;
    if (uses > 0) return false;
    if (IsFinalizing()) {
      // Threads that wanted the GIL sleep for good, and cannot be joined.
      if (kept.empty() && !started) object.reset();
      return false;
    }
    if (!std::exchange(started, true)) {
      try {
        closer = std::thread([self = shared_from_this()] { self->Destroy(); });
      } catch (const std::exception&) {
        const ReleasedGil released;
        Destroy();
      }
    }
    return closer.get_id() != std::this_thread::get_id() &&
           std::ranges::none_of(kept, [](nb::handle one) { return one.is(running_callback); });
  }

  // Without the GIL.
  void Destroy() {
    object.reset();
    if (IsFinalizing()) return;
    {
      const HeldGil held;
      for (nb::object& one : std::exchange(kept, {})) {
        RunOrSleepAtExit([&] { Py_DecRef(one.release().ptr()); });
      }
      Living().erase(shared_from_this());
    }
    destroyed.set_value();
  }

  bool WaitFor(std::chrono::milliseconds patience) const {
    return is_destroyed.wait_for(patience) == std::future_status::ready;
  }

  // After WaitFor has given true.
  void JoinCloser() {
    std::thread ending = std::move(closer);
    const ReleasedGil released;
    if (ending.joinable()) ending.join();
  }

  void Close() {
    if (!StartClosing()) return;
    const std::vector<nb::object> freed_on_this_thread = kept;
    try {
      WaitInterruptibly([&](std::chrono::milliseconds slice) { return WaitFor(slice); });
    } catch (const nb::python_error&) {
      interrupted = true;
      throw;
    }
    JoinCloser();
  }

  // For destructors. They cannot raise, and the collector may run one while its thread holds a lock
  // that a callback needs, so the wait has a limit.
  void CloseBriefly() {
    if (!StartClosing() || interrupted) return;
    const std::vector<nb::object> freed_on_this_thread = kept;
    {
      const ReleasedGil released;
      if (!WaitFor(std::chrono::seconds(1))) return;
    }
    JoinCloser();
  }

  std::shared_ptr<void> object;
  std::vector<nb::object> kept;
  const pid_t process = getpid();
  int uses = 0;
  bool closed = false;
  bool started = false;
  bool interrupted = false;  // The user gave up waiting once, so only `close` waits again.
  std::thread closer;
  std::promise<void> destroyed;
  const std::shared_future<void> is_destroyed = destroyed.get_future();
};

Lifetime::Lifetime(std::shared_ptr<void> object, std::vector<nb::object> kept)
    : state_(std::make_shared<State>()) {
  State::Living().insert(state_);
  state_->object = std::move(object);
  state_->kept = std::move(kept);
}

Lifetime::~Lifetime() {
  if (!state_->started) state_->CloseBriefly();
}

void Lifetime::Close() { state_->Close(); }

int Lifetime::Traverse(visitproc visit, void* argument) const {
  for (const nb::object& one : state_->kept) {
    if (const int result = visit(one.ptr(), argument)) return result;
  }
  return 0;
}

void Lifetime::CloseAll() {
  exiting_thread = std::this_thread::get_id();
  std::vector<std::shared_ptr<State>> closing(State::Living().begin(), State::Living().end());
  std::erase_if(closing, [](const auto& state) { return state->kept.empty() && !state->closed; });
  for (const std::shared_ptr<State>& state : closing) state->StartClosing();
  for (const std::shared_ptr<State>& state : closing) {
    if (!state->interrupted) state->Close();
  }
}

Lifetime::Use::Use(const Lifetime& lifetime) : state_(lifetime.state_) {
  CheckProcess(state_->process);
  if (state_->closed) {
    if (exiting_thread == std::thread::id() || exiting_thread == std::this_thread::get_id()) {
      throw nb::value_error("it is closed");
    }
    // This ends a daemon thread in silence. Python aborts if one is printing when it finalizes.
    PyErr_SetNone(PyExc_SystemExit);
    throw nb::python_error();
  }
  ++state_->uses;
}

Lifetime::Use::~Use() {
  if (--state_->uses == 0 && state_->closed) state_->CloseBriefly();
}

void* Lifetime::Use::object() const { return state_->object.get(); }

Lifetime::InCallback::InCallback(nb::handle callback)
    : outer_(std::exchange(running_callback, callback)) {}

Lifetime::InCallback::~InCallback() { running_callback = outer_; }

}  // namespace kvcache::python
