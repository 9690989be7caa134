#pragma once

// The scoring warpgroup's queries, and its running softmax.

#include "attention/latent/decode.cuh"
#include "attention/latent/sums.cuh"

namespace kvcache::internal::attention::latent {

// For a lane's two heads. Each is scaled by a power of two to under kPreparedQueryBound, so that
// its products are finite. They are compared as they are, and only their differences become scores.
class Softmax {
 public:
  // Each warp writes its own 16 heads to `tile`.
  template <uint32_t kKeyDim>
  __device__ __forceinline__ void LoadQueries(const QueryJob& queries, uint32_t token, Tile& tile) {
    Bf16Decoder<kKeyDim> rows[4] = {};
#pragma unroll
    for (uint32_t pass = 0; pass < 4; ++pass) {
      const uint32_t head = blockIdx.y * kBlockHeads + RowOf(threadIdx.x, pass);
      if (head < queries.heads) rows[pass].Load({}, {queries.rows.rows.At({0, token, head})});
    }
    const float scale = fabsf(queries.softmax_scale) * kLog2E;
    const uint32_t signs = queries.softmax_scale < 0 ? 0x80008000 : 0;
#pragma unroll
    for (uint32_t pass = 0; pass < 4; ++pass) {
      // The power of two may pass bf16's range, so it is two factors.
      static_assert(kPreparedQueryBound == 0x1p-11F);
      const int shift = ExponentAbove(rows[pass].pieces) + 11;
#pragma unroll
      for (uint32_t i = 0; i < kKeyDim / 64; ++i) {
        const Pairs halfway = Scaled(PairsOfBf16(rows[pass].pieces[i]), Bf16Power(-shift / 2));
        tile.StorePiece(RowOf(threadIdx.x, pass), i, threadIdx.x % 8,
                        Scaled(halfway, Bf16Power(shift / 2 - shift) | signs));
      }
      const uint32_t g = threadIdx.x % 32 / 4;
      const int own = __shfl_sync(cuda::kFullWarp, shift, g / 2 * 8);
      const float factor =
          scale * codec::FromE8m0(127 + own / 2) * codec::FromE8m0(127 + own - own / 2);
      // Never 0, which would turn a row's bias into NaN.
      if (g % 2 == pass % 2) factors_[pass / 2] = fminf(fmaxf(factor, FLT_TRUE_MIN), FLT_MAX);
    }
  }

  // From a step's products to its weights, which include the rows' scales, and what is `kept` of
  // the earlier sums.
  __device__ __forceinline__ void Weigh(float (&products)[32], const RowTerms* terms,
                                        float (&kept)[2], uint32_t (&weights)[16]) {
    // A reference moves only when a score is so far above it, so sums are seldom rescaled.
    constexpr float kSlack = 8;
    const auto* own_terms = reinterpret_cast<const float4*>(terms) + threadIdx.x % 4;
    float greatest[4] = {kNoScore, kNoScore, kNoScore, kNoScore};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float4 two = own_terms[i / 4 * 4];
      products[i] = i % 2 == 0 ? fmaf(products[i], two.x, two.y) : fmaf(products[i], two.z, two.w);
      greatest[i % 4] = fmaxf(greatest[i % 4], products[i]);
    }
#pragma unroll
    for (int y = 0; y < 2; ++y) {
      const float highest = QuadMax(fmaxf(greatest[2 * y], greatest[2 * y + 1]));
      const float rise = (highest - references_[y]) * factors_[y];
      const bool moves = rise > kSlack || references_[y] == kNoScore;
      kept[y] = moves ? Exp2(-rise) : 1;
      if (moves) references_[y] = highest;
      sums_[y] *= kept[y];
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const auto odds = [&](float product) {
        return Exp2(fmaf(product - references_[i % 2], factors_[i % 2], kWeightExponent));
      };
      const float first = odds(products[2 * i]);
      const float second = odds(products[2 * i + 1]);
      const float4 two = own_terms[i / 2 * 4];
      sums_[i % 2] += first + second;
      weights[i] = ToBf16Pair(first * two.x, second * two.z);
    }
  }

  // By the whole warp, after the last step.
  __device__ __forceinline__ Denominator DenominatorOf(int y) const {
    if (const float sum = QuadSum(sums_[y]); sum != 0) {
      return {Saturate(references_[y] * factors_[y], kLargestScore), sum * (1 / kWeightScale)};
    }
    return {kNoScore, 0};
  }

 private:
  // Of the least power of two above all the values that a row's 8 lanes have.
  template <int kCount>
  __device__ __forceinline__ static int ExponentAbove(const codec::Words<4> (&pieces)[kCount]) {
    uint32_t greatest = 0;
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(greatest) : "r"(pieces[i / 4].word[i % 4]));
    }
    uint32_t exponent = max(greatest >> 7 & 0xFF, greatest >> 23 & 0xFF);
#pragma unroll
    for (uint32_t distance = 1; distance < 8; distance *= 2) {
      exponent = max(exponent, __shfl_xor_sync(cuda::kFullWarp, exponent, distance));
    }
    return static_cast<int>(exponent) - 126;
  }

  float factors_[2] = {};  // From a product to a score, in units of ln 2.
  float references_[2] = {kNoScore, kNoScore};
  float sums_[2] = {};  // This lane's share, times kWeightScale.
};

}  // namespace kvcache::internal::attention::latent
