// The first kernel of a round. Block 0 lays out the line, and the others prepare the queries.

#include <cub/block/block_scan.cuh>

#include "attention/kernels.h"
#include "attention/row_pieces.cuh"
#include "rows/rotate.cuh"

namespace kvcache::internal::attention {
namespace {

constexpr uint32_t kThreads = kMostRoundTokens;
// Starting a span and writing its partials takes about as long as this many steps.
constexpr int64_t kSpanSteps = 1;

// By the whole block. With a bad offset no query has a sequence.
__device__ bool OffsetsAreUsable(const QueryJob& queries, bool report) {
  bool bad = false;
  for (uint32_t i = threadIdx.x; queries.offsets.data != nullptr && i <= queries.sequences;
       i += kThreads) {
    const int64_t offset = queries.Offset(i);
    if (offset >= (i == 0 ? 0 : queries.Offset(i - 1)) && offset <= queries.tokens) continue;
    bad = true;
    if (report) queries.faults.BadIndex(offset);
  }
  return __syncthreads_or(bad) == 0;
}

// The token is some sequence's.
__device__ uint32_t SequenceOf(const QueryJob& queries, uint32_t token) {
  if (queries.offsets.data == nullptr) return token / queries.tokens_each;
  uint32_t low = 0;
  for (uint32_t high = queries.sequences; high - low > 1;) {
    const uint32_t middle = (low + high) / 2;
    (queries.Offset(middle) <= token ? low : high) = middle;
  }
  return low;
}

// All but its start. It also writes the rows that the token sees.
__device__ Span SpanOf(const SourceRound& work, uint32_t token) {
  const auto& [queries, source, round] = work;
  const Tiling& tiling = round.tiling;
  const uint32_t sequence = SequenceOf(queries, token);
  const auto first = static_cast<uint32_t>(queries.Offset(sequence));
  const auto end = static_cast<uint32_t>(queries.Offset(sequence + 1));
  const int64_t length = source.lengths.At(0, sequence);
  if (token == first && length > source.table.tokens) queries.faults.BadIndex(length);

  const uint32_t from = token - (token - max(first, round.first_token)) % tiling.tile_tokens;
  const uint32_t to = min(min(from + tiling.tile_tokens, end), round.first_token + round.tokens);
  const auto reach = static_cast<int32_t>(source.table.tokens);
  Span span{0, 0, sequence, from - round.first_token, to - from, INT32_MAX, 0, 0, reach};
  for (uint32_t i = from; i < to; ++i) {
    const VisibleRows visible = queries.RowsSeen(source, length, first, end, i);
    if (i == token) round.visible[token - round.first_token] = visible;
    span.first_row = min(span.first_row, visible.first);
    span.end_row = max(span.end_row, min(visible.end, reach));
    span.first_common_row = max(span.first_common_row, visible.first);
    span.end_common_row =
        min(span.end_common_row, visible.hidden != 0 ? max(visible.tree_start, 0) : visible.end);
  }
  if (span.first_row < span.end_row) {
    span.steps = cuda::CeilDiv(span.end_row - (span.first_row & ~(tiling.row_alignment - 1)),
                               tiling.step_rows);
  }
  return span;
}

__device__ void LayOutLine(const SourceRound& work) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int64_t span_ends[kThreads];
  const QueryJob& queries = work.queries;
  const Round& round = work.round;
  const Tiling& tiling = round.tiling;
  const uint32_t token = threadIdx.x;
  if (token < queries.sequences) PrefetchToL2(work.source.lengths.AddressOf(0, token));

  Line line{};
  if (OffsetsAreUsable(queries, round.first_token == 0)) {
    const auto in_round = [&](int64_t offset) {
      return static_cast<uint32_t>(
          min(max(offset - round.first_token, int64_t{0}), int64_t{round.tokens}));
    };
    line.first_token = in_round(queries.Offset(0));
    line.end_token = in_round(queries.Offset(queries.sequences));
  }
  const bool owned = token >= line.first_token && token < line.end_token;
  Span span = owned ? SpanOf(work, round.first_token + token) : Span{};
  int64_t end = 0;
  int64_t length = 0;
  Scan(scan).InclusiveSum(owned && token == span.first_token ? kSpanSteps + span.steps : 0, end,
                          length);
  span.start = end - span.steps;
  span_ends[token] = end;
  if (token < round.tokens) round.spans[token] = span;

  // Slices that have blocks of their own pass over the same pages together, and share them in L2.
  const bool own_blocks = 32 * (tiling.blocks % tiling.slices) <= tiling.blocks &&
                          tiling.blocks >= tiling.slices;
  const uint32_t sharing = own_blocks ? tiling.blocks / tiling.slices : tiling.blocks;
  line.block_length = (length * (own_blocks ? 1 : tiling.slices) + sharing - 1) / sharing;
  line.slice_length = own_blocks ? line.block_length * sharing : length;
  if (token == 0) *round.line = line;
  __syncthreads();

