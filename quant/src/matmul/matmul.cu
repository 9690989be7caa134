#include "matmul/shared_tile.cuh"

namespace kvcache::internal {
namespace {

constexpr uint32_t kWarps = 8;
constexpr uint32_t kThreads = 32 * kWarps;

__device__ __forceinline__ uint32_t Warp() { return threadIdx.x / 32; }
__device__ __forceinline__ uint32_t LaneInWarp() { return threadIdx.x % 32; }
__device__ __forceinline__ uint32_t Quad() { return threadIdx.x % 32 / 4; }

__device__ __forceinline__ QuadRows Decode(const RunReader<kRowsPerQuad>::Runs& runs, int word) {
  QuadRows decoded;
#pragma unroll
  for (int i = 0; i < kRowsPerQuad; ++i) decoded.rows[i] = runs.at[i].Decode(word);
  return decoded;
}

// A thin block takes 32 rows of b by 16 of a, and its warps share out k so that enough loads are in
// flight.
constexpr int kThinGroups = 2;

__global__ void __launch_bounds__(kThreads, 3)
    ThinKernel(const __grid_constant__ MatmulJob job, cuda::Release release) {
  const uint32_t first_m = blockIdx.y * 8 * kThinGroups;
  const uint32_t first_n = blockIdx.x * kRowsPerWarp;
  const uint32_t n = first_n + Quad() * kRowsPerQuad;
  const RunReader<kRowsPerQuad> b_rows(job.b, first_n, n, 1);
  const RunReader<kThinGroups> a_rows(job.a, first_m, first_m + Quad(), 8);
  Sums sums[kThinGroups]{};
  cuda::AwaitPreviousKernel(release);

  for (uint32_t step = Warp(); step * kStepValues < job.k; step += kWarps) {
    const auto b_runs = b_rows.Load(step, job.k);
    const auto a_runs = a_rows.Load(step, job.k);
#pragma unroll
    for (int word = 0; word < kWordsInRun; ++word) {
      const QuadRows b = Decode(b_runs, word);
#pragma unroll
      for (int i = 0; i < kThinGroups; ++i) sums[i].Add(b, a_runs.at[i].Decode(word));
    }
  }

  __shared__ float partial[kWarps][kThinGroups][Sums::kCount][32];
#pragma unroll
  for (int i = 0; i < kThinGroups * Sums::kCount; ++i) {
    partial[Warp()][i / 8][i % 8][LaneInWarp()] = sums[i / 8].at[i % 8];
  }
  __syncthreads();
  if (Warp() >= kThinGroups) return;
  Sums total{};
#pragma unroll
  for (int i = 0; i < kWarps * Sums::kCount; ++i) {
    total.at[i % 8] += partial[i / 8][Warp()][i % 8][LaneInWarp()];
  }
  ResultWriter(job, n).Write(total, first_m + 8 * Warp());
}

// A wide block takes 256 rows of b by 128 of a. Each value is decoded once: b in the registers of
// the warp that uses it, and a into shared memory, one step ahead.
constexpr int kGroupsPerWarp = kTileGroups / kWarps;
using Stage = SharedTile[kWordsInRun];
// One being filled, one being read, and one that the last step's last product may still read.
constexpr uint32_t kStages = 3;

__global__ void __launch_bounds__(kThreads, 1)
    WideKernel(const __grid_constant__ MatmulJob job, cuda::Release release) {
  extern __shared__ __align__(128) Stage stages[];
  const uint32_t first_m = blockIdx.y * 8 * kTileGroups;
  const uint32_t first_n = blockIdx.x * kWarps * kRowsPerWarp;
  const uint32_t n = first_n + Warp() * kRowsPerWarp + Quad() * kRowsPerQuad;
  const RunReader<kRowsPerQuad> b_rows(job.b, first_n, n, 1);
  const RunReader<kGroupsPerWarp> a_rows(job.a, first_m, first_m + 8 * Warp() + Quad(), 8 * kWarps);
  const auto share = [](const auto& runs, int word, Stage& stage) {
#pragma unroll
    for (int i = 0; i < kGroupsPerWarp; ++i) {
      stage[word].Put(Warp() + i * kWarps, runs.at[i].Decode(word));
    }
  };
  Sums sums[kTileGroups]{};
  cuda::AwaitPreviousKernel(release);

  const auto a_first = a_rows.Load(0, job.k);
  auto b_next = b_rows.Load(0, job.k);
#pragma unroll
  for (int word = 0; word < kWordsInRun; ++word) share(a_first, word, stages[0]);

  for (uint32_t step = 0; step * kStepValues < job.k; ++step) {
    const auto b_runs = b_next;
    PublishTiles();  // Its fence would wait for any load started before it.
    const auto a_runs = a_rows.Load(step + 1, job.k);
    b_next = b_rows.Load(step + 1, job.k);
#pragma unroll
    for (int word = 0; word < kWordsInRun; ++word) {
      AddProduct(sums, Decode(b_runs, word), stages[step % kStages][word]);
      // In the second half of the step, by when the load has arrived.
      if (word >= kWordsInRun / 2) {
        share(a_runs, 2 * word - kWordsInRun, stages[(step + 1) % kStages]);
        share(a_runs, 2 * word - kWordsInRun + 1, stages[(step + 1) % kStages]);
      }
    }
  }

  FinishProducts(sums);
  const ResultWriter writer(job, n);
#pragma unroll
  for (int group = 0; group < kTileGroups; ++group) writer.Write(sums[group], first_m + 8 * group);
}

}  // namespace

int LaunchMatmul(const MatmulJob& job, MatmulKernel kernel, cuda::Queue queue) {
  if (kernel == MatmulKernel::kThin) {
    const cuda::Blocks blocks{cuda::CeilDiv(job.b.rows, kRowsPerWarp),
                              cuda::CeilDiv(job.a.rows, 8 * kThinGroups)};
    return cuda::Launch<ThinKernel>({blocks, kThreads}, queue, job);
  }
  const cuda::Blocks blocks{cuda::CeilDiv(job.b.rows, kWarps * kRowsPerWarp),
                            cuda::CeilDiv(job.a.rows, 8 * kTileGroups)};
  return cuda::Launch<WideKernel>({blocks, kThreads, kStages * sizeof(Stage)}, queue, job);
}

}  // namespace kvcache::internal
