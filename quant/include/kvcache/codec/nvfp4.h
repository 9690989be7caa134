#pragma once

#include "kvcache/codec/e2m1.h"
#include "kvcache/codec/refinement.h"
#include "kvcache/codec/traits.h"

namespace kvcache::codec {

// E2M1 codes, an E4M3 scale for each 16, and an outer scale (1 if the format has none).
template <OuterScale kOuter, bool kRefined>
struct Nvfp4Family {
  static constexpr CodecTraits kTraits{.code_bits = 4,
                                       .outer_scale = kOuter,
                                       .block_size = 16,
                                       .block_scale_dtype = DType::kE4m3,
                                       .refined = kRefined,
                                       .searchable = true};

  KVCACHE_HD static float RowScale(float row_max, Rules rules) {
    // A search needs room to try block scales above the largest block's own.
    const float largest_block_scale = rules.search == ScaleSearch::kNone ? kE4m3Max : 240;
    return fmaxf(row_max, 1e-8F) / (kE2m1Max * largest_block_scale);
  }

  KVCACHE_HD static Chunk<4> Encode(const float* x, float block_max, float scale, Rules rules) {
    uint32_t block_scale = ToE4m3(block_max / (kE2m1Max * scale));
    if (rules.search != ScaleSearch::kNone) {
      block_scale = Search(x, block_max, scale, block_scale, rules.search);
    }
    return EncodeWith(x, block_scale, scale);
  }

  KVCACHE_HD static void Decode(const Piece<4>& piece, float scale, float* out) {
    Unscaled(piece.codes.word[0], piece.refinement, out);
    const float block_scale = FromE4m3(piece.block_scale);
    KVCACHE_UNROLL
    for (int i = 0; i < kPieceValues; ++i) out[i] = (out[i] * block_scale) * scale;
  }

  // What a search minimises: the squared error, in units of the outer scale, where it cannot
  // overflow.
  KVCACHE_HD static float ErrorWith(const float* x, uint32_t block_scale, float scale) {
    float magnitudes[kChunkValues];
    RoundedMagnitudes(x, block_scale, scale, magnitudes);
    const float step = FromE4m3(block_scale);
    const float inverse = 1 / scale;
    float error = 0;
    KVCACHE_UNROLL
    for (int i = 0; i < kChunkValues; ++i) {
      const float difference = Miss(fabsf(x[i]) * inverse, magnitudes[i], step);
      error += difference * difference;
    }
    return error;
  }

 private:
  // A static scale is at most 1e30, but a row's own can be far larger.
  static constexpr Multiplier kMultiplier =
      kOuter == OuterScale::kPerRow ? Multiplier::kAny : Multiplier::kModerate;

  KVCACHE_HD static void Unscaled(uint32_t codes, uint32_t refinement, float* out) {
    if constexpr (kRefined) {
      FromRefined(codes, refinement, out);
    } else {
      FromE2m1x8(codes, out);
    }
  }

  KVCACHE_HD static float MultiplierOf(uint32_t block_scale, float scale) {
    return block_scale != 0 ? 1 / (FromE4m3(block_scale) * scale) : 0;
  }

  KVCACHE_HD static Chunk<4> EncodeWith(const float* x, uint32_t block_scale, float scale) {
    const bool live = block_scale != 0;
    Chunk<4> chunk{.block_scale = block_scale, .multiplier = MultiplierOf(block_scale, scale)};
    KVCACHE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const uint32_t codes = ToE2m1x8<kMultiplier>(x + 8 * i, chunk.multiplier, Ties::kEven);
      chunk.codes.word[i] = live ? codes : 0;
      if constexpr (kRefined) {
        chunk.refinement |= Refine(x + 8 * i, chunk.multiplier, codes) << (16 * i);
      }
    }
    return chunk;
  }

