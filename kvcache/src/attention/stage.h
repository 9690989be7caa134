#pragma once

// Where the tuned kernel puts a step's rows in shared memory. That is one stage of its pipeline. A
// stage is copied in chunks, each from one page, and a chunk in runs of contiguous bytes.

#include <cstdint>

#include "kvcache/quant/format.h"

namespace kvcache::internal::attention {

inline constexpr uint32_t kCopyingWarps = 4;
inline constexpr uint32_t kMostStages = 16;
inline constexpr uint32_t kMostChunks = 32;  // A lane looks up each one's page.
inline constexpr uint32_t kMostRuns = 256;

// For the barriers and the list of runs, before the stages.
constexpr uint32_t PipelineBytes(uint32_t runs) { return 24 * kMostStages + 32 * runs; }

// Offsets and strides are in bytes.
struct StagedPlane {
  uint32_t offset = 0;
  uint32_t row_stride = 0;
  uint32_t tile_stride = 0;  // From 16 rows to the next.
  uint32_t head_stride = 0;
  // Where a block's heads have too few bytes in a row to copy by themselves, the stage takes those
  // of all heads.
  bool all_heads = false;
  uint32_t run_bytes = 0;
  uint32_t row_runs = 0;  // A chunk has row_runs x head_runs runs, or none if there is no plane.
  uint32_t head_runs = 0;
};

struct Stage {
  PerPlane<StagedPlane> planes[2];  // Keys, then values.
  uint32_t offset = 0;              // Of the first stage.
  uint32_t bytes = 0;
  uint32_t count = 0;
  uint32_t in_flight = 0;  // The most stages that are on their way at once.
  uint32_t copying_warps = 1;
  bool paced = false;         // Whether a block that is behind may have one more on its way.
  uint32_t guessed_rows = 0;  // That a block prefetches while the line is still being laid out.
  uint32_t chunks = 0;
  uint32_t chunk_shift = 0;  // Log2 of a chunk's rows.
  uint32_t runs = 0;         // In all its chunks.
  uint32_t copied_bytes_per_chunk = 0;
};

}  // namespace kvcache::internal::attention
