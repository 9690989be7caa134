#include "cache/staging.h"

#include <bit>

#include "errors.h"

namespace kvcache::internal {

absl::StatusOr<Staging> Staging::Create(Device device, int64_t turns, int64_t words) {
  Staging staging;
  staging.device_ = device;
  const int64_t count = device.is_cuda() ? turns : 1;  // The CPU is done with a buffer at once.
  KVCACHE_ASSIGN_OR_RETURN(staging.memory_.emplace_back(),
                           Tensor::Pinned(DType::kInt32, {count, words}, device));
  for (int64_t turn = 0; turn < count; ++turn) {
    KVCACHE_ASSIGN_OR_RETURN(Event end, Event::Create(device));
    staging.turns_.push_back(
        {staging.memory_[0].data<int32_t>() + turn * words, words, std::move(end)});
  }
  return staging;
}

absl::StatusOr<int32_t*> Staging::Begin(uint64_t turn, int64_t words) try {
  Turn& taken = turns_[turn % turns_.size()];
  KVCACHE_RETURN_IF_ERROR(taken.end.Wait());
  if (words > taken.words) {
    const auto size = static_cast<int64_t>(std::bit_ceil<uint64_t>(words));
    KVCACHE_ASSIGN_OR_RETURN(Tensor larger, Tensor::Pinned(DType::kInt32, {size}, device_));
    taken.buffer = memory_.emplace_back(std::move(larger)).data<int32_t>();
    taken.words = size;
  }
  return taken.buffer;
} catch (const std::bad_alloc&) {
  return NoHostMemory();
}

}  // namespace kvcache::internal
