#include "attention/workers.h"

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <unsupported/Eigen/CXX11/ThreadPool>

namespace kvcache::internal::attention {
namespace {

// Eigen's pool never returns from a constructor that throws. So a thread that cannot start is left
// out, and the others do its share.
struct OptionalThreads : Eigen::StlThreadEnvironment {
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): the pool calls it by this name.
  EnvThread* CreateThread(std::function<void()> run) {
    try {
      return StlThreadEnvironment::CreateThread(std::move(run));
    } catch (const std::exception&) {
      return nullptr;
    }
  }
};

// The caller waits for the tasks and never for a helper, which may come late. In a forked child it
// never comes.
class Tasks {
 public:
  Tasks(size_t count, const std::function<void(size_t, size_t)>& work)
      : count_(count), unfinished_(count), work_(work) {}

  void Drain(size_t worker) {
    for (size_t task = next_++; task < count_; task = next_++) {
      work_(worker, task);
      const std::lock_guard lock(mutex_);
      if (--unfinished_ == 0) finished_.notify_one();
    }
  }
  void Wait() {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return unfinished_ == 0; });
  }

 private:
  const size_t count_;
  std::atomic<size_t> next_ = 0;
  std::mutex mutex_;
  std::condition_variable finished_;
  size_t unfinished_;
  const std::function<void(size_t, size_t)>& work_;  // Used only while the caller waits.
};

}  // namespace

size_t WorkerCount() {
  static const size_t count = std::max(std::thread::hardware_concurrency(), 1U);
  return count;
}

void RunOnWorkers(size_t workers, size_t tasks, const std::function<void(size_t, size_t)>& work) {
  const auto shared = std::make_shared<Tasks>(tasks, work);
  std::vector<std::function<void()>> helpers;
  for (size_t worker = 1; worker < workers; ++worker) {
    helpers.emplace_back([shared, worker] { shared->Drain(worker); });
  }
  for (std::function<void()>& helper : helpers) {
    // Never destroyed: another thread may still attend while the process exits.
    static auto* const pool =
        new Eigen::ThreadPoolTempl<OptionalThreads>(static_cast<int>(WorkerCount()) - 1, false);
    pool->Schedule(std::move(helper));
  }
  shared->Drain(0);
  shared->Wait();
}

}  // namespace kvcache::internal::attention
