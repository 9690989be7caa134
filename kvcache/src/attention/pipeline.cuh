#pragma once

// The tuned kernel's ring of stages in shared memory. Copying warps fill them,
// running ahead across segments, and the others read them. From sm_90 they use bulk copies, and
// before that cp.async.

#include "attention/barrier.cuh"
#include "attention/kernels.h"
#include "attention/staged_rows.cuh"
#include "cuda/launch.cuh"

namespace kvcache::internal::attention {

struct StageState {
  uint64_t filled;  // Two barriers.
  uint64_t emptied;
  uint32_t missing_chunks;  // A bit for each that was not copied: padding, or past the span.
};

// Contiguous bytes of one chunk.
struct alignas(16) CopyRun {
  const char* source;  // In page 0, for a chunk at row 0 and the first block of heads.
  int64_t head_block_stride;
  uint32_t row_stride;
  uint32_t target;
  uint32_t bytes;
  uint16_t chunk;
  uint16_t part;
};

struct Pipeline {
  StageState stages[kMostStages];
  CopyRun runs[kMostRuns];  // The stages start after those in use.
};
static_assert(offsetof(Pipeline, runs) == PipelineBytes(0) &&
              sizeof(Pipeline) == PipelineBytes(kMostRuns));

// A warp's place in the ring.
class StageRing {
 public:
  __device__ __forceinline__ StageRing(Pipeline& pipeline, const Stage& stage)
      : base_(Uniform(SharedAddress(&pipeline))),
        first_stage_(Uniform(SharedAddress(&pipeline) + stage.offset)),
        bytes_(Uniform(stage.bytes)),
        count_(Uniform(stage.count)) {}

  __device__ __forceinline__ uint32_t stage() const { return index_ * bytes_ + first_stage_; }
  __device__ __forceinline__ Barrier filled() const { return {state()}; }
  __device__ __forceinline__ uint32_t& missing_chunks() const {
    return static_cast<StageState*>(__cvta_shared_to_generic(state()))->missing_chunks;
  }

  // Until this stage is free, and fewer than `in_flight` before it are still on their way.
  __device__ __forceinline__ void AwaitRoom(uint32_t in_flight) const {
    emptied().Wait(parity_ ^ 1);
    StageRing earlier = *this;
    earlier.index_ += index_ < in_flight ? count_ - in_flight : -in_flight;
    earlier.filled().Wait(index_ < in_flight ? parity_ ^ 1 : parity_);
  }
  // Returns the missing chunks.
  __device__ __forceinline__ uint32_t AwaitFilled() const {
    filled().Wait(parity_);
    return missing_chunks();
  }
  // By each lane, once it has read the stage.
  __device__ __forceinline__ void Release() {
    __syncwarp();
    emptied().Arrive();
    Advance();
  }
  __device__ __forceinline__ void Advance() {
    if (++index_ != count_) return;
    index_ = 0;
    parity_ ^= 1;
  }

 private:
  __device__ __forceinline__ uint32_t state() const {
    return base_ + index_ * uint32_t{sizeof(StageState)};
  }
  __device__ __forceinline__ Barrier emptied() const { return {state() + 8}; }

  uint32_t base_;
  uint32_t first_stage_;
  uint32_t bytes_;
  uint32_t count_;
  uint32_t index_ = 0;
  uint32_t parity_ = 0;
};

// By the warps that compute, a thread for each run. It reads no global memory.
static_assert(kMostRuns <= 32 * kTunedWarps);
__device__ __forceinline__ void InitPipeline(const TunedRound& tuned, Pipeline& pipeline) {
  const Stage& stage = tuned.stage;
  const Tiling& tiling = tuned.work.round.tiling;
  if (threadIdx.x < stage.count) {
    const Barrier filled{SharedAddress(&pipeline.stages[threadIdx.x].filled)};
    Barrier{SharedAddress(&pipeline.stages[threadIdx.x].emptied)}.Init(32 * tiling.warps());
#if __CUDA_ARCH__ >= 900
    filled.Init(stage.copying_warps);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#else
    filled.Init(33 * stage.copying_warps);  // Each warp, and each lane's copies.
#endif
  }
  if (threadIdx.x >= stage.runs) return;
  const uint32_t chunk = threadIdx.x & (stage.chunks - 1);
  uint32_t run = threadIdx.x >> (__ffs(stage.chunks) - 1);
  uint32_t i = 0;  // The run's plane, counted through the keys and then the values.
#pragma unroll
  for (uint32_t plane = 0; plane < 2 * kPlaneKinds; ++plane) {
    const StagedPlane& staged = stage.planes[plane / kPlaneKinds].items[plane % kPlaneKinds];
    if (i != plane || run < staged.row_runs * staged.head_runs) continue;
    run -= staged.row_runs * staged.head_runs;
    ++i;
  }
  const uint32_t part = i / kPlaneKinds;
  const StagedPlane& staged = stage.planes[part].items[i % kPlaneKinds];
  const PageView& pages = (part == 0 ? tuned.work.source.keys : tuned.work.source.values).pages;
  const PlanePlace& place = pages.planes.items[i % kPlaneKinds];
  const uint32_t row = run / staged.head_runs;
  const uint32_t head = run % staged.head_runs;
  pipeline.runs[threadIdx.x] = {pages.data + place.OffsetOf(row, head),
                                staged.all_heads ? 0 : tiling.block_heads * place.head_stride,
                                place.row_stride,
                                staged.offset +
                                    (chunk << stage.chunk_shift) / kTileRows * staged.tile_stride +
                                    row * staged.row_stride + head * staged.head_stride,
                                staged.run_bytes,
                                static_cast<uint16_t>(chunk),
                                static_cast<uint16_t>(part)};
}

// Starts this warp's copies of one step. Lane i has the page of chunk i, or -1, and its first row
// there.
__device__ __forceinline__ void CopyStep(const TunedRound& tuned, const Pipeline& pipeline,
                                         const StageRing& ring, uint32_t warp, uint32_t head_block,
                                         int32_t page, uint32_t row) {
  const Stage& stage = tuned.stage;
  const SourceJob& source = tuned.work.source;
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t base = ring.stage();
  const uint32_t copied = __ballot_sync(cuda::kFullWarp, page >= 0);
  const Barrier filled = ring.filled();
  // The address of a run, or null. The whole warp calls it.
  const auto source_of = [&](const CopyRun& run) -> const char* {
    const int32_t its_page = __shfl_sync(cuda::kFullWarp, page, run.chunk);
    const uint32_t its_row = __shfl_sync(cuda::kFullWarp, row, run.chunk);
    const int64_t stride =
        run.part == 0 ? source.keys.pages.page_stride : source.values.pages.page_stride;
    if (its_page < 0) return nullptr;
    return run.source +
           (its_page * stride + head_block * run.head_block_stride + its_row * run.row_stride);
  };
  const bool leads = lane == 0 && warp == 0;
  if (leads) ring.missing_chunks() = ~copied & (cuda::kFullWarp >> (32 - stage.chunks));
#if __CUDA_ARCH__ >= 900
  if (lane == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(filled.address),
                 "r"(leads ? __popc(copied) * stage.copied_bytes_per_chunk : 0)
                 : "memory");
  }
  for (uint32_t first = warp; first < stage.runs; first += 32 * stage.copying_warps) {
    const uint32_t i = first + lane * stage.copying_warps;
    const CopyRun run = pipeline.runs[min(i, stage.runs - 1)];
    const char* from = source_of(run);
    if (from == nullptr || i >= stage.runs) continue;
    // Pages are read once, and should not push the workspace out of L2.
    uint64_t policy = 0;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], %4;" ::"r"(base + run.target),
        "l"(from), "r"(run.bytes), "r"(filled.address), "l"(policy)
        : "memory");
  }