  // The magnitudes that x[0..16) decodes to under a block scale, before any scale is applied.
  KVCACHE_HD static void RoundedMagnitudes(const float* x, uint32_t block_scale, float scale,
                                           float* out) {
#if defined(__CUDA_ARCH__)
    if constexpr (!kRefined) {
      const float multiplier = MultiplierOf(block_scale, scale);
      KVCACHE_UNROLL
      for (int i = 0; i < kChunkValues; ++i) out[i] = RoundToE2m1(fabsf(x[i]) * multiplier);
      return;
    }
#endif
    const Chunk<4> chunk = EncodeWith(x, block_scale, scale);
    Unscaled(chunk.codes.word[0], chunk.refinement, out);
    Unscaled(chunk.codes.word[1], chunk.refinement >> 16, out + 8);
    KVCACHE_UNROLL
    for (int i = 0; i < kChunkValues; ++i) out[i] = fabsf(out[i]);
  }

  // `size` less a decoded magnitude. The product has few bits and is exact, so an FMA may do both.
  KVCACHE_HD static float Miss(float size, float magnitude, float step) {
#if defined(__CUDA_ARCH__)
    return __fmaf_rn(-magnitude, step, size);
#else
    return size - magnitude * step;
#endif
  }

  // The plain scale is tried first and wins ties. The quick search adds the scale that puts the
  // block's maximum at 4, and the thorough one the 12 E4M3 codes on either side.
  KVCACHE_HD static uint32_t Search(const float* x, float block_max, float scale, uint32_t plain,
                                    ScaleSearch search) {
    constexpr uint32_t kLargestCode = 0x7E;
    const bool quick = search == ScaleSearch::kQuick;
    const uint32_t max_at_four = ToE4m3(block_max / (4 * scale));
    uint32_t best = plain;
    float least_error = FloatOf(kInfinityBits);
    for (uint32_t i = 0; i < (quick ? 2 : 25); ++i) {
      uint32_t candidate = i % 2 == 1 ? plain + (i + 1) / 2 : plain - i / 2;
      if (quick && i == 1) candidate = max_at_four;
      if (candidate > kLargestCode) continue;  // Also those that wrapped below zero.
      // The maximum's own term bounds the error from below, which rules out most smaller scales.
      const float clipped =
          Miss(block_max * (1 / scale), kRefined ? 7 : kE2m1Max, FromE4m3(candidate));
      if (clipped > 0 && clipped * clipped >= least_error) continue;
      const float error = ErrorWith(x, candidate, scale);
      if (error < least_error) {
        least_error = error;
        best = candidate;
      }
    }
    return best;
  }
};

using Nvfp4 = Nvfp4Family<OuterScale::kPerRow, false>;
using Nvfp4Static = Nvfp4Family<OuterScale::kStatic, false>;
using Nvfp4Refined = Nvfp4Family<OuterScale::kPerRow, true>;
using Nvfp4Dsv4 = Nvfp4Family<OuterScale::kNone, false>;

// DeepSeek-V4.1 reads as Nvfp4Dsv4 does. Its block scale is never 0, and it divides by it: a
// product with the reciprocal would send some ties the other way.
struct Fp4Dsv41 : Nvfp4Dsv4 {
  static constexpr CodecTraits kTraits{
      .code_bits = 4, .block_size = 16, .block_scale_dtype = DType::kE4m3};

  KVCACHE_HD static Chunk<4> Encode(const float* x, float block_max, float /*scale*/,
                                    Rules /*rules*/) {
    Chunk<4> chunk{.block_scale = ToE4m3(fmaxf(block_max / kE2m1Max, 0x1p-9F))};
    const float divisor = FromE4m3(chunk.block_scale);
    chunk.multiplier = 1 / divisor;
    // The reciprocal to 45 bits, which gives the quotient's code. Both terms are positive, so that
    // a zero keeps its sign.
    const float high = FloatOf(BitsOf(chunk.multiplier) - 1);
    const float low = fmaf(-divisor, high, 1) * high;
    float quotients[kChunkValues];
    KVCACHE_UNROLL
    for (int i = 0; i < kChunkValues; ++i) quotients[i] = fmaf(x[i], high, x[i] * low);
    chunk.codes = {{ToE2m1x8<Multiplier::kModerate>(quotients, 1, Ties::kEven),
                    ToE2m1x8<Multiplier::kModerate>(quotients + 8, 1, Ties::kEven)}};
    return chunk;
  }
};

}  // namespace kvcache::codec
