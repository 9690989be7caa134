// The last kernel of a round. It merges each query's partials in a fixed order.
//
// A team of lanes takes a run of a query's columns, 8 for each lane, and a query's teams share its
// partials between them. Blocks along y take the other runs.

#include "attention/partials.cuh"
#include "rows/rotate.cuh"

namespace kvcache::internal::attention {
namespace {

// What one lane works on.
struct Seat {
  uint32_t token;  // Within the round.
  uint32_t query_head;
  uint32_t lanes;  // In its team.
  uint32_t teams;  // For its query.
  uint32_t team;
  uint32_t column;
  bool writes;

  // Neighbouring queries are of different tokens, so that a long sequence's are in many blocks.
  __device__ __forceinline__ static Seat Of(const FinishRound& finish, uint32_t query,
                                            uint32_t team_shift) {
    const Round& round = finish.sources[0].round;
    const uint32_t queries = round.tokens * round.query_heads;
    // Spare teams repeat the last query, so that they reach the barriers.
    const auto [query_head, token] = finish.by_tokens.Divide(min(query, queries - 1));
    const uint32_t lanes = 1U << finish.shape.lane_shift;
    const uint32_t team = (threadIdx.x >> finish.shape.lane_shift) & ((1U << team_shift) - 1);
    const uint32_t column = (blockIdx.y * lanes + (threadIdx.x & (lanes - 1))) * kPiece;
    return {token,
            query_head,
            lanes,
            1U << team_shift,
            team,
            column,
            query < queries && team == 0 && column < finish.out.dim};
  }
};

// This lane's share of a source's denominators, among `lanes`.
__device__ __forceinline__ Denominator JoinShare(const Round& round, const PartialList& list,
                                                 uint32_t lanes, Denominator share) {
  constexpr int kBatch = 5;
#pragma unroll 1
  for (uint32_t i = threadIdx.x & (lanes - 1); i < list.count; i += kBatch * lanes) {
    Denominator batch[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      batch[j] = {kNoScore, 0};
      if (i + j * lanes < list.count) batch[j] = round.denominators[list[i + j * lanes]];
    }
    share = Joined(share, batch);
  }
  return share;
}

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
__device__ __forceinline__ void AddTeams(const Seat& seat, float* sums) {
  __shared__ float4 shares[2][kFinishThreads];
  const uint32_t threads = seat.lanes * seat.teams;
#pragma unroll 1
  for (uint32_t distance = seat.lanes; distance < min(threads, 32U); distance *= 2) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) sums[i] += __shfl_xor_sync(cuda::kFullWarp, sums[i], distance);
  }
  if (threads <= 32) return;
  shares[0][threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
  shares[1][threadIdx.x] = {sums[4], sums[5], sums[6], sums[7]};
  __syncthreads();
#pragma unroll
  for (uint32_t other = 32; other < kFinishThreads; other += 32) {
    if (seat.team != 0 || other >= threads) break;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 share = shares[half][threadIdx.x + other];
      sums[4 * half] += share.x;
      sums[4 * half + 1] += share.y;
      sums[4 * half + 2] += share.z;
      sums[4 * half + 3] += share.w;
    }
  }
}

