#pragma once

#include "kvcache/codec/e2m1.h"
#include "kvcache/codec/traits.h"

namespace kvcache::codec {

// E2M1 codes under E8M0 block scales, none smaller than the byte kSmallestScale.
template <int kBlockSize, uint32_t kSmallestScale, Ties kTies>
struct Microscaled {
  static constexpr CodecTraits kTraits{.code_bits = 4,
                                       .block_size = kBlockSize,
                                       .block_scale_dtype = DType::kE8m0,
                                       .microscaled = true};

  KVCACHE_HD static Chunk<4> Encode(const float* x, float block_max, float /*scale*/, Rules rules) {
    const uint32_t needed = CeilToE8m0(block_max / kE2m1Max);
    const uint32_t exponent = needed > kSmallestScale ? needed : kSmallestScale;
    const Ties ties = rules.ties == Ties::kDefault ? kTies : rules.ties;
    Chunk<4> chunk{.block_scale = exponent, .multiplier = InverseOfE8m0(exponent)};
    chunk.codes = {{ToE2m1x8<Multiplier::kFitted>(x, chunk.multiplier, ties),
                    ToE2m1x8<Multiplier::kFitted>(x + 8, chunk.multiplier, ties)}};
    return chunk;
  }

  KVCACHE_HD static void Decode(const Piece<4>& piece, float /*scale*/, float* out) {
    FromE2m1x8(piece.codes.word[0], out);
    const float block_scale = FromE8m0(piece.block_scale);
    KVCACHE_UNROLL
    for (int i = 0; i < kPieceValues; ++i) out[i] *= block_scale;
  }
};

using Mxfp4 = Microscaled<32, 0, Ties::kTowardZero>;
// 2^-33 is the first power of two above 1e-10.
using Kvfp4 = Microscaled<16, 127 - 33, Ties::kAwayFromZero>;

}  // namespace kvcache::codec
