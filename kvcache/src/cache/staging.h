#pragma once

#include <array>
#include <memory>

#include "cuda/runtime.h"
#include "kvcache/quant/memory.h"
#include "rounding.h"

namespace kvcache::internal {

// Pinned buffers that take turns, so that the host writes the next step's uploads while the device
// still reads this one's. For each step: Begin, then Take and Upload in any mix, then End.
class Staging {
 public:
  // Each Take may waste up to kAlignment of `bytes`.
  static constexpr int64_t kAlignment = 8;
  static absl::StatusOr<Staging> Create(Device device, int64_t bytes);

  // Waits until the device has read the oldest buffer.
  absl::Status Begin(Stream stream);

  template <class T>
  std::span<T> Take(int64_t count) {
    char* start = turns_[turn_].buffer.data<char>() + used_;
    used_ += RoundUp(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    return {reinterpret_cast<T*>(start), static_cast<size_t>(count)};
  }

  // `to` has one or two axes, the last contiguous. `from` is its values, packed, from Take.
  absl::Status Upload(const TensorView& to, const void* from) const;

  absl::Status End();

 private:
  struct DestroyEvent {
    void operator()(cuda::Event event) const { cuda::DestroyEvent(event).IgnoreError(); }
  };
  struct Turn {
    Tensor buffer;
    std::unique_ptr<CUevent_st, DestroyEvent> read;
  };

  Device device_;
  Stream stream_ = nullptr;
  std::array<Turn, 4> turns_;
  size_t turn_ = 0;
  int64_t used_ = 0;
};

}  // namespace kvcache::internal
