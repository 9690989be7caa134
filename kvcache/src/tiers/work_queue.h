#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "kvcache/record_store.h"

namespace kvcache::internal {

using Clock = std::chrono::steady_clock;

// Work with a deadline. Whichever comes first of its end and its deadline settles it for good.
// Nothing interrupts Run, so a task owns all that Run touches.
class Task {
 public:
  enum class State : uint8_t { kPending, kFinished, kTimedOut, kDropped };

  virtual ~Task() = default;

  State Poll();
  State Wait();
  // Settles a pending task as kDropped. If it has not started, it never will.
  void Drop() { Settle(State::kDropped); }

 protected:
  virtual void Run() = 0;

 private:
  friend class WorkQueue;
  State Settle(State state);

  Clock::time_point deadline_ = Clock::time_point::max();
  std::mutex mutex_;
  std::condition_variable settled_;
  State state_ = State::kPending;
};

// Threads that run tasks in order of arrival. They make no CUDA call, which could end another
// thread's graph capture, and take no signal.
class WorkQueue {
 public:
  static absl::StatusOr<std::shared_ptr<WorkQueue>> Create(const QueueOptions& options);

  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;
  // Drops the tasks that have not started, and waits for the others.
  ~WorkQueue();

  // Starts the task's clock, or drops it if the queue is full. If it throws, the task is not
  // queued.
  void Submit(const std::shared_ptr<Task>& task);

 private:
  struct Shared;
  explicit WorkQueue(const QueueOptions& options);
  static void Serve(const std::shared_ptr<Shared>& shared);

  QueueOptions options_;
  std::shared_ptr<Shared> shared_;
  std::vector<std::thread> threads_;
};

}  // namespace kvcache::internal
