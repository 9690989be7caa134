#pragma once

#include <vector>

#include "cuda/event.h"
#include "kvcache/quant/memory.h"

namespace kvcache::internal {

// Pinned buffers that take turns, so that the host writes the next one while the device still reads
// those before it. Turn n uses buffer n % turns.
class Staging {
 public:
  static absl::StatusOr<Staging> Create(Device device, int64_t turns, int64_t words);

  // Waits until the device is done with the turn's buffer, and grows it if need be. If it cannot,
  // the result is kUnavailable and the buffer is as it was.
  absl::StatusOr<int32_t*> Begin(uint64_t turn, int64_t words);

  // Record it after the work that reads the turn's buffer.
  const Event& EndOf(uint64_t turn) const { return turns_[turn % turns_.size()].end; }
  size_t turns() const { return turns_.size(); }

 private:
  struct Turn {
    int32_t* buffer;
    int64_t words;
    Event end;
  };

  Device device_;
  std::vector<Turn> turns_;
  // The first buffers in one piece, then each larger one. Freeing any would wait for the device.
  std::vector<Tensor> memory_;
};

}  // namespace kvcache::internal
