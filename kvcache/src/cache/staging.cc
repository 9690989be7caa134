#include "cache/staging.h"

#include <bit>

namespace kvcache::internal {

absl::StatusOr<Staging> Staging::Create(Device device, size_t turns, int64_t words) {
  Staging staging;
  staging.device_ = device;
  staging.turns_.resize(device.is_cuda() ? turns : 1);  // The CPU is done with a buffer at once.
  for (Turn& turn : staging.turns_) {
    KVCACHE_ASSIGN_OR_RETURN(turn.buffer, Tensor::Pinned(DType::kInt32, {words}, device));
    KVCACHE_ASSIGN_OR_RETURN(turn.end, Event::Create(device));
  }
  return staging;
}

absl::StatusOr<int32_t*> Staging::Begin(uint64_t turn, int64_t words) {
  KVCACHE_RETURN_IF_ERROR(EndOf(turn).Wait());
  Tensor& buffer = turns_[turn % turns_.size()].buffer;
  if (words > buffer.view().shape[0]) {
    const auto size = static_cast<int64_t>(std::bit_ceil<uint64_t>(words));
    KVCACHE_ASSIGN_OR_RETURN(Tensor larger, Tensor::Pinned(DType::kInt32, {size}, device_));
    outgrown_.push_back(std::move(buffer));
    buffer = std::move(larger);
  }
  return buffer.data<int32_t>();
}

}  // namespace kvcache::internal
