#pragma once

// The tuned attend kernel: one block for each multiprocessor, and one warp for each KV head.

#include "attention/first_rows.cuh"
#include "attention/pipeline.cuh"
#include "attention/warp_attention.cuh"

namespace kvcache::internal::attention {

// The way of a tile that is capped, lies at the edge of its span, or has a new greatest score.
// `position` is that of its first row.
template <bool kGaps, class Attention>
__device__ __forceinline__ void ScoreCarefully(const SourceRound& work, const Segment& segment,
                                               uint32_t warp, int32_t position,
                                               Attention& attention,
                                               typename Attention::Tile& tile) {
  typename Attention::Scores scores;
  constexpr int kScores = sizeof(scores) / sizeof(float);
  attention.ScoresOf(tile, scores);
  if (work.queries.softcap != 0) {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      scores[i / 4][i % 4] = SoftCapped(scores[i / 4][i % 4], work.queries.softcap * kLog2E);
    }
  }
  const Span& span = segment.span;
  if (span.first_common_row > position || span.end_common_row - position < int32_t{kTileRows}) {
    const auto in_span = [&](int32_t row) {
      return row >= span.rows.first - position && row < span.rows.end - position &&
             !(kGaps && span.rows.InGap(position + row));
    };
    // Rows outside the span may hold NaN, which even a weight of zero would let through.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!in_span(Attention::ValueRow(i))) tile.values[i] = {};
      if (i < 2 && !in_span(Attention::KeyRow(i))) tile.value_scales[i] = 1;
    }
    const bool all_alike =
        span.first_common_row == span.rows.first && span.end_common_row == span.rows.end;
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) {
      VisibleRows visible = VisibleRows::All(INT32_MAX);
      if (!all_alike) {
        visible =
            work.round.visible[Attention::ColumnOf(work.round, segment, warp, i / 2, i % 2).token];
      }
#pragma unroll
      for (int y = 0; y < 2; ++y) {
        const int32_t row = Attention::KeyRow(y);
        if (!(in_span(row) & visible.Sees<kGaps>(position + row)))
          scores[i / 2][2 * y + i % 2] = -INFINITY;
      }
    }
  }
  attention.FitReferences(scores, tile);
}

// Wider codes wait for memory in any case, and wider rows leave no registers for a second tile.
template <class Codec, int kDim>
inline constexpr bool kPaired = Codec::kTraits.code_bits == 4 && kDim <= 128;

template <class Codec, int kDim, int kColumnTiles, bool kGaps>
__device__ __forceinline__ void AttendSegment(const TunedRound& tuned, const Segment& segment,
                                              uint32_t warp, StageRing& ring) {
  using Attention = WarpAttention<Codec, kDim, kColumnTiles>;
  const Round& round = tuned.work.round;
  const Tiling& tiling = round.tiling;
  const Stage& stage = tuned.stage;
  const SourceJob& source = tuned.work.source;
  const Span& span = segment.span;
  Attention attention(round, segment, warp);
  const uint32_t first_head = segment.head_block * tiling.block_heads;
  const auto [first_tile, head] = tiling.by_block_heads.Divide(warp);
  const StagedRows<Codec> keys(stage.planes[0], source.keys.coding, first_head, head,
                               Attention::KeyRow(0), Attention::kKeyValues * Attention::t());
  const StagedRows<Codec> values(stage.planes[1], source.values.coding, first_head, head,
                                 Attention::ValueRow(0), Attention::kValueValues * Attention::g());
  const StagedRows<Codec> value_scales(stage.planes[1], source.values.coding, first_head, head,
                                       Attention::KeyRow(0), 0);
  const uint32_t step_rows = Uniform(tiling.step_rows);
  const uint32_t head_warps = Uniform(tiling.head_warps);
  // Steps that start in this range have no row that needs care.
  const int32_t first_plain = span.first_common_row;
  const int32_t last_plain = Uniform(
      tuned.work.queries.softcap != 0 ? -1 : span.end_common_row - static_cast<int32_t>(step_rows));

  // In a short segment, fetching the code for pairs would cost more than they save.
  const bool pairs = segment.steps > kShortSteps;
  int32_t position = segment.first_row;
  for (uint32_t step = 0; step < segment.steps; ++step) {
    const uint32_t missing = ring.AwaitFilled();
    const bool plain = (missing == 0) & (position >= first_plain) & (position <= last_plain);
    uint32_t index = first_tile;
    if constexpr (kPaired<Codec, kDim>) {
      // Two tiles at once hide each other's latencies. Any that need care are done again below.
#pragma unroll 1
      for (; plain && pairs && step != 0 && (index + head_warps) * kTileRows < step_rows;
           index += 2 * head_warps) {
        typename Attention::Tile tiles[2];
        attention.Multiply(keys, values, value_scales, {ring.stage(), index}, tiles[0]);
        attention.Multiply(keys, values, value_scales, {ring.stage(), index + head_warps},
                           tiles[1]);
        if (!attention.TryReferences(tiles)) break;
        attention.Add(tiles[0]);
        attention.Add(tiles[1]);
      }
    }
#pragma unroll 1
    for (; index * kTileRows < step_rows; index += head_warps) {
      const int32_t row = index * kTileRows;
      if (!plain &&
          (((missing >> (row >> stage.chunk_shift)) & 1) != 0 || row >= span.rows.end - position ||
           row + int32_t{kTileRows} <= span.rows.first - position)) {
        continue;
      }
      typename Attention::Tile tile[1];
      attention.Multiply(keys, values, value_scales, {ring.stage(), index}, tile[0]);
      if (!(attention.TryReferences(tile) & plain)) {
        ScoreCarefully<kGaps>(tuned.work, segment, warp, position + row, attention, tile[0]);
      }
      attention.Add(tile[0]);
    }
    ring.Release();
    position += step_rows;
    // Common rows come after any gap.
    if (kGaps && !plain) position = span.rows.PastGap(position, tiling.row_alignment);
  }
  attention.WritePartials(round, segment, warp);
}

