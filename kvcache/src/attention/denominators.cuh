#pragma once

// Joins the denominators of a softmax's parts.

#include "attention/schedule.h"

namespace kvcache::internal::attention {

__device__ __forceinline__ float SumAt(Denominator denominator, float reference) {
  return denominator.sum * Exp2(denominator.reference - reference);
}

template <int kCount>
__device__ __forceinline__ Denominator Joined(Denominator first,
                                              const Denominator (&rest)[kCount]) {
  float reference = first.reference;
#pragma unroll
  for (const Denominator& one : rest) reference = fmaxf(reference, one.reference);
  float sum = SumAt(first, reference);
#pragma unroll
  for (const Denominator& one : rest) sum += SumAt(one, reference);
  return {reference, sum};
}

__device__ __forceinline__ Denominator SinkOf(const SinkLogits& sinks, uint32_t head) {
  const float sink = sinks.At(head) * kLog2E;
  if (sink == -INFINITY) return {kNoScore, 0};
  return {Saturate(sink, kLargestScore), 1};
}

// Natural, as an LSE is.
__device__ __forceinline__ float LogOf(Denominator denominator) {
  return (denominator.reference + __log2f(denominator.sum)) * (1 / kLog2E);
}

}  // namespace kvcache::internal::attention
