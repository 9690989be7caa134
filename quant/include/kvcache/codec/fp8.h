#pragma once

#include "kvcache/codec/floats.h"
#include "kvcache/codec/traits.h"

namespace kvcache::codec {

// E4M3 codes under one scale. The codecs below differ in where the scale comes from.
struct Fp8Codes {
  static constexpr float kSmallestMax = 1e-4F;

  KVCACHE_HD static Chunk<8> Multiply(const float* x, float multiplier, uint32_t block_scale = 0) {
    Chunk<8> chunk{.block_scale = block_scale};
    KVCACHE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float* four = x + 4 * i;
      chunk.codes.word[i] = ToE4m3x4(four[0] * multiplier, four[1] * multiplier,
                                     four[2] * multiplier, four[3] * multiplier);
    }
    return chunk;
  }

  KVCACHE_HD static float ScaleFor(float max) {
    return (max > kSmallestMax ? max : kSmallestMax) / kE4m3Max;
  }

  KVCACHE_HD static Chunk<8> Encode(const float* x, float /*block_max*/, float scale,
                                    Rules /*rules*/) {
    return Multiply(x, 1 / scale);
  }

  KVCACHE_HD static void Decode(const Piece<8>& piece, float scale, float* out) {
    KVCACHE_UNROLL
    for (int i = 0; i < 4; ++i) FromE4m3x2(piece.codes.word[i / 2] >> (16 * (i % 2)), out + 2 * i);
    KVCACHE_UNROLL
    for (int i = 0; i < kPieceValues; ++i) out[i] *= scale;
  }
};

struct Fp8 : Fp8Codes {
  static constexpr CodecTraits kTraits{.code_dtype = DType::kE4m3,
                                       .outer_scale = OuterScale::kPerRow};

  KVCACHE_HD static float RowScale(float row_max, Rules /*rules*/) { return ScaleFor(row_max); }
};

struct Fp8Pow2 : Fp8 {
  KVCACHE_HD static float RowScale(float row_max, Rules /*rules*/) {
    return FromE8m0(CeilToE8m0(ScaleFor(row_max)));
  }
};

struct Fp8Static : Fp8Codes {
  static constexpr CodecTraits kTraits{.code_dtype = DType::kE4m3,
                                       .outer_scale = OuterScale::kStatic};
};

// A power of two for each block, at least 2^kLeastExponent, stored as E8M0 or as a float.
template <int kBlockSize, int kLeastExponent, DType kScaleType>
struct Fp8Blocks {
  static constexpr CodecTraits kTraits{
      .code_dtype = DType::kE4m3, .block_size = kBlockSize, .block_scale_dtype = kScaleType};

  KVCACHE_HD static Chunk<8> Encode(const float* x, float block_max, float /*scale*/,
                                    Rules /*rules*/) {
    // P2(block_max / 448) with no division: 448 is 1.75 * 2^8, and a larger mantissa carries.
    constexpr uint32_t kLeast = 127 + kLeastExponent + 8;
    const uint32_t carried = (BitsOf(block_max) + 0x1FFFFF) >> 23;
    const uint32_t exponent = (carried > kLeast ? carried : kLeast) - 8;
    return Fp8Codes::Multiply(x, InverseOfE8m0(exponent),
                              kScaleType == DType::kFp32 ? exponent << 23 : exponent);
  }

  KVCACHE_HD static void Decode(const Piece<8>& piece, float /*scale*/, float* out) {
    const uint32_t scale = piece.block_scale;
    Fp8Codes::Decode(piece, kScaleType == DType::kFp32 ? FloatOf(scale) : FromE8m0(scale), out);
  }
};

// 2^-13 is the first power of two above 1e-4, and 2^-22 the first above 1e-4 / 448.
using Fp8Mla = Fp8Blocks<128, -13, DType::kFp32>;
using Fp8Dsv4 = Fp8Blocks<64, -22, DType::kE8m0>;
using Fp8Dsv41 = Fp8Blocks<32, -13, DType::kE8m0>;

}  // namespace kvcache::codec
