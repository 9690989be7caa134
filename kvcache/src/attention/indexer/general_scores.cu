// The scores kernel for any format, width and page, in fp32. A thread has one entry at a time, and
// decodes it once for every few heads.

#include "attention/dot_key.cuh"
#include "attention/indexer/job.h"
#include "attention/offsets.cuh"
#include "attention/row_pieces.cuh"

namespace kvcache::internal::attention::indexer {
namespace {

constexpr uint32_t kThreads = 128;
constexpr uint32_t kHeads = 8;

// Blocks along x have a token, and along y share its entries.
__global__ void __launch_bounds__(kThreads)
    GeneralScoresKernel(const __grid_constant__ ScoresJob job, cuda::Release release) {
  extern __shared__ __align__(16) float staged_heads[];
  const auto& [queries, source] = job.entries;
  const uint32_t token = blockIdx.x;
  const uint32_t dim = source.keys.coding.dim;
  cuda::AwaitPreviousKernel(release);
  const SequenceQueries sequence = SequenceOf(queries, token, token == 0 && blockIdx.y == 0);
  if (threadIdx.x == 0 && blockIdx.y == 0) job.entries.ReportLength(sequence, token);
  const uint32_t seen = job.entries.SeenBy(sequence, token);
  if (blockIdx.y * kThreads >= seen) return;

  float* scores = job.scores.Of(token);
  for (uint32_t first = 0; first < queries.heads; first += kHeads) {
    __syncthreads();
    for (uint32_t i = threadIdx.x * kPiece; i < kHeads * dim; i += kThreads * kPiece) {
      float piece[kPiece] = {};
      if (const RowId id{0, token, first + i / dim}; id.head < queries.heads) {
        LoadValues<kPiece, true, false>(queries.rows, queries.rows.rows.At(id), i % dim, piece);
      }
      StoreVector<DType::kFp32, kPiece, false>(reinterpret_cast<char*>(staged_heads + i), piece);
    }
    __syncthreads();
    for (uint32_t entry = blockIdx.y * kThreads + threadIdx.x; entry < seen;
         entry += gridDim.y * kThreads) {
      const Found found = source.table.Translate(sequence.index, entry);
      if (found.is_bad() && first == 0) queries.faults.BadIndex(found.index);
      float score = -INFINITY;
      if (found.is_row) {
        float dots[kHeads] = {};
        DotKey<1>(
            source.keys, source.keys.pages.Address(found.index), 1,
            [&](uint32_t h, uint32_t column) { return staged_heads + h * dim + column; }, dots);
        score = first == 0 ? 0 : scores[entry];
#pragma unroll
        for (uint32_t h = 0; h < kHeads; ++h) {
          if (first + h >= queries.heads) break;
          score = fmaf(job.WeightOf(token, first + h), dots[h] < 0 ? 0 : dots[h], score);
        }
      }
      scores[entry] = score;
    }
  }
}

}  // namespace

int LaunchGeneralScores(const ScoresJob& job, const cuda::Card& card, cuda::Queue queue) {
  const auto& [queries, source] = job.entries;
  const uint32_t parts = std::min(cuda::CeilDiv(32 * card.multiprocessors, queries.tokens),
                                  source.table.tokens / kThreads + 1);
  const uint32_t shared_bytes = kHeads * source.keys.coding.dim * sizeof(float);
  return cuda::Launch<GeneralScoresKernel>({{queries.tokens, parts}, kThreads, shared_bytes}, queue,
                                           job);
}

}  // namespace kvcache::internal::attention::indexer
