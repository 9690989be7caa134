// The scores kernel for Hopper: one block for each multiprocessor. Each of its four warpgroups
// multiplies 64 entries, decoded in registers, by a token's heads in shared memory. A span of a
// sequence's neighbouring tokens shares one pass over the entries.

#include "attention/indexer/key_ring.cuh"
#include "attention/pinned.cuh"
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
  alignas(16) float weights[kSpanTokens][4][kTunedHeads / 4 + 4];  // Halved, and by lane.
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

// By the whole block, with 8 lanes to a head. Its values go in the order that the keys are decoded
// in, and are scaled to the top of fp16 by a power of two that its weight undoes.
template <int kCodeBits>
__device__ __forceinline__ void StageSpan(const ScoresJob& job, const SequenceQueries& sequence,
                                          uint32_t first, uint32_t tokens,
                                          Shared<kCodeBits>& shared) {
  using Ring = KeyRing<kCodeBits>;
  const QueryJob& queries = job.entries.queries;
  const uint32_t head = threadIdx.x / 8;
  const uint32_t t = threadIdx.x % 4;
  const uint32_t i = threadIdx.x / 4 % 2;
  __syncthreads();
#pragma unroll 1
  for (uint32_t s = 0; s < tokens; ++s) {
    float values[2 * kPiece] = {};  // A piece for each panel.
    float weight = 0;
    if (head < queries.heads) {
      const char* row = queries.rows.rows.At({0, first + s, head});
#pragma unroll
      for (uint32_t panel = 0; panel < 2; ++panel) {
        LoadVector<kPiece>(row, kPiece * Ring::PieceOf(t, 2 * panel + i), queries.rows.dtype,
                           values + kPiece * panel);
      }
      weight = job.WeightOf(first + s, head);
    }
    const uint32_t exponent =
        codec::BitsOf(TeamMax(codec::MaxMagnitude<2 * kPiece>(values), 8)) >> 23;
    const uint32_t unit = max(exponent, 15U) - 14;
    if (threadIdx.x == 0) shared.seen[s] = job.entries.SeenBy(sequence, first + s);
    if (threadIdx.x % 8 == 0) {
      shared.weights[s][head / 2 % 4][head / 8 * 2 + head % 2] = weight / 2 * codec::FromE8m0(unit);
    }
#pragma unroll
    for (uint32_t k = 0; k < kPiece; ++k) {
      const float* piece = values + k / 4 * kPiece;
      const float pair[2] = {piece[Ring::ValueOf(k % 4, 0)] * codec::InverseOfE8m0(unit),
                             piece[Ring::ValueOf(k % 4, 1)] * codec::InverseOfE8m0(unit)};
      codec::Store(shared.heads[s][k / 4] + cuda::InPanel(head, 4 * i + k % 4) + 4 * t,
                   codec::PackPair<DType::kFp16, false>(pair));
    }
  }
  cuda::PublishToWgmma();
  __syncthreads();
}

// Or the loads of StageSpan would queue behind the first keys.
__device__ __forceinline__ void PrefetchSpan(const ScoresJob& job, uint32_t first,
                                             uint32_t tokens) {
  const QueryJob& queries = job.entries.queries;
  const RowId id{0, first + threadIdx.x / 2 / kTunedHeads, threadIdx.x / 2 % kTunedHeads};
  if (id.inner >= first + tokens || id.head >= queries.heads) return;
  const char* half = queries.rows.rows.At(id) + threadIdx.x % 2 * kTunedDim;
  PrefetchToL2(half);
  PrefetchToL2(half + 64);
  PrefetchToL2(job.weights.rows.At({0, id.inner, 0}) + id.head * job.weights.value_stride);
}

// A lane's share of two entries' scores. The warp finishes them while its next product runs.
struct PendingScores {
  float sums[2] = {};
  float factor = 0;  // This and the rest are for the lane's entry t % 2.
  bool has_page = false;
  bool writes = false;
  char* target = nullptr;

  // Twice a ReLU is a sum, which leaves the unit that takes maxima to the decoding.
  __device__ __forceinline__ void Weigh(const float (&dots)[32], const float (&weights)[16]) {
    float shares[4] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      shares[i % 4] = fmaf(weights[i / 4 * 2 + i % 2], dots[i] + fabsf(dots[i]), shares[i % 4]);
    }
    sums[0] = shares[0] + shares[1];
    sums[1] = shares[2] + shares[3];
  }

  __device__ __forceinline__ void Write() const {
    const bool odd = threadIdx.x % 2 != 0;
    float sum =
        (odd ? sums[1] : sums[0]) + __shfl_xor_sync(cuda::kFullWarp, odd ? sums[0] : sums[1], 1);
    sum += __shfl_xor_sync(cuda::kFullWarp, sum, 2);
    if (writes) codec::Store(target, has_page ? sum * factor : -INFINITY);
  }
};

