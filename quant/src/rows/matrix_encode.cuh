#pragma once

// The store kernel for the caller's own 128 x 128 rotation, on tensor cores. The rows and the
// matrix have the same 16-bit type, so products are exact, and sums are fp32.
//
// A warp multiplies 16 runs of 128 values at a time, and a quad of lanes has two of them. The
// matrix is permuted in shared memory, so that a lane loads 16 bytes at a time, and gets a whole
// chunk from each half of the columns.

#include "rows/choice.h"
#include "rows/encode_steps.cuh"
#include "rows/usual_lane.cuh"

namespace kvcache::internal {

// A lane's share of its quad's two runs, as the A operands of eight MMAs.
struct RunOperands {
  codec::Words<4> steps[8];

  __device__ __forceinline__ RunOperands(const char* first, const char* second) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int quarter = i / 2;
      const char* run = i % 2 == 0 ? first : second;
      const auto eight = codec::Load<codec::Words<4>>(run + 64 * quarter + threadIdx.x % 4 * 16);
      // Taking even and odd values apart makes new registers. Were the loaded ones the operands,
      // nvcc would move the two runs' next to each other again for every MMA.
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        uint32_t* operand = steps[2 * quarter + j].word + i % 2;
        operand[0] = __byte_perm(eight.word[2 * j], eight.word[2 * j + 1], 0x5410);
        operand[2] = __byte_perm(eight.word[2 * j], eight.word[2 * j + 1], 0x7632);
      }
    }
  }
};

class SharedMatrix {
 public:
  // The whole block calls this.
  __device__ __forceinline__ void Fill(const char* matrix) {
    constexpr uint32_t kRowVectors = kRowWords / 4;
#pragma unroll
    for (uint32_t first = 0; first < kMatrixSize; first += kMatrixThreads / kRowVectors) {
      const uint32_t row = first + threadIdx.x / kRowVectors;
      const uint32_t vector = threadIdx.x % kRowVectors;
      const auto pairs = codec::Load<codec::Words<4>>(matrix + 16 * (row * kRowVectors + vector));
      // Rows go where RunOperands has their values, and pair i of chunk j to pair j of tile i.
      const uint32_t place =
          row / 32 * 32 + row % 8 / 4 * 16 + row % 2 * 8 + row % 32 / 8 * 2 + row % 4 / 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words_[place][vector / 8 * 32 + (vector % 2 * 4 + i) * 4 + vector % 8 / 2] = pairs.word[i];
      }
    }
    __syncthreads();
  }

  // The lane's chunk of each run, in one half of the columns. The whole warp calls this.
  template <DType kType>
  __device__ __forceinline__ void Multiply(const RunOperands& runs, uint32_t half,
                                           Lane<1> (&chunks)[2]) const {
    float sums[8][4] = {};
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
      for (int tile = 0; tile < 8; ++tile) {
        const codec::Words<4> b =
            cuda::LoadTransposed(&words_[32 * quarter + threadIdx.x % 32][32 * half + 4 * tile]);
        float* sum = sums[tile];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          cuda::Mma<kType>(sum, runs.steps[2 * quarter + i], b.word[2 * i], b.word[2 * i + 1],
                           {sum[0], sum[1], sum[2], sum[3]});
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) chunks[i % 4 / 2].x[i / 4 * 2 + i % 2] = sums[i / 4][i % 4];
  }

 private:
  static constexpr uint32_t kRowWords = kMatrixSize / 2;

  alignas(16) uint32_t words_[kMatrixSize][kRowWords + 4];  // Padded to spread the banks.
};

template <class Spec, class Locator>
__global__ void __launch_bounds__(kMatrixThreads, 2)
    MatrixEncodeKernel(const __grid_constant__ EncodeArguments<MatrixTiling, Locator> arguments,
                       cuda::Release release) {
  using Row = codec::Row<Spec>;
  static_assert(!Row::kSpansRow);
  __shared__ SharedMatrix matrix;
  const auto& [tiling, job] = arguments.parts[Locator::kMostJobs == 1 ? 0 : blockIdx.z];
  const Coding& coding = job.coding;
  const uint32_t in_quad = threadIdx.x % 4;
  const uint32_t first_run =
      blockIdx.x * tiling.steps * kMatrixBlockRuns + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;

  // A run past the end is given the last one's place, so that its lanes can load.
  struct Place {
    RowId id;
    uint32_t column;
    const char* source;
  };
  const auto place_of = [&](uint32_t run) {
    const auto row = tiling.row_runs.Divide(min(run, tiling.runs - 1));
    const RowId id = job.grid.Split(row.quotient);
    const uint32_t column = row.remainder * kMatrixSize;
    return Place{id, column, job.source.rows.At(id) + 2 * column};
  };
  // There are no registers for the next step's runs, so they wait in L2. A lane takes half of one.
  const auto prefetch = [&](uint32_t run) {
    const char* half = place_of(run + in_quad / 2 * 8).source + in_quad % 2 * kMatrixSize;
    PrefetchToL2(half);
    PrefetchToL2(half + kMatrixSize / 2);
  };

  prefetch(first_run);
  cuda::AwaitPreviousKernel(release);
  matrix.Fill(coding.rotator.matrix);

#pragma unroll 1
  for (uint32_t step = 0; step < tiling.steps; ++step) {
    const uint32_t run = first_run + step * kMatrixBlockRuns;
    const Place places[2] = {place_of(run), place_of(run + 8)};
    const decltype(job.target.Begin({})) tickets[2] = {job.target.Begin(places[0].id),
                                                       job.target.Begin(places[1].id)};
    if (step + 1 < tiling.steps) prefetch(run + kMatrixBlockRuns);
    LaneTarget targets[2]{};
    bool stores[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      targets[i].static_scale = Row::kHasStaticScale ? coding.scale.At(places[i].id.head) : 1;
    }
    const RunOperands operands(places[0].source, places[1].source);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Found found = run + 8 * i < tiling.runs ? job.target.Finish(tickets[i]) : Found{};
      stores[i] = found.is_row;
      targets[i].row = job.target.Address(found.index, places[i].id);
      targets[i].column = places[i].column + in_quad * codec::kChunkValues;
      if (found.is_bad() && targets[i].column + places[i].id.head == 0 && job.reports_indices) {
        coding.faults.BadIndex(found.index);
      }
    }

#pragma unroll 1
    for (uint32_t half = 0; half < 2; ++half) {
      Lane<1> chunks[2];
      if (job.source.dtype == DType::kBf16) {
        matrix.Multiply<DType::kBf16>(operands, half, chunks);
      } else {
        matrix.Multiply<DType::kFp16>(operands, half, chunks);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        chunks[i].block_max[0] = codec::MaxMagnitude<codec::kChunkValues>(chunks[i].x);
        ShareBlockMax<Spec>(chunks[i], Row::BlockShift(coding.block_shift));
        if (StoreAsUsual<Spec>(chunks[i], coding, targets[i], stores[i]) != 0) {
          EncodeLane<Spec, false>(chunks[i], coding, targets[i]);
        }
        targets[i].column += kMatrixSize / 2;
      }
    }
  }
}

}  // namespace kvcache::internal
