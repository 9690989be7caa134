#pragma once

// A softmax-weighted sum of one channel. Items are pooled eight at a time and the segments merged
// in order, whichever threads do the work, so that every launch shape rounds alike.

#include <cfloat>

#include "kvcache/codec/floats.h"

namespace kvcache::internal {

inline constexpr int kSegmentItems = 8;

struct Pooled {
  float max;
  float weight;
  float sum;

  KVCACHE_HD static float Exp(float x) {
#if defined(__CUDA_ARCH__)
    float power = 0;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504F));
    return power;
#else
    return expf(x);
#endif
  }

  KVCACHE_HD static float MultiplyAdd(float a, float b, float c) {
#if defined(__CUDA_ARCH__)
    return __fmaf_rn(a, b, c);
#else
    return a * b + c;
#endif
  }

  // Item i is at [i * kStride]. One that is absent has a gate of -infinity.
  template <int kStride>
  KVCACHE_HD static Pooled Of(const float* values, const float* gates) {
    // A finite maximum keeps gates of -infinity from making NaN.
    Pooled pooled{-FLT_MAX, 0, 0};
    KVCACHE_UNROLL
    for (int i = 0; i < kSegmentItems; ++i) pooled.max = fmaxf(pooled.max, gates[i * kStride]);
    KVCACHE_UNROLL
    for (int i = 0; i < kSegmentItems; ++i) {
      const float weight = Exp(gates[i * kStride] - pooled.max);
      pooled.weight += weight;
      pooled.sum = MultiplyAdd(weight, values[i * kStride], pooled.sum);
    }
    return pooled;
  }

  KVCACHE_HD Pooled MergedWith(const Pooled& next) const {
    const float larger = fmaxf(max, next.max);
    const float mine = Exp(max - larger);
    const float theirs = Exp(next.max - larger);
    return {larger, weight * mine + next.weight * theirs, sum * mine + next.sum * theirs};
  }

  // 0 if every gate is -infinity.
  KVCACHE_HD float Mean() const {
#if defined(__CUDA_ARCH__)
    return weight == 0 ? 0 : __fdividef(sum, weight);
#else
    return weight == 0 ? 0 : sum / weight;
#endif
  }
};

}  // namespace kvcache::internal
