#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <tuple>

#include "errors.h"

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
  // An owner asks before it takes a lock that its threads share.
  absl::Status Check() const {
    return IsHere() ? absl::OkStatus() : Error(absl::StatusCode::kFailedPrecondition, kNotAtHome);
  }

 private:
  static inline std::atomic<uint32_t> generation_ = 0;  // One more in each child.
  uint32_t made_in_ = generation_;
};

// For a destructor. In a forked child, freeing `state` could wait for a lock or for the device.
template <class State>
void AbandonInChild(std::unique_ptr<State>& state) {
  if (state != nullptr && !state->home.IsHere()) std::ignore = state.release();
}

}  // namespace kvcache::internal