// By the whole block. `first` is of the first source.
template <bool kOneSource>
__device__ __forceinline__ void FinishQuery(const FinishRound& finish, const Seat& seat,
                                            const PartialList& first) {
  const Round& round = finish.sources[0].round;
  const uint32_t dim = finish.out.dim;
  const uint32_t sources = kOneSource ? 1 : finish.source_count;
  const auto list_of = [&](uint32_t s) {
    return s == 0 ? first : PartialList(finish.sources[s].round, seat.token, seat.query_head);
  };
  // Most often these are all of a team's partials. They arrive while it finds the denominator.
  const PartialBatch early(round, first, dim, kOneSource ? seat.column : dim, seat.team,
                           seat.teams);
  Denominator total{kNoScore, 0};
  if (first.has_sequence) total = SinkOf(finish.sinks, seat.query_head);
  if (kOneSource && seat.teams == 1 &&
      __all_sync(cuda::kFullWarp, first.count <= PartialBatch::kSize)) {
    total = early.JoinedWith(total);
  } else {
    const uint32_t lanes = min(seat.lanes * seat.teams, 32U);
    if ((threadIdx.x & (lanes - 1)) != 0) total.sum = 0;  // The sink counts once.
#pragma unroll 1
    for (uint32_t s = 0; s < sources; ++s) {
      total = JoinShare(finish.sources[s].round, list_of(s), lanes, total);
    }
    const float reference = TeamMax(total.reference, lanes);
    total = {reference, TeamSum(SumAt(total, reference), lanes)};
  }
  const float inverse = total.sum == 0 ? 0 : __fdividef(1, total.sum);

  float sums[kPiece] = {};
#pragma unroll 1
  for (uint32_t s = 0; s < sources; ++s) {
    const FinishRound::Source& source = finish.sources[s];
    const PartialList list = list_of(s);
    const uint32_t stride = PartialBatch::kSize * seat.teams;
    float share[kPiece] = {};
    float weight = kOneSource ? early.AddTo(share, total.reference, inverse) : 0;
#pragma unroll 1
    for (uint32_t i = seat.team + (kOneSource ? stride : 0); i < list.count; i += stride) {
      const PartialBatch batch(source.round, list, dim, seat.column, i, seat.teams);
      weight += batch.AddTo(share, total.reference, inverse);
    }
    UndoCoding(finish, source, list.head, seat.column, weight, share);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) sums[i] = kOneSource ? share[i] : sums[i] + share[i];
  }
  AddTeams(seat, sums);
  if (!seat.writes) return;
  const RowId id{0, round.first_token + seat.token, seat.query_head};
  finish.out.Store<kPiece>(id, seat.column, sums);
  if (seat.column == 0 && finish.out.lse.data != nullptr) {
    codec::Store(finish.out.lse.At(id), LogOf(total));
  }
}

__device__ __forceinline__ uint32_t FirstQueryOfBlock(const FinishRound& finish) {
  return blockIdx.x * kFinishThreads >> (finish.shape.lane_shift + finish.shape.team_shift);
}

// One at a time, by all the block's teams. Inline, it would make the usual path spill registers.
__device__ __noinline__ void FinishPutOff(const FinishRound& finish, uint32_t queries) {
  const uint32_t team_shift = codec::Log2(kFinishThreads) - finish.shape.lane_shift;
  for (; queries != 0; queries &= queries - 1) {
    __syncthreads();
    const Seat seat = Seat::Of(finish, FirstQueryOfBlock(finish) + __ffs(queries) - 1, team_shift);
    FinishQuery<false>(finish, seat,
                       PartialList(finish.sources[0].round, seat.token, seat.query_head));
  }
}

// The host chose the teams for sequences of equal length. A query with far more partials than that
// is put off, and then has the whole block.
template <bool kOneSource>
__global__ void __launch_bounds__(kFinishThreads, 4)
    FinishKernel(const __grid_constant__ FinishRound finish, cuda::Release release) {
  __shared__ uint32_t put_off;  // A bit for each of the block's queries.
  const Round& round = finish.sources[0].round;
  const auto [lane_shift, team_shift] = finish.shape;
  const uint32_t in_block = threadIdx.x >> (lane_shift + team_shift);
  if (threadIdx.x == 0) put_off = 0;
  __syncthreads();
  Seat seat = Seat::Of(finish, FirstQueryOfBlock(finish) + in_block, team_shift);
  // The attend kernel releases this one only once the line is laid out.
  PartialList list(round, seat.token, seat.query_head);
  if (seat.lanes * seat.teams < kFinishThreads &&
      list.count > 4 * PartialBatch::kSize * seat.teams) {
    if (seat.writes) atomicOr(&put_off, 1U << in_block);
    seat.writes = false;
    list.count = 0;
  }
  __syncthreads();
  cuda::AwaitPreviousKernel(release);

  FinishQuery<kOneSource>(finish, seat, list);
  if (put_off != 0) FinishPutOff(finish, put_off);
}

template <bool kOneSource>
int LaunchFinishAs(const FinishRound& finish, cuda::Queue queue) {
  const Round& round = finish.sources[0].round;
  const auto [lane_shift, team_shift] = finish.shape;
  const uint32_t threads = round.tokens * round.query_heads << (team_shift + lane_shift);
  const cuda::Blocks blocks{cuda::CeilDiv(threads, kFinishThreads),
                            cuda::CeilDiv(finish.out.dim, kPiece << lane_shift)};
  cuda::PreferSharedMemory<FinishKernel<kOneSource>>(round.tiling.tuned);
  return cuda::Launch<FinishKernel<kOneSource>>({blocks, kFinishThreads}, queue, finish);
}

}  // namespace

int LaunchFinish(const FinishRound& finish, cuda::Queue queue) {
  return finish.source_count == 1 ? LaunchFinishAs<true>(finish, queue)
                                  : LaunchFinishAs<false>(finish, queue);
}

}  // namespace kvcache::internal::attention
