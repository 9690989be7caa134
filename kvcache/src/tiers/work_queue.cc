#include "tiers/work_queue.h"

#include <algorithm>
#include <csignal>
#include <list>
#include <tuple>

#include "errors.h"

namespace kvcache::internal {

constexpr std::chrono::hours kLongestTimeout(24);

Task::~Task() {
  // Destroying a condition variable waits for its waiters, which a forked child does not have.
  if (!IsAtHome()) std::construct_at(&settled_);
}

Task::State Task::Settle(State state) {
  if (!IsAtHome()) return state_ == State::kPending ? State::kDropped : state_;
  const std::scoped_lock lock(mutex_);
  if (state_ == State::kPending) {
    state_ = Clock::now() < deadline_ ? state : State::kTimedOut;
    if (state_ != State::kPending) settled_.notify_all();
  }
  return state_;
}

Task::State Task::Poll() { return Settle(State::kPending); }

Task::State Task::Wait() { return WaitUntil(Clock::time_point::max()); }

Task::State Task::WaitFor(std::chrono::milliseconds patience) {
  // No time-out is longer, and the clock would overflow.
  return WaitUntil(Clock::now() +
                   std::clamp<std::chrono::milliseconds>(patience, {}, kLongestTimeout));
}

Task::State Task::WaitUntil(Clock::time_point limit) {
  if (!IsAtHome()) return Poll();
  std::unique_lock lock(mutex_);
  const auto is_settled = [&] { return state_ != State::kPending; };
  if (!settled_.wait_until(lock, std::min(limit, deadline_), is_settled) && deadline_ <= limit) {
    state_ = State::kTimedOut;
  }
  return state_;
}

// Unlike a deque, an empty one allocates nothing, which a destructor needs.
using TaskList = std::list<std::shared_ptr<Task>>;

struct WorkQueue::Shared {
  std::mutex mutex;
  std::condition_variable changed;
  TaskList waiting;
  bool closed = false;
};

struct WorkQueue::Crew {
  std::shared_ptr<Shared> shared = std::make_shared<Shared>();
  std::vector<std::thread> threads;
};

WorkQueue::WorkQueue(const QueueOptions& options)
    : options_(options), crew_(std::make_unique<Crew>()) {}

absl::StatusOr<std::shared_ptr<WorkQueue>> WorkQueue::Create(const QueueOptions& options) {
  constexpr int kMaxThreads = 64;
  if (options.threads < 1 || options.threads > kMaxThreads) {
    return Invalid("threads: got ", options.threads, ", needs 1 to ", kMaxThreads);
  }
  if (options.max_waiting < 1) {
    return Invalid("max_waiting: got ", options.max_waiting, ", needs 1 or more");
  }
  if (options.timeout.count() < 1 || options.timeout > kLongestTimeout) {
    return Invalid("timeout: got ", options.timeout.count(), " ms, needs 1 ms to a day");
  }

  std::shared_ptr<WorkQueue> queue(new WorkQueue(options));
  Crew& crew = *queue->crew_;
  crew.threads.reserve(options.threads);
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  // A crash handler must still see these.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  absl::Status status;
  try {
    while (std::ssize(crew.threads) < options.threads) {
      crew.threads.emplace_back(Serve, crew.shared);
    }
  } catch (const std::exception& error) {
    status = Error(absl::StatusCode::kUnavailable, "threads: could not start one: ", error.what());
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  KVCACHE_RETURN_IF_ERROR(status);
  return queue;
}

WorkQueue::~WorkQueue() {
  if (!home_.IsHere()) {
    std::ignore = crew_.release();
    return;
  }
  Shared& shared = *crew_->shared;
  TaskList unstarted;
  {
    const std::scoped_lock lock(shared.mutex);
    shared.closed = true;
    unstarted.swap(shared.waiting);
  }
  shared.changed.notify_all();
  for (const std::shared_ptr<Task>& task : unstarted) task->Drop();
  for (std::thread& thread : crew_->threads) {
    // A store in a garbage-collected language can end up destroying its own queue.
    if (thread.get_id() == std::this_thread::get_id()) {
      thread.detach();
    } else {
      thread.join();
    }
  }
}

void WorkQueue::Submit(const std::shared_ptr<Task>& task) {
  task->home_ = home_;
  if (!home_.IsHere()) return;  // The task now counts as dropped.
  Shared& shared = *crew_->shared;
  task->deadline_ = Clock::now() + options_.timeout;
  TaskList settled;  // Destroyed outside the lock.
  const std::scoped_lock lock(shared.mutex);
  TaskList& waiting = shared.waiting;
  while (!waiting.empty() && waiting.front()->Poll() != Task::State::kPending) {
    settled.splice(settled.end(), waiting, waiting.begin());
  }
  if (std::ssize(waiting) >= options_.max_waiting) return task->Drop();
  waiting.push_back(task);
  shared.changed.notify_one();
}

void WorkQueue::Serve(const std::shared_ptr<Shared>& shared) {
  pthread_setname_np(pthread_self(), "kvcache-store");
  while (true) {
    std::shared_ptr<Task> task;
    {
      std::unique_lock lock(shared->mutex);
      shared->changed.wait(lock, [&] { return shared->closed || !shared->waiting.empty(); });
      if (shared->closed) return;
      task = std::move(shared->waiting.front());
      shared->waiting.pop_front();
    }
    if (task->Poll() != Task::State::kPending) continue;
    try {
      task->Run();
      task->Settle(Task::State::kFinished);
    } catch (const std::bad_alloc&) {
      task->Drop();
    }
  }
}

}  // namespace kvcache::internal