#else
  if (lane == 0) filled.Arrive();
  for (uint32_t i = warp; i < stage.runs; i += stage.copying_warps) {
    const CopyRun run = pipeline.runs[i];
    const char* from = source_of(run);
    for (uint32_t at = 16 * lane; from != nullptr && at < run.bytes; at += 16 * 32) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(base + run.target + at),
                   "l"(from + at)
                   : "memory");
    }
  }
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(filled.address) : "memory");
#endif
}

// Multiprocessors do not get equal shares of a full bus, and the launch lasts as long as its
// slowest block. So a block that is behind the mean keeps one more stage in flight. No result
// depends on it.
class Pace {
 public:
  // For each step. It answers from the count that the step before asked for.
  __device__ __forceinline__ bool IsBehind(const Round& round) {
    const uint32_t blocks = round.tiling.blocks;
    const bool behind = Uniform(all_steps_) + blocks / 2 > own_steps_++ * blocks;
    if (threadIdx.x % 32 == 0) all_steps_ = atomicAdd(&round.line->steps_started, 1);
    return behind;
  }

 private:
  uint32_t own_steps_ = 0;
  uint32_t all_steps_ = 0;
};

// The whole work of a copying warp.
template <bool kGaps>
__device__ __forceinline__ void FillStages(const TunedRound& tuned, const Pipeline& pipeline,
                                           StageRing& ring, uint32_t warp) {
  const Stage& stage = tuned.stage;
  const Round& round = tuned.work.round;
  const PageTable& table = tuned.work.source.table;
  const uint32_t lane = threadIdx.x % 32;
  Pace pace;
  ForEachSegment<kGaps>(round, [&](const Segment& segment) {
    const RowsInUse& rows = segment.span.rows;
    const uint32_t alignment = round.tiling.row_alignment;
    const auto look_up = [&](uint32_t position) -> Indices::Halves {
      if (lane >= stage.chunks || position >= rows.end ||
          (kGaps && rows.PastGap(position, alignment) != position)) {
        return {-1, -1};
      }
      return table.entries.Begin(segment.span.sequence,
                                 table.rows_per_page.Divide(position).quotient);
    };
    const uint32_t in_step = lane << stage.chunk_shift;
    uint32_t position = segment.first_row + in_step;
    Indices::Halves next = look_up(position);
    for (uint32_t step = 0; step < segment.steps; ++step) {
      const int64_t page = table.entries.Value(next);
      const uint32_t row = table.rows_per_page.Divide(position).remainder;
      position += round.tiling.step_rows;
      if (kGaps) position = rows.PastGap(position - in_step, alignment) + in_step;
      const bool hurry = stage.paced && pace.IsBehind(round);
      next = look_up(position);
      ring.AwaitRoom(stage.in_flight + (hurry ? 1 : 0));
      CopyStep(tuned, pipeline, ring, warp, segment.head_block,
               static_cast<uint64_t>(page) < table.num_pages ? static_cast<int32_t>(page) : -1,
               row);
      if (page >= table.num_pages && warp == 0) tuned.work.queries.faults.BadIndex(page);
      ring.Advance();
    }
  });
#if __CUDA_ARCH__ < 900
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace kvcache::internal::attention
