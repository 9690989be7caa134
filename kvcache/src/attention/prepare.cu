// The first kernel of a round. Block 0 lays out the line, and the others prepare the queries.

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "attention/kernels.h"
#include "attention/offsets.cuh"
#include "attention/row_pieces.cuh"
#include "rows/rotate.cuh"

namespace kvcache::internal::attention {
namespace {

constexpr uint32_t kThreads = kMostRoundTokens;

// A sequence's queries, and how many rows it has in the source.
struct Sequence {
  uint32_t index;
  int64_t first;
  int64_t end;
  int64_t length;

  __device__ __forceinline__ static Sequence At(const SourceRound& work, uint32_t index) {
    return {index, work.queries.Offset(index), work.queries.Offset(index + 1),
            work.source.LengthOf(index)};
  }
};

// All but its start. It also writes the rows that the token sees.
__device__ __forceinline__ Span SpanOf(const SourceRound& work, const Sequence& sequence,
                                       uint32_t token) {
  const auto& [queries, source, round] = work;
  const Tiling& tiling = round.tiling;
  const auto first = static_cast<uint32_t>(sequence.first);
  const auto end = static_cast<uint32_t>(sequence.end);
  if (token == first && source.IsPastTable(sequence.length)) {
    queries.faults.BadIndex(sequence.length);
  }
  const uint32_t from =
      token - tiling.by_tile_tokens.Divide(token - max(first, round.first_token)).remainder;
  const uint32_t to = min(min(from + tiling.tile_tokens, end), round.first_token + round.tokens);
  const auto reach = static_cast<int32_t>(source.table.tokens);
  Span span{0, 0, sequence.index, from - round.first_token, to - from, RowsInUse::None(), 0, reach};
#pragma unroll 1
  for (uint32_t i = from; i < to; ++i) {
    const VisibleRows visible = queries.RowsSeen(source, sequence.length, first, end, i);
    if (i == token) round.visible[token - round.first_token] = visible;
    span.rows.Add(visible);
    span.first_common_row = max(span.first_common_row, visible.first);
    span.end_common_row = min(span.end_common_row, visible.end);
    if (visible.hidden != 0) {
      span.end_common_row = min(span.end_common_row, max(visible.tree_start, 0));
    }
  }
  span.rows.Close(reach);
  if (span.rows.first < span.rows.end) {
    const uint32_t rows = span.rows.end - span.FirstStepRow(tiling) - span.JumpedRows(tiling);
    span.steps = (rows + tiling.step_rows - 1) >> (__ffs(tiling.step_rows) - 1);
  }
  return span;
}

// For places on the line. Most fit in 32 bits, and the compiler has a short way for those.
__device__ __forceinline__ int64_t Quotient(int64_t place, int64_t divisor) {
  return static_cast<int64_t>(static_cast<uint64_t>(place) / static_cast<uint64_t>(divisor));
}

// A thread for each token, and then for each block. Every load that waits for another delays the
// whole launch, so a token's sequence is first guessed: it is right if all have equal shares.
__device__ __forceinline__ void LayOutLine(const SourceRound& work) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ Span spans[kThreads];
  __shared__ int64_t span_ends[kThreads];
  const auto& [queries, source, round] = work;
  const Tiling& tiling = round.tiling;
  const uint32_t token = round.first_token + threadIdx.x;
  const uint32_t guess = min(tiling.by_tokens_each.Divide(token).quotient, queries.sequences - 1);
  cuda::AwaitPreviousKernel(cuda::Release::kAtEnd);

  Sequence sequence{};
  if (threadIdx.x < round.tokens && queries.sequences != 0) sequence = Sequence::At(work, guess);
  const int64_t first_owned = queries.Offset(0) - round.first_token;
  const int64_t end_owned = queries.Offset(queries.sequences) - round.first_token;
  Line line{};
  if (OffsetsAreUsable(queries, round.first_token == 0)) {
    line.first_token = min(max(first_owned, int64_t{0}), int64_t{round.tokens});
    line.end_token = min(max(end_owned, int64_t{0}), int64_t{round.tokens});
  }
  Span span{};
  int64_t cost = 0;
  if (threadIdx.x >= line.first_token && threadIdx.x < line.end_token) {
    if (token < sequence.first || token >= sequence.end) {
      sequence = Sequence::At(work, SearchOffsets(queries, token));
    }
    span = SpanOf(work, sequence, token);
    if (threadIdx.x == span.first_token) cost = tiling.span_steps + span.steps;
  }
  int64_t length = 0;
  Scan(scan).InclusiveSum(cost, span.start, length);
  span_ends[threadIdx.x] = span.start;
  span.start -= span.steps;
  spans[threadIdx.x] = span;
  if (threadIdx.x < round.tokens) round.spans[threadIdx.x] = span;

