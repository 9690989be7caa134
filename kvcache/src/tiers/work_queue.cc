#include "tiers/work_queue.h"

#include <csignal>
#include <list>

#include "errors.h"

namespace kvcache::internal {

Task::State Task::Settle(State state) {
  const std::scoped_lock lock(mutex_);
  if (state_ == State::kPending) {
    state_ = Clock::now() < deadline_ ? state : State::kTimedOut;
    if (state_ != State::kPending) settled_.notify_all();
  }
  return state_;
}

Task::State Task::Poll() { return Settle(State::kPending); }

Task::State Task::Wait() {
  std::unique_lock lock(mutex_);
  if (!settled_.wait_until(lock, deadline_, [&] { return state_ != State::kPending; })) {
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

WorkQueue::WorkQueue(const QueueOptions& options)
    : options_(options), shared_(std::make_shared<Shared>()) {}

absl::StatusOr<std::shared_ptr<WorkQueue>> WorkQueue::Create(const QueueOptions& options) {
  constexpr int kMaxThreads = 64;
  if (options.threads < 1 || options.threads > kMaxThreads) {
    return Invalid("threads: got ", options.threads, ", needs 1 to ", kMaxThreads);
  }
  if (options.max_waiting < 1) {
    return Invalid("max_waiting: got ", options.max_waiting, ", needs 1 or more");
  }
  if (options.timeout.count() < 1 || options.timeout > std::chrono::hours(24)) {
    return Invalid("timeout: got ", options.timeout.count(), " ms, needs 1 ms to a day");
  }

  std::shared_ptr<WorkQueue> queue(new WorkQueue(options));
  queue->threads_.reserve(options.threads);
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  // A crash handler must still see these.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  absl::Status status;
  try {
    while (std::ssize(queue->threads_) < options.threads) {
      queue->threads_.emplace_back(Serve, queue->shared_);
    }
  } catch (const std::exception& error) {
    status = Error(absl::StatusCode::kUnavailable, "threads: could not start one: ", error.what());
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  KVCACHE_RETURN_IF_ERROR(status);
  return queue;
}

WorkQueue::~WorkQueue() {
  TaskList unstarted;
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->closed = true;
    unstarted.swap(shared_->waiting);
  }
  shared_->changed.notify_all();
  for (const std::shared_ptr<Task>& task : unstarted) task->Drop();
  for (std::thread& thread : threads_) {
    // A store in a garbage-collected language can end up destroying its own queue.
    if (thread.get_id() == std::this_thread::get_id()) {
      thread.detach();
    } else {
      thread.join();
    }
  }
}

void WorkQueue::Submit(const std::shared_ptr<Task>& task) {
  task->deadline_ = Clock::now() + options_.timeout;
  TaskList settled;  // Destroyed outside the lock.
  const std::scoped_lock lock(shared_->mutex);
  TaskList& waiting = shared_->waiting;
  while (!waiting.empty() && waiting.front()->Poll() != Task::State::kPending) {
    settled.splice(settled.end(), waiting, waiting.begin());
  }
  if (std::ssize(waiting) >= options_.max_waiting) return task->Drop();
  waiting.push_back(task);
  shared_->changed.notify_one();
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
