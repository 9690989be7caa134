// The latent attend kernel: one block for each multiprocessor, of four warpgroups.
//
//   scoring   multiplies the queries by a step's rows, takes the softmax, and sums the first half
//             of the values
//   summing   gets the weights from it, and sums the second half
//   decoding  fills the other tile with the next step's rows
//   finding   looks up the rows of the steps after that

#include "attention/latent/decode.cuh"
#include "attention/latent/find.cuh"
#include "attention/latent/softmax.cuh"

namespace kvcache::internal::attention::latent {
namespace {

constexpr uint32_t kThreads = 4 * cuda::kWarpgroup;

#if KVCACHE_HAS_WGMMA

// Loading a token's queries and writing its result take about as long as so many steps.
constexpr uint32_t kStartSteps = 2;

__device__ __forceinline__ void SyncScoringWarps() {
  asm volatile("barrier.sync 1, %0;" ::"n"(cuda::kWarpgroup) : "memory");
}

template <uint32_t kKeyDim>
__device__ __forceinline__ void ScoreAndSum(const LatentRound& round, const TokenSegment& segment,
                                            Shared& shared, Turn& turn) {
  Softmax softmax;
  softmax.LoadQueries<kKeyDim>(round.job.queries, round.first_token + segment.token,
                               shared.queries);
  cuda::PublishToWgmma();
  SyncScoringWarps();
  const auto queries = cuda::Panels::At(SharedAddress(&shared.queries));
  HalfSums sums(0);
  Denominator denominators[2] = {};
  for (uint32_t step = 0; step < segment.steps; ++step, ++turn.count) {
    Tile& tile = shared.rows[turn.stage()];
    const auto rows = cuda::Panels::At(SharedAddress(&tile));
    turn.Of(shared.filled).Wait(turn.parity());
    float scores[32] = {};
    cuda::RunWgmma(scores, [&] {
#pragma unroll
      for (uint32_t i = 0; i < kKeyDim / 16; ++i) {
        cuda::DotRows(scores, queries.Columns(i), rows.Columns(i), i != 0);
      }
    });
    float kept[2];
    uint32_t weights[16];
    softmax.Weigh(scores, shared.terms[turn.stage()], kept, weights);

    // The other warps may still be reading the last panel, and after the last step the queries.
    const bool last = step + 1 == segment.steps;
    if (kKeyDim == kWideKeyDim || last) SyncScoringWarps();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      HandedWeights(
          tile, i) = {{weights[4 * i], weights[4 * i + 1], weights[4 * i + 2], weights[4 * i + 3]}};
    }
#pragma unroll
    for (int y = 0; y < 2; ++y) {
      if (step == 0) kept[y] = 1;
      if (last) denominators[y] = softmax.DenominatorOf(y);
      if (threadIdx.x % 4 != 0) continue;
      shared.kept[turn.stage()][HeadInBlock(y)] = kept[y];
      if (last) shared.denominators[HeadInBlock(y)] = denominators[y];
    }
    turn.Of(shared.weighed).Arrive();
    sums.Add(kept, weights, tile);
    turn.Of(shared.emptied).Arrive();
  }
  sums.Write(round, segment, denominators);
  const Turn last{turn.count - 1};
  last.Of(shared.emptied).Wait(last.parity());
}

__device__ __forceinline__ void SumSecondHalf(const LatentRound& round, const TokenSegment& segment,
                                              Shared& shared, Turn& turn) {
  HalfSums sums(1);
  Denominator denominators[2] = {};
  for (uint32_t step = 0; step < segment.steps; ++step, ++turn.count) {
    Tile& tile = shared.rows[turn.stage()];
    turn.Of(shared.filled).Wait(turn.parity());
    turn.Of(shared.weighed).Wait(turn.parity());
    uint32_t weights[16];
    float kept[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pairs four = HandedWeights(tile, i);
#pragma unroll
      for (int k = 0; k < 4; ++k) weights[4 * i + k] = four.word[k];
    }
#pragma unroll
    for (int y = 0; y < 2; ++y) {
      kept[y] = shared.kept[turn.stage()][HeadInBlock(y)];
      if (step + 1 == segment.steps) {
        denominators[y] = shared.denominators[HeadInBlock(y)];
      }
    }
    sums.Add(kept, weights, tile);
    turn.Of(shared.emptied).Arrive();
  }
  sums.Write(round, segment, denominators);
}

// By the whole block. The first also reports faults, and tells the finish kernel what to merge.
__device__ __forceinline__ void LayOutLine(const LatentRound& round, TokenLine& line) {
  const QueryJob& queries = round.job.queries;
  const bool reports = blockIdx.x == 0 && blockIdx.y == 0;
  const uint32_t token = threadIdx.x < round.tokens ? round.first_token + threadIdx.x : UINT32_MAX;
  const SequenceQueries sequence = SequenceOf(queries, token, reports && round.first_token == 0);
  uint32_t steps = 0;
#pragma unroll 1
  for (uint32_t s = 0; s < round.job.source_count && sequence.end != 0; ++s) {
    const SourceJob& source = round.job.sources[s];
    steps += StepsOf(RowsInReach(queries, source, sequence, token));
    if (!reports || token != sequence.first) continue;
    const int64_t length = source.LengthOf(sequence.index);
    if (source.IsPastTable(length)) queries.faults.BadIndex(length);
    if (!IsUsableScale(source.keys.coding.scale.At(0))) queries.faults.BadScale();
  }
  line.LayOut(sequence, steps, kStartSteps);
  if (!reports || threadIdx.x >= round.tokens) return;
  const TokenPlace place = line.places[threadIdx.x];
  TokenParts parts{.has_sequence = sequence.end != 0};
  if (place.steps != 0) {
    const auto stretch = static_cast<uint64_t>(line.block_steps);
    parts.first_block = place.start / stretch;
    parts.count = (place.start + place.steps - 1) / stretch - parts.first_block + 1;
  }
  round.workspace->tokens[threadIdx.x] = parts;
}

#endif

template <uint32_t kKeyDim>
__global__ void __launch_bounds__(cuda::WgmmaBound(kThreads), 1)
    LatentAttendKernel([[maybe_unused]] const __grid_constant__ LatentRound round,
                       [[maybe_unused]] cuda::Release release) {
#if KVCACHE_HAS_WGMMA
  extern __shared__ Shared latent_memory[];
  Shared& shared = latent_memory[0];
  if (const Turn turn{threadIdx.x}; turn.count < kStages) {
    turn.Of(shared.filled).Init(cuda::kWarpgroup);
    turn.Of(shared.weighed).Init(cuda::kWarpgroup);
    turn.Of(shared.emptied).Init(2 * cuda::kWarpgroup);
  }
  if (const FinderTurn turn{threadIdx.x}; turn.count < kFinders) {
    turn.Of(shared.found).Init(32);
    turn.Of(shared.taken).Init(cuda::kWarpgroup);
  }
  cuda::AwaitPreviousKernel(release);
  LayOutLine(round, shared.line);

  const uint32_t warpgroup = __shfl_sync(cuda::kFullWarp, threadIdx.x / cuda::kWarpgroup, 0);
  Turn turn;
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
    shared.line.ForEachSegment(
        [&](const TokenSegment& segment) { ScoreAndSum<kKeyDim>(round, segment, shared, turn); });
  } else if (warpgroup == 1) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 176;");
    shared.line.ForEachSegment(
        [&](const TokenSegment& segment) { SumSecondHalf(round, segment, shared, turn); });
  } else if (warpgroup == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 96;");
    DecodeSteps<kKeyDim>(shared);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (const uint32_t finder = threadIdx.x / 32 % 4; finder < kFinders)
      FindSteps(round, finder, shared);
  }
#endif
}

}  // namespace

bool CanAttend() { return cuda::IsWgmmaCode<LatentAttendKernel<kValueDim>>(); }

int LaunchAttend(const LatentRound& round, cuda::Queue queue) {
  const cuda::Shape shape{round.blocks, kThreads, sizeof(Shared)};
  return round.job.sources[0].keys.coding.dim == kValueDim
             ? cuda::Launch<LatentAttendKernel<kValueDim>>(shape, queue, round)
             : cuda::Launch<LatentAttendKernel<kWideKeyDim>>(shape, queue, round);
}

}  // namespace kvcache::internal::attention::latent
