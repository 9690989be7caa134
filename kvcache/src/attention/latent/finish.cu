// Merges the parts of the tokens that several blocks shared, in the blocks' order. A warp has one
// query, and each half of it half the values.

#include "attention/denominators.cuh"
#include "attention/latent/plan.h"
#include "attention/row_pieces.cuh"

namespace kvcache::internal::attention::latent {
namespace {

constexpr uint32_t kWarps = 8;
constexpr uint32_t kResidentBlocks = 4;  // On a multiprocessor.
constexpr uint32_t kBatch = 3;           // Partials whose loads are in flight together.

__device__ __forceinline__ void MergeQuery(const LatentRound& round, RowId id, TokenParts parts) {
  const AttentionJob& job = round.job;
  const Workspace& workspace = *round.workspace;
  const auto [first_block, count, has_sequence] = parts;
  const uint32_t head = id.head % kBlockHeads;
  const uint32_t half = threadIdx.x % 32 / 16;
  const uint32_t first_piece = half * 32 + threadIdx.x % 16;
  Denominator total{kNoScore, 0};
  if (has_sequence) total = SinkOf(job.sinks, id.head);
  float sums[2][kPiece] = {};  // They stay normalised, so that they cannot outgrow the values.
  for (uint32_t first = 0; first < count; first += kBatch) {
    Denominator denominators[kBatch];
    float scales[kBatch] = {};
    codec::Words<4> means[kBatch][2] = {};
#pragma unroll
    for (uint32_t i = 0; i < kBatch; ++i) {
      denominators[i] = {kNoScore, 0};
      if (first + i >= count) continue;
      const uint32_t partial =
          round.PartialOf(first_block + first + i, id.head / kBlockHeads, first + i == 0);
      const PartialHalf part = workspace.halves[partial][head][half];
      denominators[i] = part.denominator;
      scales[i] = part.scale;
      means[i][0] = workspace.means[partial][head][first_piece];
      means[i][1] = workspace.means[partial][head][first_piece + 16];
    }
    const Denominator joined = Joined(total, denominators);
    const float inverse = joined.sum == 0 ? 0 : __fdividef(1, joined.sum);
    const float kept = SumAt(total, joined.reference) * inverse;
    total = joined;
#pragma unroll
    for (int c = 0; c < 2 * kPiece; ++c) sums[c / kPiece][c % kPiece] *= kept;
#pragma unroll
    for (uint32_t i = 0; i < kBatch; ++i) {
      if (first + i >= count) break;
      const float weight =
          SumAt(denominators[i], joined.reference) * inverse * scales[i] * kPartialScale;
#pragma unroll
      for (int p = 0; p < 2; ++p) {
        float values[kPiece];
        codec::Unpack<DType::kFp16, kPiece, false>(means[i][p].word, values);
#pragma unroll
        for (int c = 0; c < kPiece; ++c) sums[p][c] = fmaf(weight, values[c], sums[p][c]);
      }
    }
  }
#pragma unroll
  for (int p = 0; p < 2; ++p) job.out.Store<kPiece>(id, (first_piece + 16 * p) * kPiece, sums[p]);
  if (threadIdx.x % 32 == 0 && job.out.lse.data != nullptr) {
    codec::Store(job.out.lse.At(id), LogOf(total));
  }
}

// Blocks along x have a token, and along y share its heads.
__global__ void __launch_bounds__(32 * kWarps, kResidentBlocks)
    LatentFinishKernel(const __grid_constant__ LatentRound round, cuda::Release release) {
  cuda::AwaitPreviousKernel(release);
  const TokenParts parts = round.workspace->tokens[blockIdx.x];
  if (parts.count == 1) return;
#pragma unroll 1
  for (uint32_t head = blockIdx.y * kWarps + threadIdx.x / 32; head < round.job.queries.heads;
       head += gridDim.y * kWarps) {
    MergeQuery(round, {0, round.first_token + blockIdx.x, head}, parts);
  }
}

}  // namespace

// Most often there is little to merge, so all the blocks start at once.
int LaunchFinish(const LatentRound& round, cuda::Queue queue) {
  const uint32_t resident = kResidentBlocks * round.blocks.x * round.blocks.y;
  const cuda::Blocks blocks{
      round.tokens,
      std::clamp(resident / round.tokens, 1U, cuda::CeilDiv(round.job.queries.heads, kWarps))};
  return cuda::Launch<LatentFinishKernel>({blocks, 32 * kWarps}, queue, round);
}

}  // namespace kvcache::internal::attention::latent
