#pragma once

#include "kvcache/codec/floats.h"
#include "kvcache/codec/traits.h"

namespace kvcache::codec {

// bf16, fp16 or fp32 with no scale. It takes non-finite values too.
template <DType kType>
struct Plain {
  static constexpr int kBits = 8 * SizeOf(kType);
  static constexpr CodecTraits kTraits{.code_dtype = kType, .code_bits = kBits};

  KVCACHE_HD static Chunk<kBits> Encode(const float* x, float /*block_max*/, float /*scale*/,
                                        Rules /*rules*/) {
    Chunk<kBits> chunk;
    Pack<kType, kChunkValues, true>(x, chunk.codes.word);
    return chunk;
  }

  KVCACHE_HD static void Decode(const Piece<kBits>& piece, float /*scale*/, float* out) {
    Unpack<kType, kPieceValues, true>(piece.codes.word, out);
  }
};

using Bf16 = Plain<DType::kBf16>;
using Fp16 = Plain<DType::kFp16>;
using Fp32 = Plain<DType::kFp32>;

}  // namespace kvcache::codec
