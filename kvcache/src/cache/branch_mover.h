#pragma once

#include "cache/branch_job.h"
#include "cache/memory_map.h"

namespace kvcache::internal {

// Carries out the RowMoves of a commit on a cache's pages.
class BranchMover {
 public:
  // The map has been placed.
  static absl::StatusOr<BranchMover> Create(const MemoryMap& map, std::span<const PoolSpec> pools);

  // The staging that any commit of this plan needs: a multiple of 4 words.
  static int64_t WordsFor(const StepPlan& plan);

  // It allocates nothing. The device reads `staging` in stream order.
  absl::Status Run(const RowMoves& moves, int32_t* staging, Stream stream) const;

 private:
  Device device_;
  Tensor planes_;
  BranchJob job_{};
};

}  // namespace kvcache::internal
