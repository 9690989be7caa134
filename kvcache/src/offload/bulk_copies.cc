#include "offload/bulk_copies.h"

#include <algorithm>
#include <cstring>

#include "cuda/runtime.h"

namespace kvcache::internal {
namespace {

// Below this, an engine's time for each piece leaves the bus idle.
constexpr int64_t kLeastBulkBytes = 32 << 10;

class CopyBatch {
 public:
  CopyBatch(Device device, Stream stream) : device_(device), stream_(stream) {}

  absl::Status Add(void* to, const void* from, size_t bytes) {
    to_[count_] = to;
    from_[count_] = from;
    bytes_[count_] = bytes;
    return ++count_ == kMostCopies ? Submit() : absl::OkStatus();
  }

  absl::Status Submit() {
    const size_t count = std::exchange(count_, 0);
    if (device_.is_cuda() && count > 0) {
      return cuda::OnDevice(device_, [&] {
        return cuda::CopyMany(to_.data(), from_.data(), bytes_.data(), count, stream_);
      });
    }
    for (size_t i = 0; i < count; ++i) std::memcpy(to_[i], from_[i], bytes_[i]);
    return absl::OkStatus();
  }

 private:
  static constexpr size_t kMostCopies = 1024;

  Device device_;
  Stream stream_;
  std::array<void*, kMostCopies> to_{};
  std::array<const void*, kMostCopies> from_{};
  std::array<size_t, kMostCopies> bytes_{};
  size_t count_ = 0;
};

}  // namespace

bool GoesInBulk(const OffloadPlan& plan, int group, Stream stream) {
  const std::vector<ExactLayer>& layers = plan.groups[group].exact_layers;
  const auto is_large = [](const ExactLayer& layer) { return layer.bytes >= kLeastBulkBytes; };
  return !layers.empty() && plan.page_bytes >= kLeastBulkBytes &&
         std::ranges::all_of(layers, is_large) &&
         (!plan.device.is_cuda() || cuda::CanCopyMany(stream));
}

absl::Status CopyInBulk(const OffloadPlan& plan, int group, const BlockTransfer& transfer,
                        Toward toward, Stream stream) {
  CopyBatch batch(plan.device, stream);
  for (size_t block = 0; block < transfer.blocks; ++block) {
    const int32_t* ids = &transfer.ids[block * transfer.ids_per_block];
    for (const ExactLayer& layer : plan.groups[group].exact_layers) {
      for (int64_t done = 0; done < layer.bytes;) {
        const auto [page, offset] = std::div(layer.payload_start + done, plan.page_bytes);
        const int64_t bytes = std::min(layer.bytes - done, plan.page_bytes - offset);
        char* near = layer.data + ids[0] * layer.block_stride + done;
        char* far = transfer.host + ids[1 + page] * plan.page_bytes + offset;
        KVCACHE_RETURN_IF_ERROR(toward == Toward::kHost ? batch.Add(far, near, bytes)
                                                        : batch.Add(near, far, bytes));
        done += bytes;
      }
    }
  }
  return batch.Submit();
}

}  // namespace kvcache::internal
