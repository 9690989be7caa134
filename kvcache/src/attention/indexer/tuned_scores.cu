// The scores kernel for Hopper: one block for each multiprocessor. Each of its four warpgroups
// multiplies 64 entries, decoded in registers, by a token's heads in shared memory. A span of a
// sequence's neighbouring tokens shares one pass over the entries.

#include "attention/indexer/key_ring.cuh"
#include "attention/row_pieces.cuh"
#include "attention/token_line.cuh"
#include "cuda/wgmma.cuh"

namespace kvcache::internal::attention::indexer {
namespace {

constexpr uint32_t kSpanTokens = 4;

struct ScoresRound {
  ScoresJob job;
  uint32_t first_token;
  uint32_t tokens;
};

template <int kCodeBits>
struct Shared {
  alignas(1024) char heads[kSpanTokens][kTunedDim / 64][cuda::kPanelBytes];
  KeyRing<kCodeBits> ring;
  alignas(16) float weights[kSpanTokens][4][kTunedHeads / 4 + 4];  // By lane, padded past a bank.
  uint32_t seen[kSpanTokens];
  TokenLine line;
};
static_assert(sizeof(Shared<8>) <= 227 << 10 && sizeof(Shared<4>) <= 227 << 10);

#if KVCACHE_HAS_WGMMA

constexpr uint32_t kStepEntries = kScoringThreads / 2;
constexpr uint32_t kStartSteps = 3;  // Starting a segment takes about as long.

// The tokens of the span that this one starts, or 0 if it starts none.
__device__ __forceinline__ uint32_t SpanFrom(const ScoresRound& round,
                                             const SequenceQueries& sequence, uint32_t token) {
  if (sequence.end == 0 || (token - max(sequence.first, round.first_token)) % kSpanTokens != 0) {
    return 0;
  }
  return min(min(sequence.end, round.first_token + round.tokens) - token, kSpanTokens);
}

// By the whole block. The heads' values go in the order that the keys are decoded in.
template <int kCodeBits>
__device__ __forceinline__ void StageSpan(const ScoresJob& job, const SequenceQueries& sequence,
                                          uint32_t first, uint32_t tokens,
                                          Shared<kCodeBits>& shared) {
  const QueryJob& queries = job.entries.queries;
  const uint32_t head = threadIdx.x / 8;
  const uint32_t t = threadIdx.x % 4;
  __syncthreads();
#pragma unroll 1
  for (uint32_t s = 0; s < tokens; ++s) {
    const char* row = queries.rows.rows.At({0, first + s, head});
    codec::Words<4> pieces[2] = {};
    float weight = 0;
    const uint32_t i = threadIdx.x / 4 % 2;
    if (head < queries.heads) {
#pragma unroll
      for (uint32_t panel = 0; panel < 2; ++panel) {
        pieces[panel] =
            codec::Load<codec::Words<4>>(row + 16 * KeyRing<kCodeBits>::PieceOf(t, 2 * panel + i));
      }
      weight = job.WeightOf(first + s, head);
    }
    if (threadIdx.x == 0) shared.seen[s] = job.entries.SeenBy(sequence, first + s);
    if (threadIdx.x % 8 == 0) shared.weights[s][head / 2 % 4][head / 8 * 2 + head % 2] = weight;
#pragma unroll
    for (uint32_t panel = 0; panel < 2; ++panel) {
      const Pairs pairs = PairsOfBf16(pieces[panel]);
#pragma unroll
      for (uint32_t c = 0; c < 4; ++c) {
        codec::Store(shared.heads[s][panel] + cuda::InPanel(head, 4 * i + c) + 4 * t,
                     pairs.word[c]);
      }
    }
  }
  cuda::PublishToWgmma();
  __syncthreads();
}

// The warpgroups take turns to start their products. If they shared the tensor cores they would all
// finish together, and then leave them idle while they all decode.
struct TensorTurn {
  uint32_t warpgroup = __shfl_sync(cuda::kFullWarp, threadIdx.x / cuda::kWarpgroup, 0);

  __device__ __forceinline__ void Await() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(2 * cuda::kWarpgroup) : "memory");
  }
  __device__ __forceinline__ void Pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + (warpgroup + 1) % 4), "n"(2 * cuda::kWarpgroup)
                 : "memory");
  }
};

// The score of the lane's entry t % 2, before its factor.
__device__ __forceinline__ float ScoreOfEntry(uint32_t (&keys)[32], const char* heads,
                                              const float* weights, TensorTurn turn) {
  const auto panels = cuda::Panels::At(SharedAddress(heads));
  float dots[32] = {};
  cuda::Pin(keys);
  turn.Await();
  cuda::RunWgmma(dots, [&] {
#pragma unroll
    for (uint32_t i = 0; i < kTunedDim / 16; ++i) {
      cuda::DotRows(dots, keys + 4 * i, panels.Columns(i), i != 0);
      if (i == 5) turn.Pass();  // The next warpgroup takes a while to wake.
    }
  });
  // Twice a ReLU is a sum, which leaves the unit that takes maxima to the decoding.
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < 32; i += 8) {
    float four[4];
    LoadVector<DType::kFp32, 4, false>(reinterpret_cast<const char*>(weights + i / 2), four);
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      float& sum = sums[k / 2 % 2];
      sum = fmaf(four[k / 4 * 2 + k % 2], dots[i + k] + fabsf(dots[i + k]), sum);
    }
  }
  const bool odd = threadIdx.x % 2 != 0;
  float sum =
      (odd ? sums[1] : sums[0]) + __shfl_xor_sync(cuda::kFullWarp, odd ? sums[0] : sums[1], 1);
  sum += __shfl_xor_sync(cuda::kFullWarp, sum, 2);
  return 0.5F * sum;
}

