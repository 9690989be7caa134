#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "kvcache/record_store.h"
#include "tiers/home_process.h"

namespace kvcache::internal {

using Clock = std::chrono::steady_clock;

// Work with a deadline. Whichever comes first of its end and its deadline settles it for good.
// Nothing interrupts Run, so a task owns all that Run touches. To a forked child, a task that was
// pending is dropped.
class Task {
 public:
  enum class State : uint8_t { kPending, kFinished, kTimedOut, kDropped };

  virtual ~Task();

  State Poll();
  State Wait();
  // kPending if `patience` runs out first.
  State WaitFor(std::chrono::milliseconds patience);
  // Settles a pending task as kDropped. If it has not started, it never will.
  void Drop() { Settle(State::kDropped); }

 protected:
  virtual void Run() = 0;
  bool IsAtHome() const { return home_.IsHere(); }

 private:
  friend class WorkQueue;
  State Settle(State state);
  State WaitUntil(Clock::time_point limit);

  HomeProcess home_;  // Its queue's, once submitted.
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
  // Drops the tasks that have not started, and waits for the others. In a forked child it does
  // neither, and frees nothing that the threads used.
  ~WorkQueue();

  // Starts the task's clock, or drops it if the queue is full or a parent process's. If it throws,
  // the task is not queued.
  void Submit(const std::shared_ptr<Task>& task);

 private:
  struct Shared;
  struct Crew;
  explicit WorkQueue(const QueueOptions& options);
  static void Serve(const std::shared_ptr<Shared>& shared);

  QueueOptions options_;
  HomeProcess home_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace kvcache::internal
