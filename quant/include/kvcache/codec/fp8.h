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

// DeepSeek-V3.2: a power of two for each 128 values, stored as a float.
struct Fp8Mla {
  static constexpr CodecTraits kTraits{
      .code_dtype = DType::kE4m3, .block_size = 128, .block_scale_dtype = DType::kFp32};

  KVCACHE_HD static Chunk<8> Encode(const float* x, float block_max, float /*scale*/,
                                    Rules /*rules*/) {
    const uint32_t exponent = CeilToE8m0(fmaxf(block_max / kE4m3Max, 1e-4F));
    return Fp8Codes::Multiply(x, InverseOfE8m0(exponent), exponent << 23);
  }

  KVCACHE_HD static void Decode(const Piece<8>& piece, float /*scale*/, float* out) {
    Fp8Codes::Decode(piece, FloatOf(piece.block_scale), out);
  }
};

// DeepSeek-V4: an E8M0 scale for each 64 values.
struct Fp8Dsv4 {
  static constexpr CodecTraits kTraits{
      .code_dtype = DType::kE4m3, .block_size = 64, .block_scale_dtype = DType::kE8m0};

  KVCACHE_HD static Chunk<8> Encode(const float* x, float block_max, float /*scale*/,
                                    Rules /*rules*/) {
    const uint32_t exponent = CeilToE8m0(Fp8Codes::ScaleFor(block_max));
    return Fp8Codes::Multiply(x, InverseOfE8m0(exponent), exponent);
  }

  KVCACHE_HD static void Decode(const Piece<8>& piece, float /*scale*/, float* out) {
    Fp8Codes::Decode(piece, FromE8m0(piece.block_scale), out);
  }
};

}  // namespace kvcache::codec
