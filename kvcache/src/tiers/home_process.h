#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <string_view>

namespace kvcache::internal {

inline constexpr std::string_view kNotAtHome =
    "it is the parent process's; a forked child needs one of its own";

// The process that made an object. A forked child has a copy of the object but none of its threads,
// and may find its locks held for good. Unlike getpid, asking takes no system call.
class HomeProcess {
 public:
  HomeProcess() {
    [[maybe_unused]] static const int registered =
        pthread_atfork(nullptr, nullptr, [] { ++generation_; });
  }

  bool IsHere() const { return made_in_ == generation_; }

 private:
  static inline std::atomic<uint32_t> generation_ = 0;  // One more in each child.
  uint32_t made_in_ = generation_;
};

}  // namespace kvcache::internal
