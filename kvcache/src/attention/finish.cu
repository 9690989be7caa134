// The last kernel of a round. It merges each query's partials in a fixed order.

#include "attention/kernels.h"
#include "attention/row_pieces.cuh"
#include "rows/rotate.cuh"

namespace kvcache::internal::attention {
namespace {

// What one lane works on.
struct Seat {
  uint32_t token;  // Within the round.
  uint32_t query_head;
  uint32_t team;  // Among those of its query.
  uint32_t column;
};

// For a load before the wait for the previous kernel, which is what clears stale lines from L1.
template <class T>
__device__ __forceinline__ T LoadPastL1(const T* address) {
  uint4 words[sizeof(T) / sizeof(uint4)];
#pragma unroll
  for (size_t i = 0; i < sizeof(T) / sizeof(uint4); ++i) {
    words[i] = __ldcg(reinterpret_cast<const uint4*>(address) + i);
  }
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

// Where one query's partials are, in one source.
class PartialList {
 public:
  __device__ __forceinline__ PartialList(const Round& round, const Seat& seat) {
    const Tiling& tiling = round.tiling;
    const Span span = LoadPastL1(round.spans + seat.token);
    const Line line = LoadPastL1(round.line);
    const auto [kv_head, in_group] = tiling.by_group.Divide(seat.query_head);
    const auto [head_tile, in_tile] = tiling.by_tile_heads.Divide(in_group);
    const auto [head_block, head_in_block] = tiling.by_block_heads.Divide(kv_head);
    const int64_t start =
        (head_tile * tiling.head_blocks + head_block) * line.slice_length + span.start;
    const uint32_t first_block = line.BlockAt(start);
    const uint32_t blocks = line.BlockAt(start + span.steps - 1) - first_block + 1;
    head = kv_head;
    count = span.steps != 0 ? blocks * tiling.head_warps : 0;
    has_sequence = span.tokens != 0;
    own_count_ = tiling.head_warps;
    own_ = round.OwnPartial(seat.token * round.query_heads + seat.query_head, 0);
    continued_ = round.BlockPartial(first_block, head_in_block,
                                    (seat.token - span.first_token) * tiling.tile_heads + in_tile);
    // A head's warps lie evenly, within a block and from one block to the next.
    stride_ = tiling.block_heads * tiling.columns();
  }

  __device__ __forceinline__ uint32_t operator[](uint32_t i) const {
    return i < own_count_ ? own_ + i : continued_ + i * stride_;
  }

  uint32_t head;
  uint32_t count;
  bool has_sequence;

 private:
  uint32_t own_count_;
  uint32_t own_;
  uint32_t continued_;
  uint32_t stride_;
};

__device__ __forceinline__ float SumAt(Denominator denominator, float reference) {
  return denominator.sum * Exp2(denominator.reference - reference);
}

// This lane's share of a source's denominators, among its team's `lanes`.
__device__ __forceinline__ Denominator JoinShare(const Round& round, const PartialList& list,
                                                 uint32_t lanes, Denominator share) {
  constexpr int kBatch = 9;
  const uint32_t first = threadIdx.x & (lanes - 1);
#pragma unroll 1
  for (uint32_t i = first; i < list.count; i += kBatch * lanes) {
    Denominator batch[kBatch];
    float reference = share.reference;
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      batch[j] = {kNoScore, 0};
      if (i + j * lanes < list.count) batch[j] = round.denominators[list[i + j * lanes]];
      reference = fmaxf(reference, batch[j].reference);
    }
    share = {reference, SumAt(share, reference)};
#pragma unroll
    for (const Denominator& one : batch) share.sum += SumAt(one, reference);
  }
  return share;
}

// A lane's 8 values of a partial are two runs of 4.
struct PiecePlace {
  uint32_t first;
  uint32_t apart;

  __device__ __forceinline__ static PiecePlace Of(const Tiling& tiling, uint32_t dim,
                                                  uint32_t column) {
    if (!tiling.tuned) return {column, 4};
    const uint32_t eighth = column >> LaneShiftFor(dim);
    return {8 * column - eighth * (dim - 4), 32};
  }
};

// A lane's pieces of some of its team's partials, whose loads are in flight together.
class PartialBatch {
 public:
  static constexpr int kSize = 3;

  // Those from list[first], one in every `teams`.
  __device__ __forceinline__ PartialBatch(const Round& round, const PartialList& list, uint32_t dim,
                                          uint32_t column, uint32_t first, uint32_t teams) {
    const PiecePlace place = PiecePlace::Of(round.tiling, dim, column);
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      denominators_[j] = {kNoScore, 0};
      if (first + j * teams >= list.count || column >= dim) continue;
      const uint32_t partial = list[first + j * teams];
      const auto* row = reinterpret_cast<const char*>(round.partials + partial * dim);
      denominators_[j] = round.denominators[partial];
      LoadVector<4>(row, place.first, DType::kFp32, values_[j]);
      LoadVector<4>(row, place.first + place.apart, DType::kFp32, values_[j] + 4);
    }
  }

  // Returns the sum of their weights.
  __device__ __forceinline__ float AddTo(float* sums, float reference, float inverse_total) const {
    float weights = 0;
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const float weight = SumAt(denominators_[j], reference) * inverse_total;
      weights += weight;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) sums[i] = fmaf(weight, values_[j][i], sums[i]);
    }
    return weights;
  }

 private:
  Denominator denominators_[kSize];
  float values_[kSize][kPiece] = {};
};

