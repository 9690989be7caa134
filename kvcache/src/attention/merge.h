#pragma once

// MergeAttention, for both back ends.

#include "attention/job.h"
#include "cuda/launch.h"

namespace kvcache::internal::attention {

struct MergeJob {
  struct Part {
    ValueRows rows;
    StridedRows lse;
  };

  RowGrid grid;
  Part parts[kMostMergedParts];
  uint32_t part_count = 0;
  AttentionOutput out;

  // Writes 8 values of one query's output. The first 8 also write its LSE.
  KVCACHE_HD void MergePiece(uint32_t row, uint32_t column) const {
    constexpr int kPiece = codec::kPieceValues;
    const RowId id = grid.Split(row);
    float greatest = -FLT_MAX;
    for (uint32_t i = 0; i < part_count; ++i) greatest = fmaxf(greatest, LseOf(i, id));
    float total = 0;
    float sums[kPiece] = {};
    for (uint32_t i = 0; i < part_count; ++i) {
      if (LseOf(i, id) == -INFINITY) continue;
      const float weight = expf(LseOf(i, id) - greatest);
      float values[kPiece];
      LoadValues<kPiece, true, false>(parts[i].rows, parts[i].rows.rows.At(id), column, values);
      total += weight;
      KVCACHE_UNROLL
      for (int j = 0; j < kPiece; ++j) sums[j] += weight * kPartialScale * values[j];
    }
    KVCACHE_UNROLL
    for (float& sum : sums) sum = total == 0 ? 0 : sum / total;
    out.Store<kPiece>(id, column, sums);
    if (column == 0 && out.lse.data != nullptr) {
      codec::Store(out.lse.At(id), greatest + logf(total));
    }
  }

 private:
  KVCACHE_HD float LseOf(uint32_t part, RowId id) const {
    return codec::Load<float>(parts[part].lse.At(id));
  }
};

// Returns a cudaError_t.
int LaunchMerge(const MergeJob& job, cuda::Queue queue);

}  // namespace kvcache::internal::attention
