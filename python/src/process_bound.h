#pragma once

#include <unistd.h>

#include <memory>
#include <stdexcept>
#include <tuple>

namespace kvcache::python {

// Raises RuntimeError in a child that was forked from `process`.
inline void CheckProcess(pid_t process) {
  if (process != getpid()) {
    throw std::runtime_error("it is the parent process's; a forked child needs one of its own");
  }
}

// Owns an object that shares locks with threads. A forked child may find those held for good, so it
// can neither use the object nor destroy it.
template <class T>
class ProcessBound {
 public:
  explicit ProcessBound(T object) : object_(std::make_unique<T>(std::move(object))) {}
  ProcessBound(ProcessBound&&) noexcept = default;
  ~ProcessBound() {
    if (process_ != getpid()) std::ignore = object_.release();
  }

  T& Get() const {
    CheckProcess(process_);
    return *object_;
  }

 private:
  std::unique_ptr<T> object_;
  pid_t process_ = getpid();
};

}  // namespace kvcache::python
