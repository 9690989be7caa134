#pragma once

// NVFP4 rows as operands of the m16n8k16 tensor-core instruction.
//
// The instruction spreads a row over a quad of lanes. Each lane loads a run of 32 values with one
// access, so a quad covers 128 values a step. Their order within the step is not the instruction's,
// which does not matter to a sum as long as both operands share it.
//
// Rows of b take the 16-row side and rows of a the 8-row side, which suits a small m.

#include "cuda/launch.cuh"
#include "matmul/job.h"
#include "rows/mma.cuh"

namespace kvcache::internal {

inline constexpr uint32_t kStepValues = 4 * kRunValues;
inline constexpr int kWordsInRun = 4;
// A quad holds this many neighbouring rows of b, so that its lanes store neighbouring results.
inline constexpr int kRowsPerQuad = 4;
inline constexpr uint32_t kRowsPerWarp = 8 * kRowsPerQuad;

// Decoded operands are 2^-7 of their true values, which keeps every one exact in fp16.
inline constexpr float kSumScale = 0x1p14F;

struct Run {
  codec::Words<kWordsInRun> codes;
  uint32_t scales;

  // Eight values as four fp16 pairs.
  __device__ __forceinline__ codec::Words<4> Decode(int word) const {
    constexpr uint32_t kTwoToThe7 = 0x58005800;
    const uint32_t both = codec::MultiplyFp16x2(codec::E4m3x2ToFp16(scales), kTwoToThe7);
    const uint32_t scale = __byte_perm(both, 0, word < 2 ? 0x1010 : 0x3232);
    codec::Words<4> pairs = codec::E2m1x8ToFp16(codes.word[word]);
#pragma unroll
    for (uint32_t& pair : pairs.word) pair = codec::MultiplyFp16x2(pair, scale);
    return pairs;
  }
};

// One lane's runs of kCount rows. A row past the end reads the last; its results are never stored.
// Addresses are 32-bit offsets from the block's first row, to spare registers.
template <int kCount>
class RunReader {
 public:
  struct Runs {
    Run at[kCount];
  };

  __device__ __forceinline__ RunReader(const MatmulOperand& operand, uint32_t block_row,
                                       uint32_t first, uint32_t spacing)
      : base_(operand.Row(block_row)) {
    const uint32_t lane = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const codec::RowAddress row = operand.Row(min(first + i * spacing, operand.rows - 1));
      codes_[i] = Row::Codes(row, lane * kRunValues) - Row::Codes(base_, 0);
      scales_[i] = Row::BlockScale(row, 2 * lane) - Row::BlockScale(base_, 0);
      // Or the compiler works them out again in every step.
      asm volatile("" : "+r"(codes_[i]), "+r"(scales_[i]));
    }
  }

  // Zeros past the end of the rows.
  __device__ __forceinline__ Runs Load(uint32_t step, uint32_t k) const {
    const char* codes = Row::Codes(base_, step * kStepValues);
    const char* scales = Row::BlockScale(base_, step * (kStepValues / codec::kChunkValues));
    Runs runs{};
    if (step * kStepValues + threadIdx.x % 4 * kRunValues >= k) return runs;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      runs.at[i] = {codec::Load<codec::Words<kWordsInRun>>(codes + codes_[i]),
                    codec::Load<uint16_t>(scales + scales_[i])};
    }
    return runs;
  }

 private:
  using Row = codec::Row<FormatSpec<Format::kNvfp4>>;

  codec::RowAddress base_;
  uint32_t codes_[kCount];
  uint32_t scales_[kCount];
};

// Eight decoded values from each of a quad's rows of b.
struct QuadRows {
  codec::Words<4> rows[kRowsPerQuad];

  // The operand for rows `row` and `row + 1`, and pairs `pair` and `pair + 1`.
  __device__ __forceinline__ codec::Words<4> Fragment(int row, int pair) const {
    return {{rows[row].word[pair], rows[row + 1].word[pair], rows[row].word[pair + 1],
             rows[row + 1].word[pair + 1]}};
  }
};

// A lane's share of 32 rows of b by 8 rows of a: two rows of a for each row of b in the quad.
struct Sums {
  static constexpr int kCount = 2 * kRowsPerQuad;

  float at[kCount];

  __device__ __forceinline__ void Add(const QuadRows& b, const codec::Words<4>& a) {
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2) {
#pragma unroll
      for (int row = 0; row < kRowsPerQuad; row += 2) {
        float* four = at + 2 * row;
        cuda::Mma<DType::kFp16>(four, b.Fragment(row, pair), a.word[pair], a.word[pair + 1],
                                {four[0], four[1], four[2], four[3]});
      }
    }
  }
};

// Scales and stores results for one lane's rows of b, which start at `n`.
class ResultWriter {
 public:
  __device__ __forceinline__ ResultWriter(const MatmulJob& job, uint32_t n)
      : job_(job), n_(n), alpha_(job.alpha.At(0)) {
#pragma unroll
    for (int i = 0; i < kRowsPerQuad; ++i) scales_[i] = job.b.RowScale(min(n + i, job.b.rows - 1));
  }

  // `first_m` is the first of the eight rows of a.
  __device__ __forceinline__ void Write(const Sums& sums, uint32_t first_m) const {
    const ValueRows& out = job_.out;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint32_t m = first_m + threadIdx.x % 4 * 2 + pair;
      if (m >= job_.a.rows) return;
      const float factor = alpha_ * job_.a.RowScale(m);
      float values[kRowsPerQuad];
#pragma unroll
      for (int i = 0; i < kRowsPerQuad; ++i) {
        values[i] = ScaleSum(sums.at[2 * i + pair] * kSumScale, factor * scales_[i], out.dtype);
      }
      char* row = out.rows.At({0, m, 0});
      if (out.vectorized && n_ + kRowsPerQuad <= job_.b.rows) {
        StoreValues<kRowsPerQuad, false, false>(out, row, n_, values);
      } else {
        WriteEach(out, row, {values[0], values[1], values[2], values[3]}, n_, job_.b.rows);
      }
    }
  }

 private:
  __device__ __noinline__ static void WriteEach(const ValueRows& out, char* row, float4 values,
                                                uint32_t n, uint32_t end) {
    const float each[kRowsPerQuad] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int i = 0; i < kRowsPerQuad; ++i) {
      if (n + i < end) StoreValue(row + (n + i) * out.value_stride, out.dtype, each[i]);
    }
  }

  const MatmulJob& job_;
  uint32_t n_;
  float alpha_;
  float scales_[kRowsPerQuad];
};

}  // namespace kvcache::internal
