#pragma once

#include <vector>

#include "cache/staging.h"
#include "kvcache/cache.h"

namespace kvcache::internal {

// The device tensors behind Batch. Everything past the latest batch holds padding.
class BatchTensors {
 public:
  static absl::StatusOr<BatchTensors> Create(const CacheConfig& config);

  // Refuses a batch past the limits, and gets ready to upload it. Comes before the reservation.
  absl::Status Prepare(std::span<const Growth> batch, const PageAllocator& allocator,
                       Stream stream);

  // Enqueues the upload of a batch that has just been reserved.
  absl::StatusOr<Batch> Upload(std::span<const Growth> batch, const PageAllocator& allocator);

  // int32 ids of the pages that the latest batch added to a group.
  TensorView NewPages(size_t group) const;

  absl::StatusOr<Batch> View(int64_t sequences, int64_t tokens) const;

 private:
  struct Group {
    int64_t tokens_per_page = 0;
    Tensor slots;
    Tensor page_table;
    Tensor new_pages;
    int64_t new_page_count = 0;
    int64_t used_columns = 0;
  };

  absl::Status UploadAll(std::span<const Growth> batch, const PageAllocator& allocator);
  absl::Status UploadGroup(int index, std::span<const Growth> batch,
                           std::span<const int32_t> lengths, const PageAllocator& allocator);

  int64_t max_sequences_ = 0;
  int64_t max_tokens_ = 0;
  int64_t max_length_ = 0;
  Tensor lengths_;
  std::vector<Group> groups_;
  Staging staging_;
  // How far the tensors may hold anything but padding.
  int64_t used_sequences_ = 0;
  int64_t used_tokens_ = 0;
};

}  // namespace kvcache::internal
