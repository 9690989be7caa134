#pragma once

#include <array>
#include <vector>

#include "cache/batch_job.h"
#include "cache/memory_map.h"
#include "cache/staging.h"
#include "kvcache/cache.h"

namespace kvcache::internal {

// The device tensors behind Batch. Everything past the latest batch holds padding.
class BatchTensors {
 public:
  // Allocates nothing. The groups must have passed CheckPools.
  static absl::Status CheckLimits(const CacheConfig& config);
  // Needs a config that has passed CheckLimits.
  static absl::StatusOr<BatchTensors> Create(const CacheConfig& config);

  // Refuses a batch past the limits. What else is wrong with it is for the allocator to say.
  absl::StatusOr<int64_t> CountTokens(std::span<const Growth> batch) const;
  int64_t max_length() const { return max_length_; }
  // Gives a View the fields on the host that are the latest batch's.
  void Describe(Batch& batch) const;

  // Finds a plan's staging. This is all that a step allocates, and after kUnavailable the step may
  // be aborted. It starts with `spare` words for the caller, a multiple of 4, and Begin takes the
  // rest.
  absl::StatusOr<int32_t*> TakeStaging(const StepPlan& plan, const MemoryMap& map, int64_t spare);
  // Enqueues the making of a plan's tensors, and the clearing and copying of its pages. The step's
  // staging is in use until End has recorded the event that this returns, and it has passed.
  absl::StatusOr<const Event*> Begin(const StepPlan& plan, const MemoryMap& map, int32_t* words,
                                     const Launch& launch);
  absl::Status End(const Event* end, Stream stream);
  // Before the first step, an event that has passed.
  const Event& latest_end() const { return staging_.EndOf(turn_); }

  absl::StatusOr<Batch> View(int64_t sequences, int64_t tokens) const;
  // `slots` is a view of the slots of group `from`. Returns the same view of those of group `to`.
  absl::StatusOr<TensorView> SameSlotsIn(int to, int from, TensorView slots) const;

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
  absl::Status AddGroup(const CacheGroup& spec);
  void AssignRows(const StepPlan& plan);
  int64_t WordsFor(const StepPlan& plan, const MemoryMap& map) const;
  // Each fills `words` from the start, and returns the next free one.
  int32_t* StageClears(const StepPlan& plan, const MemoryMap& map, int32_t* words);
  int32_t* StageMasks(const StepPlan& plan, int32_t* words);
  int32_t* StageTables(const StepPlan& plan, int32_t* words);
  absl::Status Copy(const StepPlan& plan, const MemoryMap& map, int32_t* words,
                    const Launch& launch) const;

  Device device_;
  int64_t max_tokens_ = 0;
  int64_t max_length_ = 0;
  int64_t longest_ = 0;
  std::array<int64_t, kMaxBatchGroups> total_rows_{};
  std::vector<Tensor> tensors_;
  std::vector<BatchGroupJob> groups_;
  BatchJob job_{};  // Its pointers to outputs never change.
  Staging staging_;
  uint64_t turn_ = 0;
  std::vector<const Event*> unrecorded_;  // Of the open steps, whose staging is not to be taken.

  std::vector<Row> rows_;
  std::vector<int32_t> row_of_;  // By the sequence's index. A hint, until rows_ agrees.
  std::vector<Seat> seats_;      // Of the latest batch.
  size_t next_row_ = 0;
};

}  // namespace kvcache::internal
