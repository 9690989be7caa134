#pragma once

// E2M1: the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with the sign in bit 3. A word holds eight
// codes, the first in its low nibble. A zero keeps its sign, as Blackwell's conversion does.

#include "kvcache/codec/floats.h"
#include "kvcache/codec/traits.h"

namespace kvcache::codec {

inline constexpr float kE2m1Max = 6;

// What a codec knows of the multiplier that it encodes with. The more, the fewer instructions.
enum class Multiplier : uint8_t {
  kFitted,    // A power of two that takes no value past 6. Only this allows other ties than kEven.
  kModerate,  // 0, or at least 2^-120.
  kAny,
};

#if defined(__CUDACC__)

// The code of a magnitude v up to 8 is the least of 2v, v + 2 and v/10 + 6, rounded. Each line is
// one FMA onto a base just under 1.0, which leaves the code in the low bits, rounded once.
//  - A slope one ulp short sends ties toward zero and moves nothing else. The third line's only
//    tie, at 5, goes down under ties-to-even too.
//  - For ties away from zero, v first moves up one ulp. That needs an exact product.
//  - Counted in eighths, v gets its cap from the multiplication's free clamp at 1.
template <Multiplier kKind>
__device__ __forceinline__ uint32_t ToE2m1x8ByFma(const float* x, float multiplier, Ties ties) {
  constexpr uint32_t kBase = 0x3F7FFFF8;
  constexpr float kUnit = kKind == Multiplier::kModerate ? 0x1p-21F : 0x1p-24F;
  constexpr float kShortTenth = 0x1.999998p-4F;
  const float step = ties == Ties::kEven ? kUnit : (1 - 0x1p-24F) * kUnit;
  const float nudge = FloatOf(ties == Ties::kAwayFromZero ? 1 : 0);
  uint32_t magnitudes = 0;
  uint32_t signs = 0;
  KVCACHE_UNROLL
  for (int i = 7; i >= 0; --i) {
    const float size = fabsf(x[i]);
    const float v = kKind == Multiplier::kFitted ? __fmaf_ru(size, multiplier, nudge)
                    : kKind == Multiplier::kModerate
                        ? __saturatef(__fmul_rn(size, multiplier * 0.125F))
                        : fminf(__fmul_rn(size, multiplier), 8);
    const int low = __float_as_int(__fmaf_rn(v, 2 * step, FloatOf(kBase)));
    const int middle = __float_as_int(__fmaf_rn(v, step, FloatOf(kBase + 2)));
    const int high = __float_as_int(__fmaf_rn(v, kShortTenth * kUnit, FloatOf(kBase + 6)));
    magnitudes = magnitudes * 16 + static_cast<uint32_t>(min(min(low, middle), high));
    signs = __funnelshift_l(BitsOf(x[i]), signs, 4);
  }
  return (magnitudes - kBase * 0x11111111U) | (signs & 0x88888888);
}

// The E2M1 magnitude nearest to v, which is not negative, with ties to even. The ulp of the number
// that v is taken from is E2M1's step there.
__device__ __forceinline__ float RoundToE2m1(float v) {
  const float capped = fminf(v, kE2m1Max);
  const float floored = fmaxf(capped, 1.5F);
  return __fmaf_rn(floored, 0x1p22F, -__fmaf_rn(floored, 0x1p22F, -capped));
}

// The nibbles of `codes` as four fp16 pairs, scaled by 2^-14. Pair i holds codes i and i + 4.
__device__ __forceinline__ Words<4> E2m1x8ToFp16(uint32_t codes) {
  const uint32_t even = ((codes << 1) & 0x0E0E0E0E) | ((codes << 4) & 0x80808080);
  const uint32_t odd = ((codes >> 3) & 0x0E0E0E0E) | (codes & 0x80808080);
  return {{__byte_perm(even, 0, 0x2404), __byte_perm(odd, 0, 0x2404), even & 0xFF00FF00,
           odd & 0xFF00FF00}};
}

#endif

// Encodes x[0..8) * multiplier.
template <Multiplier kKind>
KVCACHE_HD uint32_t ToE2m1x8(const float* x, float multiplier, Ties ties) {
#if defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL) || \
    __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
  if (ties == Ties::kEven) {
    uint32_t word = 0;
    asm("{ .reg .b8 a, b, c, d;\n"
        "cvt.rn.satfinite.e2m1x2.f32 a, %2, %1;\n"
        "cvt.rn.satfinite.e2m1x2.f32 b, %4, %3;\n"
        "cvt.rn.satfinite.e2m1x2.f32 c, %6, %5;\n"
        "cvt.rn.satfinite.e2m1x2.f32 d, %8, %7;\n"
        "mov.b32 %0, {a, b, c, d}; }"
        : "=r"(word)
        : "f"(x[0] * multiplier), "f"(x[1] * multiplier), "f"(x[2] * multiplier),
          "f"(x[3] * multiplier), "f"(x[4] * multiplier), "f"(x[5] * multiplier),
          "f"(x[6] * multiplier), "f"(x[7] * multiplier));
    return word;
  }
#endif
#if defined(__CUDA_ARCH__)
  return ToE2m1x8ByFma<kKind>(x, multiplier, ties);
#else
  // One more than a magnitude's bits passes an edge that the magnitude only meets.
  const uint32_t to_odd = ties == Ties::kAwayFromZero ? 1 : 0;
  const uint32_t to_even = ties == Ties::kTowardZero ? 0 : 1;
  uint32_t word = 0;
  for (int i = 0; i < 8; ++i) {
    const uint32_t bits = BitsOf(fabsf(x[i]) * multiplier);
    const auto passes = [bits](float edge, uint32_t tie) -> uint32_t {
      return (BitsOf(edge) - (bits + tie)) >> 31;
    };
    const uint32_t code = passes(0.25F, to_odd) + passes(0.75F, to_even) + passes(1.25F, to_odd) +
                          passes(1.75F, to_even) + passes(2.5F, to_odd) + passes(3.5F, to_even) +
                          passes(5, to_odd);
    word |= (code | ((BitsOf(x[i]) >> 28) & 8)) << (4 * i);
  }
  return word;
#endif
}

KVCACHE_HD void FromE2m1x8(uint32_t codes, float* out) {
#if defined(__CUDA_ARCH__)
  // A table in constant memory would serialise the warp.
  constexpr uint32_t kTwoToThe14 = 0x74007400;
  const Words<4> pairs = E2m1x8ToFp16(codes);
  KVCACHE_UNROLL
  for (int i = 0; i < 4; ++i) {
    float pair[2];
    UnpackPair<DType::kFp16, false>(MultiplyFp16x2(pairs.word[i], kTwoToThe14), pair);
    out[i] = pair[0];
    out[i + 4] = pair[1];
  }
#else
  static constexpr float kValues[16] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                        -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
  for (int i = 0; i < 8; ++i) out[i] = kValues[(codes >> (4 * i)) & 0xF];
#endif
}

}  // namespace kvcache::codec
