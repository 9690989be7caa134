#pragma once

// Half the values of 64 heads, as one warpgroup sums them over a segment and writes them out.

#include "attention/denominators.cuh"
#include "attention/latent/tiles.cuh"
#include "attention/row_pieces.cuh"

namespace kvcache::internal::attention::latent {

// Weights are kept times this, which leaves room to sum any finite values.
inline constexpr int kWeightExponent = -28;
inline constexpr float kWeightScale = 1.0F / (1 << -kWeightExponent);

// A lane has two of its warp's heads.
__device__ __forceinline__ uint32_t HeadInBlock(uint32_t y) {
  return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * y;
}

class HalfSums {
 public:
  __device__ __forceinline__ explicit HalfSums(uint32_t half) : half_(half) {}

  __device__ __forceinline__ void Add(const float (&kept)[2], uint32_t (&weights)[16],
                                      const Tile& tile) {
    if (__any_sync(cuda::kFullWarp, kept[0] != 1 || kept[1] != 1)) {
#pragma unroll
      for (int i = 0; i < 128; ++i) sums_[i] *= kept[i / 2 % 2];
    }
    const auto rows = cuda::Panels::At(SharedAddress(tile.panels[4 * half_]));
    cuda::Pin(weights);
    cuda::RunWgmma(sums_, [&] {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        cuda::AddWeightedRows(sums_, weights + 4 * i, rows.Rows(i, 0));
        cuda::AddWeightedRows(sums_ + 64, weights + 4 * i, rows.Rows(i, 2));
      }
    });
  }

  // To the output if the segment is a whole token, and otherwise as a partial.
  __device__ __forceinline__ void Write(const LatentRound& round, const TokenSegment& segment,
                                        const Denominator (&denominators)[2]) const {
    Target targets[2];
    if (segment.whole) {
#pragma unroll
      for (int y = 0; y < 2; ++y) targets[y] = ResultOf(round, segment.token, y, denominators[y]);
    } else {
#pragma unroll
      for (int y = 0; y < 2; ++y)
        targets[y] = PartialOf(round, segment.first_step == 0, y, denominators[y]);
    }
    const DType dtype = segment.whole ? round.job.out.rows.dtype : DType::kFp16;
    if (dtype == DType::kBf16) {
      StorePieces<DType::kBf16>(targets);
    } else if (dtype == DType::kFp16) {
      StorePieces<DType::kFp16>(targets);
    } else {
      StorePieces<DType::kFp32>(targets);
    }
  }

 private:
  // Where one of the lane's heads goes, and what its sums are multiplied by.
  struct Target {
    char* row = nullptr;  // Null for a head past the last.
    float factor = 0;
  };

  // It also writes the LSE.
  __device__ __forceinline__ Target ResultOf(const LatentRound& round, uint32_t token, int y,
                                             Denominator own) const {
    const AttentionOutput& out = round.job.out;
    const RowId id{0, round.first_token + token, blockIdx.y * kBlockHeads + HeadInBlock(y)};
    if (id.head >= round.job.queries.heads) return {};
    const Denominator sink[1] = {SinkOf(round.job.sinks, id.head)};
    const Denominator total = Joined(own, sink);
    if (ColumnOf(0) == 0 && out.lse.data != nullptr) codec::Store(out.lse.At(id), LogOf(total));
    const float share = Exp2(own.reference - total.reference);
    return {out.rows.rows.At(id), own.sum == 0 ? 0 : __fdividef(share, total.sum * kWeightScale)};
  }

  // The greatest value comes near the top of fp16. It also writes the PartialHalf.
  __device__ __forceinline__ Target PartialOf(const LatentRound& round, bool starts_token, int y,
                                              Denominator own) const {
    float greatest = 0x1p-100F;
#pragma unroll
    for (int i = 0; i < 64; ++i)
      greatest = fmaxf(greatest, fabsf(sums_[i / 2 * 4 + 2 * y + i % 2]));
    const float unit = QuadMax(greatest) * 0x1p-15F;
    const uint32_t head = HeadInBlock(y);
    if (blockIdx.y * kBlockHeads + head >= round.job.queries.heads) return {};
    const uint32_t partial = round.PartialOf(blockIdx.x, blockIdx.y, starts_token);
    if (threadIdx.x % 4 == 0) {
      const float scale = own.sum == 0 ? 0 : __fdividef(unit, own.sum * kWeightScale);
      codec::Store(&round.workspace->halves[partial][head][half_],
                   float4{own.reference, own.sum, scale, 0});
    }
    return {reinterpret_cast<char*>(round.workspace->means[partial][head]), __fdividef(1, unit)};
  }

  __device__ __forceinline__ uint32_t ColumnOf(int run) const {
    return half_ * kHalfDim + 32 * run + threadIdx.x % 4 * 8;
  }

  // The lane's piece of each run. They saturate at the range of 16 bits.
  template <DType kType>
  __device__ __forceinline__ void StorePieces(const Target (&targets)[2]) const {
#pragma unroll
    for (int piece = 0; piece < 16; ++piece) {
      const int y = piece / 8;
      const int run = piece % 8;
      const auto value = [&](int i) {
        return sums_[4 * (i % 4 * 8 + run) + 2 * y + i / 4] * targets[y].factor;
      };
      codec::Words<2 * SizeOf(kType)> words;
#pragma unroll
      for (int i = 0; i < 2 * SizeOf(kType); ++i) {
        if constexpr (kType == DType::kFp32) {
          words.word[i] = codec::BitsOf(value(i));
        } else if constexpr (kType == DType::kBf16) {
          asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;"
              : "=r"(words.word[i])
              : "f"(value(2 * i + 1)), "f"(value(2 * i)));
        } else {
          asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;"
              : "=r"(words.word[i])
              : "f"(value(2 * i + 1)), "f"(value(2 * i)));
        }
      }
      char* address = targets[y].row + SizeOf(kType) * ColumnOf(run);
      if (targets[y].row != nullptr) codec::Store(address, words);
    }
  }

  uint32_t half_;
  float sums_[128] = {};
};

}  // namespace kvcache::internal::attention::latent
