// The latent attend kernel: one block for each multiprocessor, of four warpgroups.
//
//   scoring   multiplies the queries by a step's rows, takes the softmax, and sums the first half
//             of the values
//   summing   gets the weights from it, and sums the second half
//   decoding  fills the other tile with the next step's rows
//   finding   looks up the rows of the steps after that

#include "attention/latent/decode.cuh"
#include "attention/latent/find.cuh"
#include "attention/latent/sums.cuh"

namespace kvcache::internal::attention::latent {
namespace {

constexpr uint32_t kThreads = 4 * cuda::kWarpgroup;

#if KVCACHE_HAS_WGMMA

// Loading a token's queries and writing its result take about as long as so many steps.
constexpr uint32_t kStartSteps = 2;
// A reference moves only when a score is so far above it, so sums are seldom rescaled.
constexpr float kSlack = 8;

__device__ __forceinline__ void SyncScoringWarps() {
  asm volatile("barrier.sync 1, %0;" ::"n"(cuda::kWarpgroup) : "memory");
}

// Each head is scaled by a power of two to under kPreparedQueryBound. `factors` undo that, and give
// scores in units of ln 2.
template <uint32_t kKeyDim>
__device__ __forceinline__ void LoadQueries(const QueryJob& queries, uint32_t token, Tile& tile,
                                            float (&factors)[2]) {
  const uint32_t j = threadIdx.x % 8;
  Bf16Decoder<kKeyDim> rows[4] = {};
#pragma unroll
  for (uint32_t pass = 0; pass < 4; ++pass) {
    const uint32_t head = blockIdx.y * kBlockHeads + FirstRowOfWarp() + RowInWarp(pass);
    if (head < queries.heads) rows[pass].Load({}, {queries.rows.rows.At({0, token, head})});
  }
#pragma unroll
  for (uint32_t pass = 0; pass < 4; ++pass) {
    uint32_t greatest = 0;
#pragma unroll
    for (uint32_t i = 0; i < kKeyDim / 16; ++i) {
      asm("max.xorsign.abs.bf16x2 %0, %0, %1;"
          : "+r"(greatest)
          : "r"(rows[pass].pieces[i / 4].word[i % 4]));
    }
    uint32_t exponent = max(greatest >> 7 & 0xFF, greatest >> 23 & 0xFF);
#pragma unroll
    for (uint32_t distance = 1; distance < 8; distance *= 2) {
      exponent = max(exponent, __shfl_xor_sync(cuda::kFullWarp, exponent, distance));
    }
    // Values are under 2^(exponent - 126). The power may pass bf16's range, so it is two factors.
    static_assert(kPreparedQueryBound == 0x1p-11F);
    const int shift = static_cast<int>(exponent) - 126 + 11;
#pragma unroll
    for (uint32_t i = 0; i < kKeyDim / 64; ++i) {
      const Pairs halfway = Scaled(PairsOfBf16(rows[pass].pieces[i]), Bf16Power(-shift / 2));
      tile.StorePiece(FirstRowOfWarp() + RowInWarp(pass), i, j,
                      Scaled(halfway, Bf16Power(shift / 2 - shift)));
    }
    const uint32_t g = threadIdx.x % 32 / 4;
    const int own = __shfl_sync(cuda::kFullWarp, shift, g / 2 * 8);
    if (g % 2 == pass % 2) {
      factors[pass / 2] = Saturate(queries.softmax_scale * kLog2E * codec::FromE8m0(127 + own / 2) *
                                       codec::FromE8m0(127 + own - own / 2),
                                   FLT_MAX);
    }
  }
  cuda::PublishToWgmma();
  SyncScoringWarps();
}

// From a step's products to its weights, which include the rows' scales. Each lane keeps its own
// share of the denominators' sums.
__device__ __forceinline__ void Weigh(float (&scores)[32], const RowTerms* terms,
                                      const float (&factors)[2], Denominator (&denominators)[2],
                                      float (&kept)[2], uint32_t (&weights)[16]) {
  const auto* own_terms = reinterpret_cast<const float4*>(terms) + threadIdx.x % 4;
  float greatest[2] = {-INFINITY, -INFINITY};
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    const float4 two = own_terms[4 * n];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& score = scores[4 * n + i];
      score = score * (i % 2 == 0 ? two.x : two.z) * factors[i / 2];
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(score) : "f"(-kLargestScore));
      asm("min.NaN.f32 %0, %0, %1;" : "+f"(score) : "f"(i % 2 == 0 ? two.y : two.w));
      greatest[i / 2] = fmaxf(greatest[i / 2], score);
    }
  }
#pragma unroll
  for (int y = 0; y < 2; ++y) {
    auto& [reference, sum] = denominators[y];
    const float wanted = QuadMax(greatest[y]);
    const float moved = wanted - reference > kSlack ? wanted : reference;
    kept[y] = Exp2(reference - moved);
    reference = moved;
    sum *= kept[y];
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float first = Exp2(scores[2 * i] - denominators[i % 2].reference);
    const float second = Exp2(scores[2 * i + 1] - denominators[i % 2].reference);
    denominators[i % 2].sum += first + second;
    const float4 two = own_terms[i / 2 * 4];
    weights[i] = ToBf16Pair(first * (two.x * kWeightScale), second * (two.z * kWeightScale));
  }
}

template <uint32_t kKeyDim>
__device__ __forceinline__ void ScoreAndSum(const LatentRound& round, const TokenSegment& segment,
                                            Shared& shared, Turn& turn) {
  float factors[2] = {};
  LoadQueries<kKeyDim>(round.job.queries, round.first_token + segment.token, shared.queries,
                       factors);
  const auto queries = cuda::Panels::At(SharedAddress(&shared.queries));
  HalfSums sums(0);
  Denominator denominators[2] = {{kNoScore, 0}, {kNoScore, 0}};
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
    Weigh(scores, shared.terms[turn.stage()], factors, denominators, kept, weights);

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
      if (last) denominators[y].sum = QuadSum(denominators[y].sum);
      if (threadIdx.x % 4 != 0) continue;
      shared.kept[turn.stage()][HeadInBlock(y)] = kept[y];
      if (last) shared.denominators[turn.stage()][HeadInBlock(y)] = denominators[y];
    }
    turn.Of(shared.weighed).Arrive();
    sums.Add(kept, weights, tile);
    turn.Of(shared.emptied).Arrive();
  }
  sums.Write(round, segment, denominators);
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
        denominators[y] = shared.denominators[turn.stage()][HeadInBlock(y)];
      }
    }
    sums.Add(kept, weights, tile);
    turn.Of(shared.emptied).Arrive();
  }
  sums.Write(round, segment, denominators);
}

// By the whole block. The first also reports faults, and leaves the line for the finish kernel.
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
  round.workspace->places[threadIdx.x] = line.places[threadIdx.x];
  if (threadIdx.x == 0) round.workspace->block_steps = line.block_steps;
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
