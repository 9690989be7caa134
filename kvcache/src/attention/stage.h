#pragma once

// Where the tuned kernel puts a step's rows in shared memory. That is one stage of its pipeline. A
// stage is copied in chunks, each from one page, and a chunk in runs of contiguous bytes.

#include <cstdint>

#include "kvcache/quant/format.h"

namespace kvcache::internal::attention {

inline constexpr uint32_t kMostStages = 16;
inline constexpr uint32_t kMostChunks = 32;  // A lane looks up each one's page.
inline constexpr uint32_t kMostRuns = 256;
// For the barriers and the list of runs, before the stages.
inline constexpr uint32_t kPipelineBytes = 8704;

// Offsets and strides are in bytes.
struct StagedPlane {
  uint32_t offset = 0;
  uint32_t row_stride = 0;
  uint32_t head_stride = 0;
  // Bulk copies move multiples of 16 bytes. Where a block's heads have less in a row, the stage
  // takes those of all heads.
  bool all_heads = false;
  uint32_t run_bytes = 0;
  uint32_t row_runs = 0;  // A chunk has row_runs x head_runs runs, or none if there is no plane.
  uint32_t head_runs = 0;
};

struct Stage {
  PerPlane<StagedPlane> planes[2];  // Keys, then values.
  uint32_t bytes = 0;
  uint32_t count = 0;
  uint32_t chunks = 0;
  uint32_t chunk_shift = 0;  // Log2 of a chunk's rows.
  uint32_t runs = 0;         // In all its chunks.
  uint32_t copied_bytes_per_chunk = 0;
};

}  // namespace kvcache::internal::attention