  const bool own_blocks = tiling.slice_blocks != 0;
  const uint32_t sharing = own_blocks ? tiling.slice_blocks : tiling.blocks;
  line.block_length = Quotient(length * (own_blocks ? 1 : tiling.slices) + sharing - 1, sharing);
  if (tiling.slices == 1 && length <= INT32_MAX) {
    line.block_length = InWholeSpans(line.block_length, length, queries.sequences);
  }
  line.slice_length = own_blocks ? line.block_length * sharing : length;
  __syncthreads();
  if (threadIdx.x == kThreads - 1) {
    line.blocks_per_step = __drcp_rn(static_cast<double>(line.block_length));
    *round.line = line;
  }
#pragma unroll 1
  for (uint32_t block = threadIdx.x; block < tiling.blocks; block += kThreads) {
    int64_t from = block * line.block_length;
    const int64_t slice =
        from < line.slice_length ? 0 : Quotient(from, max(line.slice_length, int64_t{1}));
    from -= slice * line.slice_length;
    // How many spans end by `from`. A search by fours has half the dependent loads.
    uint32_t low = 0;
#pragma unroll
    for (uint32_t stride = kThreads / 4; stride >= 1; stride /= 4) {
      low += stride *
             ((span_ends[low + stride - 1] <= from) + (span_ends[low + 2 * stride - 1] <= from) +
              (span_ends[low + 3 * stride - 1] <= from));
    }
    const bool idle = slice >= tiling.slices || from >= length;
    round.block_starts[block] = {spans[low], from, idle ? 0 : from + line.block_length,
                                 static_cast<uint32_t>(slice), line.end_token};
  }
}

// The exponent of the least power of two above a magnitude, kept where its inverse is a float.
__device__ int ExponentAbove(float magnitude) {
  return min(static_cast<int>(codec::BitsOf(magnitude) >> 23) - 126, 126);
}

// A key is (stored @ rotation.T) * scale + offset, so its product with q is
// stored . ((q * scale) @ rotation) + q . offset. Powers of two go into the ScoreMap.
__device__ void PrepareQuery(const SourceRound& work) {
  const auto& [queries, source, round] = work;
  const StoredRows& keys = source.keys;
  const uint32_t dim = keys.coding.dim;
  const uint32_t lanes = 1U << LaneShiftFor(dim);
  const uint32_t first_column = (threadIdx.x & (lanes - 1)) * kPiece;
  const uint32_t query = ((blockIdx.x - 1) * kThreads + threadIdx.x) >> LaneShiftFor(dim);
  // A team with no query has no columns, and still takes part in its warp's shuffles.
  const uint32_t end_column = query < round.tokens * round.query_heads ? dim : 0;
  const auto [token, query_head] = round.tiling.by_query_heads.Divide(query);
  const uint32_t head = round.tiling.by_group.Divide(query_head).quotient;
  const char* row = queries.rows.rows.At({0, round.first_token + token, query_head});
  cuda::AwaitPreviousKernel(cuda::Release::kAtEnd);

  float x[kPiece] = {};
  float greatest = 0;
  float greatest_scale = 0;
  double bias = 0;
  for (uint32_t column = first_column; column < end_column; column += lanes * kPiece) {
    LoadValues<kPiece, true, false>(queries.rows, row, column, x);
    greatest = fmaxf(greatest, codec::MaxMagnitude<kPiece>(x));
    if (!keys.channels.given()) continue;
    const ChannelPiece channels(keys.channels, head, column, queries.faults);
    greatest_scale = fmaxf(greatest_scale, codec::MaxMagnitude<kPiece>(channels.scales));
#pragma unroll
    for (int i = 0; i < kPiece; ++i) bias += double{x[i]} * channels.offsets[i];
  }
  const int query_exponent = ExponentAbove(TeamMax(greatest, lanes));
  int scale_exponent = 0;
  if (keys.channels.given()) {
    scale_exponent = ExponentAbove(TeamMax(greatest_scale, lanes));
    bias = TeamSum(bias, lanes);
  }
  // ExponentAbove stops two bits short of the greatest floats, and a rotation may add four.
  const int spare_bits = keys.coding.rotator.size != 0 ? 6 : 2;
  const float headroom = kPreparedQueryBound * codec::InverseOfE8m0(127 + spare_bits);

  for (uint32_t sweep = 0; sweep < dim; sweep += lanes * kPiece) {
    const uint32_t column = sweep + first_column;
    const bool live = column < end_column;
    if (live && dim > lanes * kPiece) LoadValues<kPiece, true, false>(queries.rows, row, column, x);
#pragma unroll
    for (float& value : x) value = value * codec::InverseOfE8m0(127 + query_exponent) * headroom;
    if (live && keys.channels.given()) {
      const ChannelPiece channels(keys.channels, head, column, {});
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        x[i] *= channels.scales[i] * codec::InverseOfE8m0(127 + scale_exponent);
      }
    }
    Rotate<kPiece, false>(x, keys.coding.rotator);
    if (live && round.tiling.fp16_queries) {
      const uint32_t quarter = column / kPiece >> (LaneShiftFor(dim) - 2);
#pragma unroll
      for (float& value : x) value *= kFp16QueryScale;
      StoreVector<DType::kFp16, kPiece, false>(
          round.queries + 2 * (query * dim + 4 * column - quarter * (dim - kPiece)), x);
    } else if (live) {
      StoreVector<DType::kFp32, kPiece, false>(round.queries + 4 * (query * dim + column), x);
    }
  }