// The coding is linear, so each team can undo it on its own share, whose weights sum to `weight`.
__device__ __forceinline__ void UndoCoding(const FinishRound& finish,
                                           const FinishRound::Source& source, uint32_t head,
                                           uint32_t column, float weight, float* share) {
  Rotate<kPiece, true>(share, source.rotator);
  if (!source.channels.given() || column >= finish.out.dim) return;
  const ChannelPiece channels(source.channels, head, column, finish.faults);
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    share[i] = fmaf(share[i], channels.scales[i], channels.offsets[i] * (weight * kPartialScale));
  }
}

// By the whole block. A query's first team ends with the sums of all.
__device__ __forceinline__ void AddTeams(uint32_t team, uint32_t teams, uint32_t lanes,
                                         float* sums) {
  __shared__ float4 shares[2][kFinishThreads];
  __syncthreads();
  shares[0][threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
  shares[1][threadIdx.x] = {sums[4], sums[5], sums[6], sums[7]};
  __syncthreads();
#pragma unroll 4
  for (uint32_t other = 1; team == 0 && other < teams; ++other) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 share = shares[half][threadIdx.x + other * lanes];
      sums[4 * half] += share.x;
      sums[4 * half + 1] += share.y;
      sums[4 * half + 2] += share.z;
      sums[4 * half + 3] += share.w;
    }
  }
}

// kOneSweep is for one source, with values at most 256 wide.
template <bool kOneSweep>
__global__ void __launch_bounds__(kFinishThreads, 4)
    FinishKernel(const __grid_constant__ FinishRound finish, cuda::Release release) {
  const Round& round = finish.sources[0].round;
  const uint32_t dim = finish.out.dim;
  const uint32_t lane_shift = LaneShiftFor(dim);
  const uint32_t team = (blockIdx.x * kFinishThreads + threadIdx.x) >> lane_shift;
  const uint32_t query = team >> finish.team_shift;
  const uint32_t queries = round.tokens * round.query_heads;
  // Spare teams repeat the last query, so that they reach the barriers.
  const auto [token, query_head] = round.tiling.by_query_heads.Divide(min(query, queries - 1));
  const Seat seat{token, query_head, team - (query << finish.team_shift),
                  (threadIdx.x & ((1U << lane_shift) - 1)) * kPiece};
  const RowId id{0, round.first_token + token, query_head};
  // The attend kernel releases this one only once the line is laid out.
  const PartialList first(round, seat);
  const uint32_t lanes = 1U << lane_shift;
  const uint32_t teams = 1U << finish.team_shift;
  const uint32_t sources = kOneSweep ? 1 : finish.source_count;
  const bool writes = query < queries && seat.team == 0;
  cuda::AwaitPreviousKernel(release);

  // Most often these are all of a team's partials. They arrive while it finds the denominator.
  const PartialBatch early(round, first, dim, kOneSweep ? seat.column : dim, seat.team, teams);
  Denominator total{kNoScore, 0};
  if (finish.sinks.data != nullptr && seat.column == 0 && first.has_sequence) {
    const float sink = finish.sinks.At(query_head) * kLog2E;
    if (sink != -INFINITY) total = {Saturate(sink, kLargestScore), 1};
  }
#pragma unroll 1
  for (uint32_t s = 0; s < sources; ++s) {
    const Round& its = finish.sources[s].round;
    total = JoinShare(its, s == 0 ? first : PartialList(its, seat), lanes, total);
  }
  const float reference = TeamMax(total.reference, lanes);
  const float sum = TeamSum(SumAt(total, reference), lanes);
  const float inverse = sum == 0 ? 0 : __fdividef(1, sum);

#pragma unroll 1
  for (uint32_t sweep = 0; sweep < (kOneSweep ? 1 : dim); sweep += kPiece * lanes) {
    const uint32_t column = sweep + seat.column;
    float sums[kPiece] = {};
#pragma unroll 1
    for (uint32_t s = 0; s < sources; ++s) {
      const FinishRound::Source& source = finish.sources[s];
      const PartialList list = s == 0 ? first : PartialList(source.round, seat);
      const uint32_t batch_stride = PartialBatch::kSize * teams;
      float share[kPiece] = {};
      float weight = kOneSweep ? early.AddTo(share, reference, inverse) : 0;
#pragma unroll 1
      for (uint32_t i = seat.team + (kOneSweep ? batch_stride : 0); i < list.count;
           i += batch_stride) {
        weight += PartialBatch(source.round, list, dim, column, i, teams)
                      .AddTo(share, reference, inverse);
      }
      UndoCoding(finish, source, list.head, column, weight, share);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) sums[i] = kOneSweep ? share[i] : sums[i] + share[i];
    }
    if (teams > 1) AddTeams(seat.team, teams, lanes, sums);
    if (writes && column < dim) finish.out.Store<kPiece>(id, column, sums);
  }
  if (writes && seat.column == 0 && finish.out.lse.data != nullptr) {
    codec::Store(finish.out.lse.At(id), (reference + __log2f(sum)) * (1 / kLog2E));
  }
}

template <bool kOneSweep>
int LaunchFinishAs(const FinishRound& finish, cuda::Queue queue) {
  const Round& round = finish.sources[0].round;
  const uint32_t lanes = round.tokens * round.query_heads
                         << (finish.team_shift + LaneShiftFor(finish.out.dim));
  cuda::PreferSharedMemory<FinishKernel<kOneSweep>>(round.tiling.tuned);
  return cuda::Launch<FinishKernel<kOneSweep>>(
      {{cuda::CeilDiv(lanes, kFinishThreads)}, kFinishThreads}, queue, finish);
}

}  // namespace

int LaunchFinish(const FinishRound& finish, cuda::Queue queue) {
  return finish.source_count == 1 && finish.out.dim <= 32 * kPiece
             ? LaunchFinishAs<true>(finish, queue)
             : LaunchFinishAs<false>(finish, queue);
}

}  // namespace kvcache::internal::attention
