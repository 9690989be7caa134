#pragma once

// Two bits that say in which quarter of its E2M1 code's rounding interval a magnitude fell. The
// intervals' edges are 0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5 and 7. Every quarter's edge is a
// whole number of sixteenths under 128, so four values are handled at once, a byte each.

#include "kvcache/codec/floats.h"

namespace kvcache::codec {

// In sixteenths, a byte for each code: where its interval starts, and how wide a quarter is.
inline constexpr uint64_t kIntervalStarts = 0x5038281C140C0400;
inline constexpr uint64_t kQuarterWidths = 0x0806040302020201;

// The 16 refinement bits of x[0..8) * multiplier, whose codes are `codes`.
KVCACHE_HD uint32_t Refine(const float* x, float multiplier, uint32_t codes) {
  constexpr uint32_t kTopBits = 0x80808080;
  uint32_t result = 0;
  KVCACHE_UNROLL
  for (int half = 0; half < 2; ++half) {
    uint32_t sixteenths = 0;
    KVCACHE_UNROLL
    for (int i = 3; i >= 0; --i) {
      const float product = fabsf(x[4 * half + i]) * multiplier;
      const float v = product < 7 ? product : 7;
#if defined(__CUDA_ARCH__)
      sixteenths = __byte_perm(BitsOf(__fmaf_rz(v, 16, 0x1p23F)), sixteenths, 0x6540);
#else
      sixteenths = (sixteenths << 8) | static_cast<uint32_t>(v * 16);
#endif
    }
    // A byte keeps its top bit through a subtraction only if it was at least as large.
    const uint32_t selector = (codes >> (16 * half)) & 0x7777;
    const uint32_t width = LookUpBytes(kQuarterWidths, selector);
    const uint32_t first = (sixteenths | kTopBits) - LookUpBytes(kIntervalStarts, selector) - width;
    const uint32_t second = first - width;
    const uint32_t third = second - width;
    const uint32_t quarters =
        ((second & kTopBits) >> 6) | (((first ^ second ^ third) & kTopBits) >> 7);
    result |= ((quarters * 0x01041040) >> 24) << (8 * half);
  }
  return result;
}

// The centres of the quarters that `codes` and the low 16 bits of `refinement` name.
KVCACHE_HD void FromRefined(uint32_t codes, uint32_t refinement, float* out) {
  KVCACHE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const uint32_t bits = (refinement >> (8 * half)) & 0xFF;
    const uint32_t nibbles = (bits | (bits << 12)) & 0x000F000F;
    const uint32_t quarters = nibbles | (nibbles << 6);
    const uint32_t selector = (codes >> (16 * half)) & 0x7777;
    const uint32_t width = LookUpBytes(kQuarterWidths, selector);
    const uint32_t thirty_seconds = LookUpBytes(2 * kIntervalStarts + kQuarterWidths, selector) +
                                    2 * (width & ((quarters & 0x01010101) * 0xFF)) +
                                    4 * (width & (((quarters >> 1) & 0x01010101) * 0xFF));
    KVCACHE_UNROLL
    for (int i = 0; i < 4; ++i) {
      // The last place of a float just above 2^18 is worth 1/32.
      const uint32_t biased =
          LookUpBytes((uint64_t{BitsOf(0x1p18F)} << 32) | thirty_seconds, 0x7650 + i);
      const uint32_t sign = (codes << (28 - 4 * (4 * half + i))) & kSignBit;
      out[4 * half + i] = FloatOf(BitsOf(FloatOf(biased) - 0x1p18F) | sign);
    }
  }
}

}  // namespace kvcache::codec
