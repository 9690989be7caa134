#pragma once

#include <vector>

#include "cache/batch_job.h"
#include "cache/staging.h"
#include "kvcache/cache.h"

namespace kvcache::internal {

// The device tensors behind Batch. Everything past the latest batch holds padding.
class BatchTensors {
 public:
  static absl::StatusOr<BatchTensors> Create(const CacheConfig& config);

  // Refuses a batch past the limits. What else is wrong with it is for the allocator to say.
  absl::Status Check(std::span<const Growth> batch) const;
  int64_t max_length() const { return max_length_; }

  // int32 page ids in staging memory, which kernels of the cache's device can read.
  struct PageLists {
    TensorView clears;
    TensorView copy_from;
    TensorView copy_to;
  };

  // Enqueues the making of a plan's tensors. Then enqueue the work on lists(), and call End.
  absl::Status Begin(const StepPlan& plan, Stream stream);
  PageLists lists(const StepPlan& plan, size_t group) const;
  absl::Status End(Stream stream) const { return staging_.EndOf(turn_).Record(stream); }

  absl::StatusOr<Batch> View(int64_t sequences, int64_t tokens) const;

 private:
  // A lasting row of page ids on the device, in every group.
  struct Row {
    SequenceId owner{};
    uint64_t turn = 0;  // The last in which its owner was in the batch.
  };
  struct Seat {
    int32_t row;
    bool is_new;
  };

  template <class T>
  absl::Status Make(T*& data, const std::vector<int64_t>& shape, bool minus_one = false);
  absl::Status AddGroup(const CacheGroup& spec, BatchGroupJob& group);
  void AssignRows(const StepPlan& plan);
  int64_t WordsFor(const StepPlan& plan) const;
  void Stage(const StepPlan& plan, int32_t* words);

  Device device_;
  int64_t max_tokens_ = 0;
  int64_t max_length_ = 0;
  std::vector<Tensor> tensors_;
  BatchJob job_{};  // Its pointers to outputs never change.
  Staging staging_;
  uint64_t turn_ = 0;
  std::array<const PageId*, kMaxBatchGroups> lists_{};

  std::vector<Row> rows_;
  std::vector<int32_t> row_of_;  // By the sequence's index. A hint, until rows_ agrees.
  std::vector<Seat> seats_;      // Of the latest batch.
  size_t next_row_ = 0;
};

}  // namespace kvcache::internal