  if (first_column != 0 || end_column == 0) return;
  const double to_score = queries.softmax_scale * kLog2E;
  const double power =
      __hiloint2double((1023 + query_exponent + scale_exponent + spare_bits) << 20, 0);
  round.score_maps[query] = {
      Saturate(static_cast<float>(to_score * power * (1 / kPreparedQueryBound)), FLT_MAX),
      Saturate(static_cast<float>(to_score * bias), kLargestScore)};
  if (!IsUsableScale(keys.coding.scale.At(head)) ||
      !IsUsableScale(source.values.coding.scale.At(head))) {
    queries.faults.BadScale();
  }
}

template <int kSources>
struct Sources {
  SourceRound items[kSources];
};

// Blocks along y take the other sources.
template <int kSources>
__global__ void __launch_bounds__(kThreads, 4)
    PrepareKernel(const __grid_constant__ Sources<kSources> sources, cuda::Release release) {
  const SourceRound& work = sources.items[kSources == 1 ? 0 : blockIdx.y];
  // The attend kernel reads no global memory until this one has ended, and is slow to start.
  cuda::ReleaseNextKernel(release);
  if (blockIdx.x != 0) {
    PrepareQuery(work);
    return;
  }
  LayOutLine(work);
}

template <int kSources>
int LaunchPrepareOf(const SourceRound* works, uint32_t count, cuda::Queue queue) {
  Sources<kSources> sources;
  std::copy_n(works, count, sources.items);
  const Round& round = works->round;
  const uint32_t lanes = round.tokens * round.query_heads
                         << LaneShiftFor(works->source.keys.coding.dim);
  cuda::PreferSharedMemory<PrepareKernel<kSources>>(round.tiling.tuned);
  return cuda::Launch<PrepareKernel<kSources>>(
      {{1 + cuda::CeilDiv(lanes, kThreads), count}, kThreads}, queue, sources);
}

}  // namespace

int LaunchPrepare(const SourceRound* works, uint32_t count, cuda::Queue queue) {
  return count == 1 ? LaunchPrepareOf<1>(works, count, queue)
                    : LaunchPrepareOf<kMostSources>(works, count, queue);
}

}  // namespace kvcache::internal::attention
