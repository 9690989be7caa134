#pragma once

// IEEE division without the compiler's range checks, for divisors that serve many quotients.

namespace kvcache::internal {

// Products of two such numbers, and their reciprocals, are far from overflow and underflow.
__device__ __forceinline__ bool IsModerate(float value) {
  return (value >= 0x1p-30F) & (value <= 0x1p30F);
}

// Within one ulp.
__device__ __forceinline__ float RoughReciprocal(float value) {
  float reciprocal = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
  return reciprocal;
}

// 1 / value, correctly rounded, for a value from 2^-100 to 2^100.
__device__ __forceinline__ float Reciprocal(float value) {
  const float rough = RoughReciprocal(value);
  return __fmaf_rn(rough, __fmaf_rn(-value, rough, 1), rough);
}

// x / divisor in three instructions, by Markstein's correction. It is correctly rounded unless the
// remainder underflows, which takes an x under 2^-100, and a zero keeps its sign. A quotient that
// overflows is NaN.
__device__ __forceinline__ float Divide(float x, float divisor, float reciprocal) {
  const float estimate = x * reciprocal;
  return __fmaf_rn(-__fmaf_rn(estimate, divisor, -x), reciprocal, estimate);
}

__device__ __forceinline__ float Divide(float x, float divisor) {
  return Divide(x, divisor, Reciprocal(divisor));
}

}  // namespace kvcache::internal
