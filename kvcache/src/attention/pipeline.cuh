#pragma once

// The tuned kernel's ring of stages in shared memory. One warp fills them, running ahead across
// segments, and the others read them. From sm_90 it uses bulk copies, and before that cp.async.

#include "attention/kernels.h"
#include "attention/segments.cuh"
#include "cuda/launch.cuh"

namespace kvcache::internal::attention {

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

class Barrier {
 public:
  __device__ __forceinline__ void Init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void Arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address())
                 : "memory");
  }
  // Until the phase of this parity has ended.
  __device__ __forceinline__ void Wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  __device__ __forceinline__ uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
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
  Barrier filled[kMostStages];
  Barrier emptied[kMostStages];
  uint32_t copied_chunks[kMostStages];  // A bit each. The others are padding, or past the span.
  CopyRun runs[kMostRuns];
};
static_assert(sizeof(Pipeline) <= kPipelineBytes);

// A place in the ring.
struct StageCursor {
  uint32_t index = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void Advance(uint32_t count) {
    if (++index != count) return;
    index = 0;
    parity ^= 1;
  }
};

// By the whole block, which then synchronises. It reads no global memory.
__device__ __forceinline__ void InitPipeline(const TunedRound& tuned, Pipeline& pipeline) {
  const Stage& stage = tuned.stage;
  const Tiling& tiling = tuned.work.round.tiling;
  if (threadIdx.x < stage.count) {
#if __CUDA_ARCH__ >= 900
    pipeline.filled[threadIdx.x].Init(1);
    pipeline.emptied[threadIdx.x].Init(tiling.warps());
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#else
    pipeline.filled[threadIdx.x].Init(33);  // Each lane's copies, and copied_chunks.
    pipeline.emptied[threadIdx.x].Init(tiling.warps());
#endif
  }
  if (threadIdx.x >= stage.runs) return;
  const uint32_t chunk = threadIdx.x % stage.chunks;
  uint32_t run = threadIdx.x / stage.chunks;
#pragma unroll 1
  for (uint32_t i = 0; i < 2 * kPlaneKinds; ++i) {
    const uint32_t part = i / kPlaneKinds;
    const StagedPlane& staged = stage.planes[part].items[i % kPlaneKinds];
    if (run >= staged.row_runs * staged.head_runs) {
      run -= staged.row_runs * staged.head_runs;
      continue;
    }
    const PageView& pages = (part == 0 ? tuned.work.source.keys : tuned.work.source.values).pages;
    const PlanePlace& place = pages.planes.items[i % kPlaneKinds];
    const uint32_t row = run / staged.head_runs;
    const uint32_t head = run % staged.head_runs;
    pipeline.runs[threadIdx.x] = {
        pages.data + place.OffsetOf(row, head),
        staged.all_heads ? 0 : tiling.block_heads * place.head_stride,
        place.row_stride,
        staged.offset + ((chunk << stage.chunk_shift) + row) * staged.row_stride +
            head * staged.head_stride,
        staged.run_bytes,
        static_cast<uint16_t>(chunk),
        static_cast<uint16_t>(part)};
    return;
  }
}

// Starts the copies of one step. Lane i has the page of chunk i, or -1, and its first row there.
__device__ __forceinline__ void CopyStep(const TunedRound& tuned, Pipeline& pipeline,
                                         uint32_t index, uint32_t head_block, int32_t page,
                                         uint32_t row) {
  const Stage& stage = tuned.stage;
  const SourceJob& source = tuned.work.source;
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t base = SharedAddress(&pipeline) + kPipelineBytes + index * stage.bytes;
  const uint32_t copied = __ballot_sync(cuda::kFullWarp, page >= 0);
  Barrier& filled = pipeline.filled[index];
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
  if (lane == 0) pipeline.copied_chunks[index] = copied;
#if __CUDA_ARCH__ >= 900
  if (lane == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(filled.address()),
                 "r"(__popc(copied) * stage.copied_bytes_per_chunk)
                 : "memory");
  }
  for (uint32_t first = 0; first < stage.runs; first += 32) {
    const CopyRun run = pipeline.runs[min(first + lane, stage.runs - 1)];
    const char* from = source_of(run);
    if (from == nullptr || first + lane >= stage.runs) continue;
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(base + run.target),
        "l"(from), "r"(run.bytes), "r"(filled.address())
        : "memory");
  }
#else
  if (lane == 0) filled.Arrive();
  for (uint32_t i = 0; i < stage.runs; ++i) {
    const CopyRun run = pipeline.runs[i];
    const char* from = source_of(run);
    for (uint32_t at = 16 * lane; from != nullptr && at < run.bytes; at += 16 * 32) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(base + run.target + at),
                   "l"(from + at)
                   : "memory");
    }
  }
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(filled.address())
               : "memory");
#endif
}

// The whole work of the copying warp.
__device__ __forceinline__ void FillStages(const TunedRound& tuned, Pipeline& pipeline) {
  const Stage& stage = tuned.stage;
  const Round& round = tuned.work.round;
  const PageTable& table = tuned.work.source.table;
  const uint32_t lane = threadIdx.x % 32;
  StageCursor cursor;
  Segment segment;
  for (SegmentWalk walk(round); walk.Next(round, segment);) {
    const auto look_up = [&](uint32_t position) -> Indices::Halves {
      if (lane >= stage.chunks || position >= segment.span.end_row) return {-1, -1};
      return table.entries.Begin(segment.span.sequence,
                                 table.rows_per_page.Divide(position).quotient);
    };
    uint32_t position = segment.first_row + (lane << stage.chunk_shift);
    Indices::Halves next = look_up(position);
    for (uint32_t step = 0; step < segment.steps; ++step) {
      const int64_t page = table.entries.Value(next);
      const uint32_t row = table.rows_per_page.Divide(position).remainder;
      position += round.tiling.step_rows;
      next = look_up(position);
      if (page >= table.num_pages) tuned.work.queries.faults.BadIndex(page);
      pipeline.emptied[cursor.index].Wait(cursor.parity ^ 1);
      CopyStep(tuned, pipeline, cursor.index, segment.head_block,
               static_cast<uint64_t>(page) < table.num_pages ? static_cast<int32_t>(page) : -1, row);
      cursor.Advance(stage.count);
    }
  }
#if __CUDA_ARCH__ < 900
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace kvcache::internal::attention