  for (uint32_t block = threadIdx.x; block < tiling.blocks; block += kThreads) {
    const int64_t from = block * line.block_length;
    const auto slice = static_cast<uint32_t>(length == 0 ? 0 : from / line.slice_length);
    uint32_t low = 0;
    for (uint32_t high = kThreads; low < high;) {
      const uint32_t middle = (low + high) / 2;
      span_ends[middle] <= from - slice * line.slice_length ? low = middle + 1 : high = middle;
    }
    round.block_starts[block] = {slice, low};
  }
}

// The exponent of the least power of two above a magnitude, kept where its inverse is a float.
__device__ int ExponentAbove(float magnitude) {
  return min(static_cast<int>(codec::BitsOf(magnitude) >> 23) - 126, 126);
}

// A key is (stored @ rotation.T) * scale + offset, so its product with q is
// stored . ((q * scale) @ rotation) + q . offset. Powers of two go into the ScoreMap.
__device__ void PrepareQuery(const SourceRound& work, uint32_t query) {
  const auto& [queries, source, round] = work;
  const StoredRows& keys = source.keys;
  const uint32_t dim = keys.coding.dim;
  const uint32_t query_head = query % round.query_heads;
  const uint32_t head = query_head / round.tiling.group;
  const char* row = queries.rows.rows.At({0, round.first_token + query / round.query_heads, query_head});
  const uint32_t first_column = threadIdx.x % 32 * kPiece;

  float greatest = 0;
  float greatest_scale = 0;
  double bias = 0;
  for (uint32_t column = first_column; column < dim; column += kSweep) {
    float x[kPiece];
    LoadValues<kPiece, true, false>(queries.rows, row, column, x);
    greatest = fmaxf(greatest, codec::MaxMagnitude<kPiece>(x));
    if (!keys.channels.given()) continue;
    const ChannelPiece channels(keys.channels, head, column, queries.faults);
    greatest_scale = fmaxf(greatest_scale, codec::MaxMagnitude<kPiece>(channels.scales));
#pragma unroll
    for (int i = 0; i < kPiece; ++i) bias += double{x[i]} * channels.offsets[i];
  }
  // ExponentAbove stops two bits short of the greatest floats, and a rotation may add four.
  const int query_exponent = ExponentAbove(WarpMax(greatest));
  const int scale_exponent = keys.channels.given() ? ExponentAbove(WarpMax(greatest_scale)) : 0;
  const float headroom = kPreparedQueryBound / (keys.coding.rotator.size != 0 ? 64 : 4);

  for (uint32_t first = 0; first < dim; first += kSweep) {
    const uint32_t column = first + first_column;
    float x[kPiece] = {};
    if (column < dim) {
      LoadValues<kPiece, true, false>(queries.rows, row, column, x);
      const ChannelPiece channels(keys.channels, head, column, {});
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        x[i] = (x[i] * codec::InverseOfE8m0(127 + query_exponent)) *
               (channels.scales[i] * codec::InverseOfE8m0(127 + scale_exponent)) * headroom;
      }
    }
    Rotate<kPiece, false>(x, keys.coding.rotator);
    if (column < dim) {
      StoreVector<DType::kFp32, kPiece, false>(
          reinterpret_cast<char*>(round.queries + query * dim + column), x);
    }
  }

  if (keys.channels.given()) bias = WarpSum(bias);
  if (first_column != 0) return;
  const double to_score = double{queries.softmax_scale} * kLog2E;
  const double factor = scalbn(to_score, query_exponent + scale_exponent) * (1 / headroom);
  round.score_maps[query] = {Saturate(static_cast<float>(factor), FLT_MAX),
                             Saturate(static_cast<float>(bias * to_score), kLargestScore)};
  if (!IsUsableScale(keys.coding.scale.At(head)) ||
      !IsUsableScale(source.values.coding.scale.At(head))) {
    queries.faults.BadScale();
  }
}

__global__ void __launch_bounds__(kThreads)
    PrepareKernel(const __grid_constant__ SourceRound work, cuda::Release release) {
  cuda::AwaitPreviousKernel(release);
  if (blockIdx.x == 0) return LayOutLine(work);
  const uint32_t query = ((blockIdx.x - 1) * kThreads + threadIdx.x) / 32;
  if (query < work.round.tokens * work.round.query_heads) PrepareQuery(work, query);
}

}  // namespace

int LaunchPrepare(const SourceRound& work, cuda::Queue queue) {
  const uint32_t queries = work.round.tokens * work.round.query_heads;
  return cuda::Launch<PrepareKernel>({{1 + cuda::CeilDiv(queries, kThreads / 32)}, kThreads}, queue,
                                     work);
}

}  // namespace kvcache::internal::attention
