#include "cache/staging.h"

#include <cstring>

namespace kvcache::internal {

absl::StatusOr<Staging> Staging::Create(Device device, int64_t bytes) {
  Staging staging;
  staging.device_ = device;
  for (Turn& turn : staging.turns_) {
    KVCACHE_ASSIGN_OR_RETURN(turn.buffer, Tensor::Pinned(DType::kUint8, {bytes}, device));
    if (!device.is_cuda()) break;  // The CPU is done with a buffer at once, and takes no turns.
    KVCACHE_ASSIGN_OR_RETURN(cuda::Event event, cuda::OnDevice(device, cuda::CreateEvent));
    turn.read.reset(event);
  }
  return staging;
}

absl::Status Staging::Begin(Stream stream) {
  stream_ = stream;
  used_ = 0;
  if (!device_.is_cuda()) return absl::OkStatus();
  return cuda::OnDevice(device_, [&]() -> absl::Status {
    KVCACHE_ASSIGN_OR_RETURN(const bool capturing, cuda::IsCapturing(stream));
    if (capturing) {
      return absl::FailedPreconditionError(
          "stream: got one that is capturing a graph, but Reserve plans on the host; call it "
          "before capture and between replays");
    }
    turn_ = (turn_ + 1) % turns_.size();
    return cuda::Wait(turns_[turn_].read.get());
  });
}

absl::Status Staging::Upload(const TensorView& to, const void* from) const {
  if (to.elements() == 0) return absl::OkStatus();
  const size_t row_bytes = to.sizes().back() * SizeOf(to.dtype);
  const size_t rows = to.rank == 2 ? to.shape[0] : 1;
  const size_t pitch = to.rank == 2 ? to.strides[0] * SizeOf(to.dtype) : row_bytes;
  if (device_.is_cuda()) {
    return cuda::OnDevice(device_, [&] {
      return rows == 1 ? cuda::Copy(to.data, from, row_bytes, stream_)
                       : cuda::CopyRows(to.data, pitch, from, row_bytes, rows, stream_);
    });
  }
  for (size_t row = 0; row < rows; ++row) {
    std::memcpy(static_cast<char*>(to.data) + row * pitch,
                static_cast<const char*>(from) + row * row_bytes, row_bytes);
  }
  return absl::OkStatus();
}

absl::Status Staging::End() {
  if (!device_.is_cuda()) return absl::OkStatus();
  return cuda::OnDevice(device_, [&] { return cuda::Record(turns_[turn_].read.get(), stream_); });
}

}  // namespace kvcache::internal
