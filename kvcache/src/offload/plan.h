#pragma once

// Checks an engine's layers, and lays their blocks out on the host.

#include "kvcache/offload_pool.h"
#include "offload/tiles.h"

namespace kvcache::internal {

struct ExactLayer {
  char* data;  // In block 0.
  int64_t block_stride;
  int64_t bytes;
  int64_t payload_start;
};

struct GroupPlan {
  std::vector<ExactLayer> exact_layers;
  std::vector<BlockTile> exact;  // The same bytes.
  std::vector<BlockTile> compressed;
  int64_t engine_blocks = INT32_MAX;  // The fewest of any layer.
  uint64_t fingerprint = 0;           // For its records.
};

struct OffloadPlan {
  static absl::StatusOr<OffloadPlan> Of(std::span<const EngineGroup> groups,
                                        std::optional<Format> compress);

  Device device;
  int64_t page_bytes = 0;
  // By group.
  std::vector<GroupPlan> groups;
  std::vector<int64_t> block_bytes;
  std::vector<int32_t> pages_per_block;
};

}  // namespace kvcache::internal
