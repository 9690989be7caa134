// The attend kernel for any format, width and page, in fp32. A block is one warp. In a step each
// lane scores one row, and then sums its own pieces of all the step's values.

#include "attention/dot_key.cuh"
#include "attention/kernels.h"
#include "attention/row_pieces.cuh"
#include "attention/segments.cuh"

namespace kvcache::internal::attention {
namespace {

constexpr int kColumns = kGeneralColumns;

// Shared memory, after which come the sums: float [kColumns, the values' width].
struct StepRows {
  float4 weights[kGeneralRows];  // For each column.
  int32_t slots[kGeneralRows];   // Of the live rows, which come first.
};
static_assert(kColumns == 4);

__device__ __forceinline__ void AddValues(const StoredRows& values, uint32_t head, uint32_t column,
                                          const StepRows& step, uint32_t rows,
                                          float (&sums)[kColumns][kPiece]) {
  const float static_scale = StaticScaleOrZero(values.coding, head);
  VisitRow(values.coding.format, [&]<class Row>(Row) {
#pragma unroll 2
    for (uint32_t r = 0; r < rows; ++r) {
      const codec::RowAddress row = values.pages.Address(step.slots[r], head);
      float value[kPiece];
      Row::Decode(Row::LoadPiece(row, column), column, Row::LoadOuterScale(row, static_scale),
                  value);
      const float4 all = step.weights[r];
      const float weights[kColumns] = {all.x, all.y, all.z, all.w};
#pragma unroll
      for (int i = 0; i < kColumns * kPiece; ++i) {
        float& sum = sums[i / kPiece][i % kPiece];
        sum = fmaf(weights[i / kPiece], value[i % kPiece], sum);
      }
    }
  });
}

__device__ void AttendSegment(const SourceRound& work, const Segment& segment, StepRows& step,
                              float* all_sums) {
  const auto& [queries, source, round] = work;
  const uint32_t lane = threadIdx.x;
  const uint32_t head = segment.head_block;
  const uint32_t dim = source.values.coding.dim;
  Column columns[kColumns];
  const float* prepared[kColumns];
  Denominator denominators[kColumns];
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    columns[c] = Column::Of(round, segment, 0, c);
    prepared[c] =
        reinterpret_cast<const float*>(round.queries) + columns[c].query * source.keys.coding.dim;
    denominators[c] = {kNoScore, 0};
  }

  const RowsInUse& rows = segment.span.rows;
  uint32_t step_row = segment.first_row;
  for (uint32_t s = 0; s < segment.steps; ++s, step_row = rows.PastGap(step_row + kGeneralRows)) {
    const uint32_t position = step_row + lane;
    const Found found = position < rows.end && !rows.InGap(position)
                            ? source.Find(segment.span.sequence,
                                          round.first_token + segment.span.first_token, position)
                            : Found{-1};
    if (found.is_bad()) queries.faults.BadIndex(found.index);
    float dots[kColumns] = {};
    if (found.is_row) {
      const codec::RowAddress row = source.keys.pages.Address(found.index, head);
      DotKey<2>(
          source.keys, row, StaticScaleOrZero(source.keys.coding, head),
          [&](int c, uint32_t column) { return prepared[c] + column; }, dots);
    }

    // The sums stay normalised, so that they cannot outgrow the values.
    float weights[kColumns];
    float kept[kColumns];
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      float score = ScoreOf(dots[c], round.score_maps[columns[c].query]);
      if (queries.softcap != 0) score = SoftCapped(score, queries.softcap * kLog2E);
      if (!found.is_row || !round.visible[columns[c].token].Sees(position)) score = -INFINITY;
      const float reference = fmaxf(denominators[c].reference, TeamMax(score));
      const float earlier = denominators[c].sum * exp2f(denominators[c].reference - reference);
      const float odds = exp2f(score - reference);
      denominators[c] = {reference, earlier + TeamSum(odds)};
      const float inverse = denominators[c].sum == 0 ? 0 : 1 / denominators[c].sum;
      kept[c] = earlier * inverse;
      weights[c] = odds * inverse * kPartialScale;
    }
    const uint32_t live = __ballot_sync(cuda::kFullWarp, found.is_row);
    __syncwarp();
    if (found.is_row) {
      const uint32_t place = __popc(live & ((1U << lane) - 1));
      step.slots[place] = static_cast<int32_t>(found.index);
      step.weights[place] = {weights[0], weights[1], weights[2], weights[3]};
    }
    __syncwarp();

    for (uint32_t column = lane * kPiece; column < dim; column += 32 * kPiece) {
      float sums[kColumns][kPiece];
#pragma unroll
      for (int i = 0; i < kColumns * kPiece; ++i) {
        const int c = i / kPiece;
        sums[c][i % kPiece] = s == 0 ? 0 : all_sums[c * dim + column + i % kPiece] * kept[c];
      }
      AddValues(source.values, head, column, step, __popc(live), sums);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const bool last = s + 1 == segment.steps && columns[c].live;
        float* target = last ? round.partials + columns[c].partial * dim : all_sums + c * dim;
        StoreVector<DType::kFp32, kPiece, false>(reinterpret_cast<char*>(target + column), sums[c]);
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    if (lane == 0 && columns[c].live) round.denominators[columns[c].partial] = denominators[c];
  }
}

__global__ void __launch_bounds__(32, kGeneralBlocksPerMultiprocessor)
    GeneralAttendKernel(const __grid_constant__ SourceRound work, cuda::Release release) {
  extern __shared__ StepRows step_rows[];
  cuda::AwaitPreviousKernel(release);
  ForEachSegment<true>(work.round, [&](const Segment& segment) {
    AttendSegment(work, segment, step_rows[0], reinterpret_cast<float*>(step_rows + 1));
  });
}

}  // namespace

int LaunchGeneralAttend(const SourceRound& work, cuda::Queue queue) {
  const uint32_t shared_bytes =
      sizeof(StepRows) + kColumns * work.source.values.coding.dim * sizeof(float);
  return cuda::Launch<GeneralAttendKernel>({{work.round.tiling.blocks}, 32, shared_bytes}, queue,
                                           work);
}

}  // namespace kvcache::internal::attention