template <int kCodeBits>
__device__ __forceinline__ void ScoreSegment(const ScoresRound& round, const TokenSegment& segment,
                                             Shared<kCodeBits>& shared) {
  using Ring = KeyRing<kCodeBits>;
  const ScoresJob& job = round.job;
  const SourceJob& source = job.entries.source;
  const PageTable& table = source.table;
  const SequenceQueries sequence = job.entries.queries.QueriesOf(segment.sequence);
  const uint32_t first = round.first_token + segment.token;
  const uint32_t tokens = SpanFrom(round, sequence, first);
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t start = segment.first_step * kStepEntries + threadIdx.x / 32 * 16;
  const uint32_t end = min(job.entries.SeenBy(sequence, first + tokens - 1),
                           (segment.first_step + segment.steps) * kStepEntries);

  // Lane i has the warp's first slot in every 32nd step from the i-th. A step that has none is not
  // copied.
  int32_t slots = -1;
  uint32_t copied = 0;  // A bit for each stage.
  const auto start_copy = [&](uint32_t step, uint32_t stage) {
    if (step % 32 == 0) {
      const uint32_t entry = start + (step + lane) * kStepEntries;
      const Found found = entry < end ? table.Translate(sequence.index, entry) : Found{-1};
      if (found.is_bad()) job.entries.queries.faults.BadIndex(found.index);
      slots = found.is_row ? static_cast<int32_t>(found.index) : -1;
    }
    const int32_t slot = __shfl_sync(cuda::kFullWarp, slots, step % 32);
    copied &= ~(1U << stage);
    if (slot >= 0) {
      const auto [page, row] = table.rows_per_page.Divide(slot);
      shared.ring.StartCopy(stage, source.keys.pages, page, row);
      copied |= 1U << stage;
    }
    Ring::EndStep();
  };
#pragma unroll 1
  for (uint32_t step = 0; step < Ring::kStages; ++step) start_copy(step, step);
  StageSpan(job, sequence, first, tokens, shared);

  const TensorTurn turn;
  if (turn.warpgroup == 3) turn.Pass();
  uint32_t stage = 0;
#pragma unroll 1
  for (uint32_t step = 0; step < segment.steps; ++step) {
    uint32_t keys[32];
    float factors[2];
    Ring::AwaitOldest();
    shared.ring.Decode(stage, keys, factors);
    const bool exists = (copied >> stage & 1) != 0;
    cuda::Pin(keys);
    start_copy(step + Ring::kStages, stage);
    stage = stage + 1 == Ring::kStages ? 0 : stage + 1;
    const uint32_t entry = start + step * kStepEntries + lane / 4 + lane % 2 * 8;
    const float factor = lane % 2 != 0 ? factors[1] : factors[0];
#pragma unroll 1
    for (uint32_t s = 0; s < tokens; ++s) {
      const float score = ScoreOfEntry(keys, shared.heads[s][0], shared.weights[s][lane % 4], turn);
      if (lane % 4 < 2 && entry < shared.seen[s]) {
        job.scores.Of(first + s)[entry] = exists ? score * factor : -INFINITY;
      }
    }
  }
  if (turn.warpgroup == 0) turn.Await();
}

#endif

template <int kCodeBits>
__global__ void __launch_bounds__(cuda::WgmmaBound(kScoringThreads), 1)
    TunedScoresKernel([[maybe_unused]] const __grid_constant__ ScoresRound round,
                      [[maybe_unused]] cuda::Release release) {
#if KVCACHE_HAS_WGMMA
  extern __shared__ __align__(1024) char scoring_memory[];
  auto& shared = *reinterpret_cast<Shared<kCodeBits>*>(scoring_memory);
  const Entries& entries = round.job.entries;
  const uint32_t token = threadIdx.x < round.tokens ? round.first_token + threadIdx.x : UINT32_MAX;
  cuda::AwaitPreviousKernel(release);
  const SequenceQueries sequence =
      SequenceOf(entries.queries, token, blockIdx.x == 0 && round.first_token == 0);
  if (blockIdx.x == 0) entries.ReportLength(sequence, token);
  const uint32_t tokens = SpanFrom(round, sequence, token);
  const uint32_t seen = tokens != 0 ? entries.SeenBy(sequence, token + tokens - 1) : 0;
  shared.line.LayOut(sequence, cuda::CeilDiv(seen, kStepEntries), kStartSteps);
  shared.line.ForEachSegment(
      [&](const TokenSegment& segment) { ScoreSegment(round, segment, shared); });
#endif
}

template <int kCodeBits>
int LaunchRounds(const ScoresJob& job, const cuda::Card& card, cuda::Queue queue) {
  const uint32_t tokens = job.entries.queries.tokens;
  int error = 0;
  for (uint32_t first = 0; first < tokens && error == 0; first += kMostRoundTokens) {
    const ScoresRound round{job, first, std::min(kMostRoundTokens, tokens - first)};
    const bool last = first + round.tokens == tokens;
    error = cuda::Launch<TunedScoresKernel<kCodeBits>>(
        {{card.multiprocessors}, kScoringThreads, sizeof(Shared<kCodeBits>)},
        {queue.stream, last ? queue.release : cuda::Release::kEarly}, round);
  }
  return error;
}

}  // namespace

bool CanRunTuned() { return cuda::IsWgmmaCode<TunedScoresKernel<8>>(); }

int LaunchTunedScores(const ScoresJob& job, const cuda::Card& card, cuda::Queue queue) {
  return job.entries.source.keys.coding.format == Format::kMxfp4
             ? LaunchRounds<4>(job, card, queue)
             : LaunchRounds<8>(job, card, queue);
}

}  // namespace kvcache::internal::attention::indexer
