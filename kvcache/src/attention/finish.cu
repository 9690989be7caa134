// The last kernel of a round. It merges each query's partials in a fixed order.

#include "attention/kernels.h"
#include "attention/row_pieces.cuh"
#include "rows/rotate.cuh"

namespace kvcache::internal::attention {
namespace {

// Where one query's partials are, in one source.
class Partials {
 public:
  __device__ __forceinline__ Partials(const Round& round, uint32_t query) {
    const Tiling& tiling = round.tiling;
    const uint32_t token = query / round.query_heads;
    const Span span = round.spans[token];
    const Line line = *round.line;
    head = query % round.query_heads / tiling.group;
    const uint32_t in_group = query % round.query_heads % tiling.group;
    const uint32_t slice =
        in_group / tiling.tile_heads * tiling.head_blocks + head / tiling.block_heads;
    if (span.steps == 0) return;
    const int64_t start = slice * line.slice_length + span.start;
    const auto first_block = static_cast<uint32_t>(start / line.block_length);
    const auto last_block = static_cast<uint32_t>((start + span.steps - 1) / line.block_length);
    count = (last_block - first_block + 1) * tiling.head_warps;
    head_warps_ = tiling.head_warps;
    own_ = round.OwnPartial(query, 0);
    // A block's warps go by head first, so its head_warps partials run on into the next block's.
    stride_ = tiling.block_heads * tiling.columns();
    in_first_block_ = round.BlockPartial(
        first_block, head % tiling.block_heads,
        (token - span.first_token) * tiling.tile_heads + in_group % tiling.tile_heads);
  }

  __device__ __forceinline__ uint32_t operator[](uint32_t i) const {
    return i < head_warps_ ? own_ + i : in_first_block_ + i * stride_;
  }

  uint32_t count = 0;
  uint32_t head;

 private:
  uint32_t head_warps_ = 0;
  uint32_t own_ = 0;
  uint32_t in_first_block_ = 0;
  uint32_t stride_ = 0;
};

__device__ __forceinline__ float Rebased(Denominator denominator, float reference) {
  return denominator.sum * exp2f(denominator.reference - reference);
}

// Each warp of the query finds the same total.
__device__ __forceinline__ Denominator TotalOf(const FinishRound& finish, const Partials& first,
                                               uint32_t query) {
  const Round& first_round = finish.sources[0].round;
  const uint32_t lane = threadIdx.x % 32;
  const float sink = finish.sinks.At(query % first_round.query_heads) * kLog2E;
  // A query that has no sequence has no span, and no sink.
  const bool owned = first_round.spans[query / first_round.query_heads].tokens != 0;
  Denominator total{kNoScore, 0};
  if (lane == 0 && owned && sink != -INFINITY) total = {Saturate(sink, kLargestScore), 1};
  for (uint32_t s = 0; s < finish.source_count; ++s) {
    const Round& round = finish.sources[s].round;
    const Partials partials = s == 0 ? first : Partials(round, query);
#pragma unroll 4
    for (uint32_t i = lane; i < partials.count; i += 32) {
      const Denominator one = round.denominators[partials[i]];
      const float reference = fmaxf(total.reference, one.reference);
      total = {reference, Rebased(total, reference) + Rebased(one, reference)};
    }
  }
  const float reference = WarpMax(total.reference);
  return {reference, WarpSum(Rebased(total, reference))};
}

// Adds this warp's share of a source's partials to `sums`. The coding is linear, so each warp can
// undo it on its own share.
__device__ __forceinline__ void AddSource(const FinishRound& finish,
                                          const FinishRound::Source& source,
                                          const Partials& partials, Denominator total,
                                          uint32_t column, float* sums) {
  const Round& round = source.round;
  const uint32_t dim = finish.out.dim;
  const float inverse = total.sum == 0 ? 0 : 1 / total.sum;
  float share[kPiece] = {};
  float share_weight = 0;
  if (column < dim) {
#pragma unroll 4
    for (uint32_t i = threadIdx.x / 32 % finish.query_warps; i < partials.count;
         i += finish.query_warps) {
      float values[kPiece];
      LoadVector<DType::kFp32, kPiece, false>(
          reinterpret_cast<const char*>(round.partials + partials[i] * dim + column), values);
      const float weight = Rebased(round.denominators[partials[i]], total.reference) * inverse;
      share_weight += weight;
#pragma unroll
      for (int j = 0; j < kPiece; ++j) share[j] = fmaf(weight, values[j], share[j]);
    }
  }
  Rotate<kPiece, true>(share, source.rotator);
  if (column < dim && source.channels.given()) {
    const ChannelPiece channels(source.channels, partials.head, column, finish.faults);
#pragma unroll
    for (int j = 0; j < kPiece; ++j) {
      share[j] = fmaf(share[j], channels.scales[j],
                      channels.offsets[j] * (share_weight * kPartialScale));
    }
  }
#pragma unroll
  for (int j = 0; j < kPiece; ++j) sums[j] += share[j];
}

__global__ void __launch_bounds__(32 * kFinishWarps)
    FinishKernel(const __grid_constant__ FinishRound finish, cuda::Release release) {
  __shared__ float shares[kFinishWarps][kPiece][32];
  const Round& round = finish.sources[0].round;
  const uint32_t warp = threadIdx.x / 32;
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t queries = round.tokens * round.query_heads;
  const uint32_t wanted = (blockIdx.x * kFinishWarps + warp) / finish.query_warps;
  // Spare warps repeat the last query, so that they reach the barriers.
  const uint32_t query = min(wanted, queries - 1);
  const bool writes = wanted < queries && warp % finish.query_warps == 0;
  const RowId id{0, round.first_token + query / round.query_heads, query % round.query_heads};
  cuda::AwaitPreviousKernel(release);

  const Partials first(round, query);
  const Denominator total = TotalOf(finish, first, query);
  if (writes && lane == 0 && finish.out.lse.data != nullptr) {
    codec::Store(finish.out.lse.At(id), (total.reference + log2f(total.sum)) * (1 / kLog2E));
  }
  for (uint32_t sweep = 0; sweep < finish.out.dim; sweep += kSweep) {
    const uint32_t column = sweep + lane * kPiece;
    float sums[kPiece] = {};
    for (uint32_t s = 0; s < finish.source_count; ++s) {
      const FinishRound::Source& source = finish.sources[s];
      AddSource(finish, source, s == 0 ? first : Partials(source.round, query), total, column, sums);
    }
    if (finish.query_warps > 1) {
      __syncthreads();
#pragma unroll
      for (int j = 0; j < kPiece; ++j) shares[warp][j][lane] = sums[j];
      __syncthreads();
      for (uint32_t other = 1; writes && other < finish.query_warps; ++other) {
#pragma unroll
        for (int j = 0; j < kPiece; ++j) sums[j] += shares[warp + other][j][lane];
      }
    }
    if (writes && column < finish.out.dim) finish.out.Store<kPiece>(id, column, sums);
  }
}

}  // namespace

int LaunchFinish(const FinishRound& finish, cuda::Queue queue) {
  const Round& round = finish.sources[0].round;
  const uint32_t warps = round.tokens * round.query_heads * finish.query_warps;
  return cuda::Launch<FinishKernel>({{cuda::CeilDiv(warps, kFinishWarps)}, 32 * kFinishWarps}, queue,
                                    finish);
}

}  // namespace kvcache::internal::attention
