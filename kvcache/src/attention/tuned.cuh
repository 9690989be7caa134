#pragma once

// The tuned attend kernel: one block for each multiprocessor, and one warp for each KV head.

#include "attention/pipeline.cuh"
#include "attention/warp_attention.cuh"

namespace kvcache::internal::attention {

__device__ __forceinline__ StagedRows StagedRowsOf(const PerPlane<StagedPlane>& planes,
                                                   const Coding& coding, uint32_t first_head,
                                                   uint32_t head_in_block) {
  StagedRows rows{nullptr, {}, planes, StaticScaleOrZero(coding, first_head + head_in_block)};
#pragma unroll
  for (int i = 0; i < kPlaneKinds; ++i) {
    const StagedPlane& plane = planes.items[i];
    rows.offsets.items[i] =
        plane.offset + ((plane.all_heads ? first_head : 0) + head_in_block) * plane.head_stride;
  }
  return rows;
}

// For a tile at the edge of a span. `position` is that of the stage's first row.
template <class Attention, int kColumnTiles>
__device__ __forceinline__ void MaskScores(const Round& round, const Segment& segment,
                                           uint32_t warp, const RowTile& tile, int32_t position,
                                           float (&scores)[kColumnTiles][4]) {
  const bool all_see_all = position + tile.first >= segment.span.first_common_row &&
                           position + tile.end <= segment.span.end_common_row;
#pragma unroll
  for (int i = 0; i < 2 * kColumnTiles; ++i) {
    VisibleRows visible = VisibleRows::All(INT32_MAX);
    if (!all_see_all) {
      visible = round.visible[Attention::ColumnOf(round, segment, warp, i / 2, i % 2).token];
    }
#pragma unroll
    for (int y = 0; y < 2; ++y) {
      const int32_t row = Attention::g() + 8 * y;
      if (!tile.IsLive(row) || !visible.Sees(position + tile.start + row)) {
        scores[i / 2][2 * y + i % 2] = -INFINITY;
      }
    }
  }
}

template <class Codec, int kDim, int kColumnTiles>
__device__ __forceinline__ void AttendSegment(const TunedRound& tuned, const Segment& segment,
                                              uint32_t warp, Pipeline& pipeline,
                                              StageCursor& cursor) {
  using Attention = WarpAttention<Codec, kDim, kColumnTiles>;
  const Round& round = tuned.work.round;
  const Tiling& tiling = round.tiling;
  const Stage& stage = tuned.stage;
  const SourceJob& source = tuned.work.source;
  const uint32_t first_head = segment.head_block * tiling.block_heads;
  const uint32_t head = warp % tiling.block_heads;
  const int32_t first_tile = warp / tiling.block_heads * kTileRows;
  StagedRows keys = StagedRowsOf(stage.planes[0], source.keys.coding, first_head, head);
  StagedRows values = StagedRowsOf(stage.planes[1], source.values.coding, first_head, head);
  Attention attention(round, segment, warp);

  for (uint32_t step = 0; step < segment.steps; ++step) {
    const auto position = static_cast<int32_t>(segment.first_row + step * tiling.step_rows);
    const Span& span = segment.span;
    keys.stage = values.stage =
        reinterpret_cast<char*>(&pipeline) + (kPipelineBytes + cursor.index * stage.bytes);
    pipeline.filled[cursor.index].Wait(cursor.parity);
    const uint32_t copied = pipeline.copied_chunks[cursor.index];
#pragma unroll 1
    for (int32_t start = first_tile; start < tiling.step_rows;
         start += kTileRows * tiling.head_warps) {
      const int32_t end = start + kTileRows;
      const RowTile tile{start, max(start, span.first_row - position),
                         min(end, span.end_row - position)};
      if (tile.first >= tile.end || ((copied >> (start >> stage.chunk_shift)) & 1) == 0) continue;
      typename Attention::Scores scores;
      attention.Score(keys, tile, scores);
      if (const float cap = tuned.work.queries.softcap; cap != 0) {
#pragma unroll
        for (int i = 0; i < 4 * kColumnTiles; ++i) {
          scores[i / 4][i % 4] = SoftCapped(scores[i / 4][i % 4], cap * kLog2E);
        }
      }
      if (start < span.first_common_row - position || end > span.end_common_row - position) {
        MaskScores<Attention>(round, segment, warp, tile, position, scores);
      }
      attention.Add(values, tile, scores);
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) pipeline.emptied[cursor.index].Arrive();
    cursor.Advance(stage.count);
  }
  attention.WritePartials(round, segment, warp);
}

template <class Codec, int kDim, int kColumnTiles>
__global__ void __launch_bounds__(32 * (kTunedWarps + 1), 1)
    TunedAttendKernel(const __grid_constant__ TunedRound tuned, cuda::Release release) {
  extern __shared__ __align__(128) char shared[];
  auto& pipeline = *reinterpret_cast<Pipeline*>(shared);
  InitPipeline(tuned, pipeline);
  __syncthreads();
  cuda::AwaitPreviousKernel(release);

  // The shuffle tells the compiler that a warp's lanes agree, which frees registers.
  const uint32_t warp = __shfl_sync(cuda::kFullWarp, threadIdx.x / 32, 0);
  const Round& round = tuned.work.round;
  if (warp == kTunedWarps) {
    FillStages(tuned, pipeline);
  } else if (warp < round.tiling.warps()) {
    StageCursor cursor;
    Segment segment;
    for (SegmentWalk walk(round); walk.Next(round, segment);) {
      AttendSegment<Codec, kDim, kColumnTiles>(tuned, segment, warp, pipeline, cursor);
    }
  }
}

template <class Codec, int kDim>
int LaunchTunedWidth(const TunedRound& tuned, cuda::Queue queue) {
  const Tiling& tiling = tuned.work.round.tiling;
  const cuda::Shape shape{{tiling.blocks},
                          32 * (kTunedWarps + 1),
                          kPipelineBytes + tuned.stage.count * tuned.stage.bytes};
  return tiling.columns() <= kTileColumns
             ? cuda::Launch<TunedAttendKernel<Codec, kDim, 1>>(shape, queue, tuned)
             : cuda::Launch<TunedAttendKernel<Codec, kDim, MostColumnTiles(kDim)>>(shape, queue,
                                                                                   tuned);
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
