#pragma once

// Which compressor kernel a job gets, and in what shape. This is host code, which tests run with no
// GPU.

#include <bit>

#include "compress/job.h"
#include "compress/pool.h"
#include "rows/tiling.h"

namespace kvcache::internal {

inline constexpr int kQuad = 4;
inline constexpr uint32_t kClusterBlocks = 8;
inline constexpr uint32_t kMaxGuessedDim = 512;

// kBulk is for bandwidth, and the others for the latency of a decode step.
//
// kGuessing finds its entry while the previous kernel still runs, from indices that the kernel
// could in principle be writing. Afterwards it pools at once, while a spare warp reads the indices
// again. Nothing is stored unless they agree.
enum class CompressMode : uint8_t { kBulk, kGuessing, kClustered };

// One warp's instructions run one after another, so for latency each takes fewer channels.
KVCACHE_HD constexpr int ChannelsPerThread(CompressMode mode) {
  return mode == CompressMode::kGuessing ? 2 : kQuad;
}

// Shared memory for the norm's weights and one position's RoPE tables.
KVCACHE_HD constexpr uint32_t TableFloats(uint32_t dim) { return 2 * dim; }

struct CompressChoice {
  CompressMode mode;
  uint32_t lanes;  // That encode a row: a power of two.
  uint32_t state_blocks;
  uint32_t state_blocks_per_sequence;
  cuda::Shape shape;
};

inline uint32_t SegmentsOf(const CompressJob& job) {
  return cuda::CeilDiv(job.items(), kSegmentItems);
}

inline uint32_t ClusterBytes(const CompressJob& job) {
  return SegmentsOf(job) * job.coding.dim / kClusterBlocks * sizeof(Pooled);
}

inline CompressMode ModeFor(const CompressJob& job, bool has_clusters) {
  using enum CompressMode;
  constexpr uint32_t kMostWindows = 256;
  constexpr uint32_t kMostClusterBytes = 16384;
  const uint32_t dim = job.coding.dim;
  const bool all_options =
      job.coding.rules.search != ScaleSearch::kNone || job.coding.rotator.matrix != nullptr;
  if (all_options || job.WindowOf(job.tokens) > kMostWindows || !has_clusters) return kBulk;
  if (SegmentsOf(job) == 1 && job.paged && dim <= kMaxGuessedDim) return kGuessing;
  const bool fills_cluster = SegmentsOf(job) >= 4 && dim % (kClusterBlocks * kQuad) == 0;
  return fills_cluster && ClusterBytes(job) <= kMostClusterBytes ? kClustered : kBulk;
}

inline CompressChoice ChooseCompress(const CompressJob& job, bool has_clusters) {
  constexpr uint32_t kMostStateBlocks = 16;
  const CompressMode mode = ModeFor(job, has_clusters);
  const bool clustered = mode == CompressMode::kClustered;
  const uint32_t dim = job.coding.dim;
  const uint32_t lanes = std::bit_ceil(dim / codec::kChunkValues);
  const uint32_t blocks = clustered ? kClusterBlocks : 1;
  const uint32_t places = job.WindowOf(job.tokens) + (job.paged ? job.sequences : 0);
  const uint32_t per_sequence = std::clamp(job.tokens / job.sequences, 1U, kMostStateBlocks);
  const uint32_t state_blocks = job.paged ? cuda::RoundUp(job.sequences * per_sequence, blocks) : 0;

  const uint32_t pooling =
      (clustered ? SegmentsOf(job) * dim / kClusterBlocks : dim) / ChannelsPerThread(mode);
  const uint32_t threads = std::clamp(std::max(std::bit_ceil(pooling), lanes), 32U, kMaxThreads) +
                           (mode == CompressMode::kGuessing ? 32 : 0);
  const auto shared_bytes = static_cast<uint32_t>((dim + TableFloats(dim)) * sizeof(float) +
                                                  SegmentsOf(job) * kSegmentItems * sizeof(Item) +
                                                  (clustered ? ClusterBytes(job) : 0));
  return {mode,
          lanes,
          state_blocks,
          per_sequence,
          {{state_blocks + places * blocks}, threads, shared_bytes, blocks}};
}

// Whether the current device's build of the kernels has clusters and PDL.
bool CompressHasClusters();
// Returns a cudaError_t.
int LaunchCompress(const CompressJob& job, const CompressChoice& choice, cuda::Queue queue);

}  // namespace kvcache::internal