template <bool kOneToken, int kCodeBits>
__device__ __forceinline__ void ScoreSegment(const ScoresRound& round, const TokenSegment& segment,
                                             Shared<kCodeBits>& shared) {
  using Ring = KeyRing<kCodeBits>;
  const ScoresJob& job = round.job;
  const SourceJob& source = job.entries.source;
  const PageTable& table = source.table;
  const SequenceQueries sequence = job.entries.queries.QueriesOf(segment.sequence);
  const uint32_t first = round.first_token + segment.token;
  const uint32_t tokens = SpanFrom(round, sequence, first);
  PrefetchSpan(job, first, tokens);
  const uint32_t thread = Pinned(threadIdx.x);
  const uint32_t lane = thread % 32;
  const uint32_t start = segment.first_step * kStepEntries + threadIdx.x / 32 * 16;
  const uint32_t end = min(job.entries.SeenBy(sequence, first + tokens - 1),
                           (segment.first_step + segment.steps) * kStepEntries);

  // Lane i has the warp's page, and its first row there, in every 32nd step from the i-th.
  int32_t pages = -1;
  uint32_t rows = 0;
  uint32_t copied = 0;  // A bit for each of the latest steps, with the newest lowest.
  const auto start_copy = [&](uint32_t step, uint32_t stage) {
    if (step % 32 == 0) {
      const uint32_t entry = start + (step + lane) * kStepEntries;
      const Found found = entry < end ? table.Translate(sequence.index, entry) : Found{-1};
      if (found.is_bad()) job.entries.queries.faults.BadIndex(found.index);
      const auto [page, row] = table.rows_per_page.Divide(static_cast<uint32_t>(found.index));
      pages = found.is_row ? static_cast<int32_t>(page) : -1;
      rows = row;
      // All the warps wait for the next page ids at the same step.
      if (const uint32_t later = entry + 32 * kStepEntries; later < end) {
        PrefetchToL2(
            table.entries.AddressOf(sequence.index, table.rows_per_page.Divide(later).quotient));
      }
    }
    const int32_t page = __shfl_sync(cuda::kFullWarp, pages, step % 32);
    const uint32_t row = __shfl_sync(cuda::kFullWarp, rows, step % 32);
    copied = 2 * copied + (page >= 0 ? 1 : 0);
    if (page >= 0) shared.ring.StartCopy(thread, stage, source.keys.pages, page, row);
    Ring::EndStep();
  };
#pragma unroll 1
  for (uint32_t step = 0; step < Ring::kStages; ++step) start_copy(step, step);
  StageSpan(job, sequence, first, tokens, shared);

  PendingScores pending;
  uint32_t stage = 0;
  typename Ring::Stored stored = shared.ring.TakeOldest(thread, stage);
  // Two of a quad's lanes write. The others stay past every end.
  uint32_t entry = (start + lane / 4 + lane % 2 * 8) | (lane % 4 < 2 ? 0 : 0x80000000);
  const int64_t first_scores = Uniform(first * job.scores.rows.inner);
#pragma unroll 1
  for (uint32_t step = 0; step < segment.steps; ++step, entry += kStepEntries) {
    uint32_t keys[32];
    float factors[2];
    Ring::Decode(thread, stored, keys, factors);
    const bool has_page = (copied >> (Ring::kStages - 1) & 1) != 0;
#pragma unroll 1
    for (uint32_t s = 0; s < (kOneToken ? 1 : tokens); ++s) {
      const auto heads = cuda::Panels::At(SharedAddress(shared.heads[s]));
      float dots[32] = {};
      cuda::Pin(keys);
      cuda::StartWgmma(dots, [&] {
#pragma unroll
        for (uint32_t i = 0; i < kTunedDim / 16; ++i) {
          cuda::DotFp16Rows(dots, keys + 4 * i, heads.Columns(i), i != 0);
        }
      });
      if (s == 0) {
        start_copy(step + Ring::kStages, stage);
        stage = stage + 1 == Ring::kStages ? 0 : stage + 1;
        stored = shared.ring.TakeOldest(thread, stage);
      }
      pending.Write();
      pending.factor = lane % 2 != 0 ? factors[1] : factors[0];
      pending.has_page = has_page;
      pending.writes = entry < (kOneToken ? end : shared.seen[s]);
      pending.target =
          job.scores.rows.data + first_scores + s * job.scores.rows.inner + entry * sizeof(float);
      float weights[16];
      LoadVector<DType::kFp32, 16, false>(
          reinterpret_cast<const char*>(shared.weights[s][lane % 4]), weights);
      cuda::AwaitWgmma(dots);
      cuda::Pin(keys);
      pending.Weigh(dots, weights);
    }
  }
  pending.Write();
}

#endif

template <int kCodeBits>
__global__ void __launch_bounds__(cuda::WgmmaBound(kScoringThreads), 1)
    TunedScoresKernel([[maybe_unused]] const __grid_constant__ ScoresRound round,
                      [[maybe_unused]] cuda::Release release) {
#if KVCACHE_HAS_WGMMA
  extern __shared__ __align__(1024) char scoring_memory[];
  auto& shared = *static_cast<Shared<kCodeBits>*>(
      __cvta_shared_to_generic(Uniform(SharedAddress(scoring_memory))));
  const Entries& entries = round.job.entries;
  const uint32_t token = threadIdx.x < round.tokens ? round.first_token + threadIdx.x : UINT32_MAX;
  cuda::AwaitPreviousKernel(release);
  const SequenceQueries sequence =
      SequenceOf(entries.queries, token, blockIdx.x == 0 && round.first_token == 0);
  if (blockIdx.x == 0) entries.ReportLength(sequence, token);
  const uint32_t tokens = SpanFrom(round, sequence, token);
  const uint32_t seen = tokens != 0 ? entries.SeenBy(sequence, token + tokens - 1) : 0;
  shared.line.LayOut(sequence, cuda::CeilDiv(seen, kStepEntries), kStartSteps);
  shared.line.ForEachSegment([&](const TokenSegment& segment) {
    if (SpanFrom(round, entries.queries.QueriesOf(segment.sequence),
                 round.first_token + segment.token) == 1) {
      ScoreSegment<true>(round, segment, shared);
    } else {
      ScoreSegment<false>(round, segment, shared);
    }
  });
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
