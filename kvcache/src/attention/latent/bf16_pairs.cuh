#pragma once

// Decodes pieces of 8 stored values to pairs of bf16, for wgmma. Pair i is values i and i + 4, as
// E2M1's packing makes cheapest. The bits are moved into place, where they are worth a small power
// of two of the value, and one product makes up for that and applies the scale.

#include "kvcache/codec/fragments.h"

namespace kvcache::internal::attention::latent {

using Pairs = codec::Words<4>;

__device__ __forceinline__ uint32_t MultiplyBf16x2(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
  return product;
}

// Both halves are 2^exponent.
__device__ __forceinline__ constexpr uint32_t Bf16Power(int exponent) {
  return (127 + exponent) * 0x00800080U;
}

__device__ __forceinline__ uint32_t ToBf16Pair(float low, float high) {
  const float values[2] = {low, high};
  return codec::PackPair<DType::kBf16, false>(values);
}

__device__ __forceinline__ Pairs Scaled(Pairs pairs, uint32_t factors) {
#pragma unroll
  for (uint32_t& pair : pairs.word) pair = MultiplyBf16x2(pair, factors);
  return pairs;
}

__device__ __forceinline__ Pairs PairsOfBf16(const codec::Words<4>& values) {
  const uint32_t* word = values.word;
  return {{__byte_perm(word[0], word[2], 0x5410), __byte_perm(word[0], word[2], 0x7632),
           __byte_perm(word[1], word[3], 0x5410), __byte_perm(word[1], word[3], 0x7632)}};
}

// Times 2^-126.
__device__ __forceinline__ Pairs PairsOfE2m1(uint32_t codes) {
  // The products put one copy of a code's sign in bit 15, and one of the rest in bits 6 to 8.
  constexpr uint32_t kBits = 0x81C081C0;
  const uint32_t later = codes >> 8;
  return {{((codes & 0x000F000F) * 0x1040) & kBits, ((codes & 0x00F000F0) * 0x104) & kBits,
           ((later & 0x000F000F) * 0x1040) & kBits, ((later & 0x00F000F0) * 0x104) & kBits}};
}

// Exact, but that NaN's code, which no store writes, reads as 480.
__device__ __forceinline__ Pairs PairsOfE4m3(uint32_t low, uint32_t high) {
  Pairs pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t extended = 0;  // Two codes, each with its sign through the rest of its half.
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(extended)
        : "r"(low), "r"(high), "r"(0xC480 + 0x1111 * i));
    pairs.word[i] = (extended * 16) & 0x87F087F0;
  }
  return Scaled(pairs, Bf16Power(120));
}

// Times 2^-116 and `factors`. Bytes 0 and 2 of `quarters` refine each half's codes.
__device__ __forceinline__ Pairs PairsOfRefined(uint32_t codes, uint32_t quarters,
                                                uint32_t factors) {
  Pairs pairs = codec::RefinedMagnitudes(codes, quarters);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // A magnitude has at most 7 bits, so the shift from fp16 loses none.
    pairs.word[i] = MultiplyBf16x2(pairs.word[i] >> 3, factors ^ codec::E2m1Signs(codes, i));
  }
  return pairs;
}

}  // namespace kvcache::internal::attention::latent