inline constexpr uint32_t kTunedThreads = 32 * (kTunedWarps + kCopyingWarps);

// On sm_90a the copying warps give their registers to the others. Unless the accumulators are many,
// a quarter of the file then stays free, so that the kernels before and after can overlap this one.
template <int kDim, int kColumnTiles>
struct Registers {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  static constexpr bool kAll = kDim * kColumnTiles >= 256;
  static constexpr uint32_t kThreadsBound = kAll ? kTunedThreads : 512;

  __device__ __forceinline__ static void Give() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kAll ? 56 : 48));
  }
  __device__ __forceinline__ static void Take() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kAll ? 224 : 168));
  }
#else
  static constexpr uint32_t kThreadsBound = kTunedThreads;

  __device__ __forceinline__ static void Give() {}
  __device__ __forceinline__ static void Take() {}
#endif
};

// Both kinds of warp meet here, each from its own branch.
__device__ __forceinline__ void AwaitInit() {
  asm volatile("barrier.sync 1, %0;" ::"n"(kTunedThreads) : "memory");
}
// For a warp that will not touch the pipeline.
__device__ __forceinline__ void SkipInit() {
  asm volatile("barrier.arrive 1, %0;" ::"n"(kTunedThreads) : "memory");
}

// Jumping over gaps costs a long launch up to 2%, so only the sources that may have one pay for it.
template <class Codec, int kDim, int kColumnTiles, bool kGaps = false>
__global__ void __launch_bounds__((Registers<kDim, kColumnTiles>::kThreadsBound), 1)
    TunedAttendKernel(const __grid_constant__ TunedRound tuned, cuda::Release release) {
  extern __shared__ __align__(128) char shared[];
  auto& pipeline = *reinterpret_cast<Pipeline*>(shared);
  const uint32_t warp = Uniform(threadIdx.x / 32);
  StageRing ring(pipeline, tuned.stage);
  const Round& round = tuned.work.round;
  if (warp >= kTunedWarps) {
    Registers<kDim, kColumnTiles>::Give();
    if (warp - kTunedWarps >= tuned.stage.copying_warps) {
      SkipInit();
      if (warp == kTunedWarps + kCopyingWarps - 1) PrefetchFirstRows(tuned);
      cuda::AwaitPreviousKernel(release);
      return;
    }
    AwaitInit();
    cuda::AwaitPreviousKernel(release);
    FillStages<kGaps>(tuned, pipeline, ring, warp - kTunedWarps);
  } else {
    InitPipeline(tuned, pipeline);
    AwaitInit();
    Registers<kDim, kColumnTiles>::Take();
    cuda::AwaitPreviousKernel(release);
    if (warp >= round.tiling.warps()) return;
    ForEachSegment<kGaps>(round, [&](const Segment& segment) {
      AttendSegment<Codec, kDim, kColumnTiles, kGaps>(tuned, segment, warp, ring);
    });
  }
}

template <auto kKernel>
int LaunchTunedKernel(const TunedRound& tuned, cuda::Queue queue) {
  const uint32_t shared_bytes = tuned.stage.offset + tuned.stage.count * tuned.stage.bytes;
  cuda::PreferSharedMemory<kKernel>(true);
  return cuda::Launch<kKernel>({{tuned.work.round.tiling.blocks}, kTunedThreads, shared_bytes},
                               queue, tuned);
}

template <class Codec, int kDim>
int LaunchTunedWidth(const TunedRound& tuned, cuda::Queue queue) {
  if (tuned.work.source.filter.may_leave_gap()) {
    return LaunchTunedKernel<TunedAttendKernel<Codec, kDim, 1, true>>(tuned, queue);
  }
  return tuned.work.round.tiling.columns() <= kTileColumns
             ? LaunchTunedKernel<TunedAttendKernel<Codec, kDim, 1>>(tuned, queue)
             : LaunchTunedKernel<TunedAttendKernel<Codec, kDim, MostColumnTiles(kDim)>>(tuned,
                                                                                        queue);
}

template <class Codec>
int LaunchTunedAttend(const TunedRound& tuned, cuda::Queue queue) {
  switch (tuned.work.source.keys.coding.dim) {
    case 64:
      return LaunchTunedWidth<Codec, 64>(tuned, queue);
    case 128:
      return LaunchTunedWidth<Codec, 128>(tuned, queue);
    default:
      return LaunchTunedWidth<Codec, 256>(tuned, queue);
  }
}

}  // namespace kvcache::internal::attention
