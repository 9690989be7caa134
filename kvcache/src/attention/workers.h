#pragma once

// The CPU back end's threads. They start at the first call that needs more than the caller's.

#include <algorithm>
#include <cstddef>
#include <functional>

namespace kvcache::internal::attention {

// One for each core, the caller's thread included.
size_t WorkerCount();

// How many pay for their waking, given the values of keys that the tasks score. At least one.
inline size_t WorkersFor(size_t tasks, double scored_values) {
  constexpr double kValuesEach = 1 << 17;
  const auto most = static_cast<double>(std::min(tasks, WorkerCount()));
  return static_cast<size_t>(std::max(std::min(most, scored_values / kValuesEach), 1.0));
}

// Calls work(worker, task) for each task, on the caller's thread and at most workers - 1 others.
// `work` must not throw. If this throws std::bad_alloc, no task has run.
void RunOnWorkers(size_t workers, size_t tasks, const std::function<void(size_t, size_t)>& work);

}  // namespace kvcache::internal::attention
