#pragma once

// Conversions between fp32 and bf16, fp16, E4M3 and E8M0. All round to nearest even.

#include <cmath>
#include <cstdint>

#include "kvcache/codec/bits.h"
#include "kvcache/quant/tensor.h"

#if defined(__CUDACC__)
#include <cuda_fp16.h>
#endif

namespace kvcache::codec {

inline constexpr uint32_t kSignBit = 0x80000000;
inline constexpr uint32_t kInfinityBits = 0x7F800000;
inline constexpr float kE4m3Max = 448;

KVCACHE_HD bool IsFinite(float value) { return fabsf(value) < FloatOf(kInfinityBits); }

// The larger magnitude, or NaN if either is one: one maximum also finds non-finite input.
KVCACHE_HD float MaxMagnitude(float a, float b) {
#if defined(__CUDA_ARCH__)
  float larger = 0;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(a)), "f"(fabsf(b)));
  return larger;
#else
  const uint32_t first = BitsOf(a) & ~kSignBit;
  const uint32_t second = BitsOf(b) & ~kSignBit;
  return FloatOf(first > second ? first : second);
#endif
}

template <int kCount>
KVCACHE_HD float MaxMagnitude(const float* values) {
  if constexpr (kCount == 2) {
    return MaxMagnitude(values[0], values[1]);
  } else {
    return MaxMagnitude(MaxMagnitude<kCount / 2>(values),
                        MaxMagnitude<kCount / 2>(values + kCount / 2));
  }
}

// The next four keep a NaN's sign and payload, which the hardware conversions do not.

KVCACHE_HD float FromBf16(uint32_t half) { return FloatOf(half << 16); }

KVCACHE_HD uint32_t ToBf16(float value) {
  const uint32_t bits = BitsOf(value);
  const uint32_t top = bits >> 16;
  if ((bits & ~kSignBit) > kInfinityBits) return (top & 0x7F) != 0 ? top : top | 0x40;
  return (bits + 0x7FFF + (top & 1)) >> 16;
}

KVCACHE_HD float FromFp16(uint32_t half) {
  const uint32_t magnitude = half & 0x7FFF;
  uint32_t bits = (magnitude << 13) + (112U << 23);
  if (magnitude >= 0x7C00) bits |= kInfinityBits;
  if (magnitude < 0x400) bits = BitsOf(static_cast<float>(magnitude) * 0x1p-24F);
  return FloatOf(bits | ((half & 0x8000) << 16));
}

KVCACHE_HD uint32_t ToFp16(float value) {
  const uint32_t bits = BitsOf(value) & ~kSignBit;
  uint32_t half = ((bits + 0xFFF + ((bits >> 13) & 1)) >> 13) - (112U << 10);
  if (bits < (113U << 23)) half = BitsOf(fabsf(value) + 0.5F) & 0x7FF;
  if (bits >= (143U << 23)) half = 0x7C00;
  if (bits > kInfinityBits) {
    const uint32_t payload = (bits >> 13) & 0x3FF;
    half |= payload != 0 ? payload : 0x200;
  }
  return half | ((BitsOf(value) >> 16) & 0x8000);
}

// Two 16-bit floats in a word, the first in the low half. Without kKeepNan the GPU may change a
// NaN's bits, and is faster.
template <DType kType, bool kKeepNan>
KVCACHE_HD void UnpackPair(uint32_t pair, float* values) {
  if constexpr (kType == DType::kBf16) {
    values[0] = FromBf16(pair);
    values[1] = FloatOf(pair & 0xFFFF0000);
#if defined(__CUDA_ARCH__)
  } else if constexpr (!kKeepNan) {
    values[0] = __half2float(__ushort_as_half(static_cast<uint16_t>(pair)));
    values[1] = __half2float(__ushort_as_half(static_cast<uint16_t>(pair >> 16)));
#endif
  } else {
    values[0] = FromFp16(pair & 0xFFFF);
    values[1] = FromFp16(pair >> 16);
  }
}

template <DType kType, bool kKeepNan>
KVCACHE_HD uint32_t PackPair(const float* values) {
#if defined(__CUDA_ARCH__)
  if (!kKeepNan || IsFinite(MaxMagnitude<2>(values))) {
    uint32_t pair = 0;
    if constexpr (kType == DType::kBf16) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values[1]), "f"(values[0]));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values[1]), "f"(values[0]));
    }
    return pair;
  }
#endif
  if constexpr (kType == DType::kBf16) {
    return ToBf16(values[0]) | (ToBf16(values[1]) << 16);
  } else {
    return ToFp16(values[0]) | (ToFp16(values[1]) << 16);
  }
}

// kCount values of a bf16, fp16 or fp32 array, to and from the words that hold them.
template <DType kType, int kCount, bool kKeepNan>
KVCACHE_HD void Unpack(const uint32_t* words, float* values) {
  KVCACHE_UNROLL
  for (int i = 0; i < kCount * SizeOf(kType) / 4; ++i) {
    if constexpr (kType == DType::kFp32) {
      values[i] = FloatOf(words[i]);
    } else {
      UnpackPair<kType, kKeepNan>(words[i], values + 2 * i);
    }
  }
}

template <DType kType, int kCount, bool kKeepNan>
KVCACHE_HD void Pack(const float* values, uint32_t* words) {
  KVCACHE_UNROLL
  for (int i = 0; i < kCount * SizeOf(kType) / 4; ++i) {
    if constexpr (kType == DType::kFp32) {
      words[i] = BitsOf(values[i]);
    } else {
      words[i] = PackPair<kType, kKeepNan>(values + 2 * i);
    }
  }
}

// Saturates at 448. The value is never NaN.
KVCACHE_HD uint32_t ToE4m3(float value) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0F), "f"(value));
  return pair;
#else
  const uint32_t magnitude = BitsOf(value) & ~kSignBit;
  const uint32_t bits = magnitude < BitsOf(kE4m3Max) ? magnitude : BitsOf(kE4m3Max);
  const uint32_t normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120U << 3);
  const uint32_t subnormal = BitsOf(FloatOf(bits) + 0x1p14F) & 0xF;
  const uint32_t is_subnormal = 0U - static_cast<uint32_t>(bits < (121U << 23));
  return (subnormal & is_subnormal) | (normal & ~is_subnormal) | ((BitsOf(value) >> 24) & 0x80);
#endif
}

KVCACHE_HD uint32_t ToE4m3x4(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
  uint32_t word = 0;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
#else
  return ToE4m3(a) | (ToE4m3(b) << 8) | (ToE4m3(c) << 16) | (ToE4m3(d) << 24);
#endif
}

#if defined(__CUDACC__)

__device__ __forceinline__ uint32_t MultiplyFp16x2(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

// The two low bytes of `codes`, as a pair of fp16.
__device__ __forceinline__ uint32_t E4m3x2ToFp16(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  uint32_t pair = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(codes)));
  return pair;
#else
  // Moved into place, the bits are worth 2^-8 of the value. Only NaN's code carries into bit 14.
  constexpr uint32_t kTwoToThe8 = 0x5C005C00;
  const uint32_t spread = __byte_perm(codes, 0, 0x1404);
  const uint32_t magnitudes = (spread & 0x7F007F00) >> 1;
  const uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;
  return MultiplyFp16x2(magnitudes | nans | (spread & 0x80008000), kTwoToThe8);
#endif
}

#endif

// Decodes the two low bytes of `codes`.
KVCACHE_HD void FromE4m3x2(uint32_t codes, float* values) {
#if defined(__CUDA_ARCH__)
  UnpackPair<DType::kFp16, false>(E4m3x2ToFp16(codes), values);
#else
  for (int i = 0; i < 2; ++i) {
    const uint32_t code = codes >> (8 * i);
    const uint32_t magnitude = code & 0x7F;
    uint32_t bits = (magnitude << 20) + (120U << 23);
    if (magnitude < 8) bits = BitsOf(static_cast<float>(magnitude) * 0x1p-9F);
    if (magnitude == 0x7F) bits = ~kSignBit;
    values[i] = FloatOf(bits | ((code & 0x80) << 24));
  }
#endif
}

KVCACHE_HD float FromE4m3(uint32_t code) {
  float values[2];
  FromE4m3x2(code, values);
  return values[0];
}

// The E8M0 byte of the smallest power of two that is at least `value`, or of 2^-127.
KVCACHE_HD uint32_t CeilToE8m0(float value) {
  const uint32_t bits = BitsOf(value);
  return bits <= 0x400000 ? 0 : (bits + 0x7FFFFF) >> 23;
}

KVCACHE_HD float FromE8m0(uint32_t code) { return FloatOf(code == 0 ? 0x400000 : code << 23); }

// `code` is at most 253.
KVCACHE_HD float InverseOfE8m0(uint32_t code) { return FloatOf((254 - code) << 23); }

}  // namespace kvcache::codec
