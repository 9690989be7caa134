#pragma once

// From a token to its sequence, on the device.

#include "attention/job.h"

namespace kvcache::internal::attention {

// By the whole block. With a bad offset no query has a sequence.
__device__ __forceinline__ bool OffsetsAreUsable(const QueryJob& queries, bool report) {
  bool bad = false;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < queries.sequences; i += blockDim.x) {
    const int64_t first = queries.Offset(i);
    const int64_t end = queries.Offset(i + 1);
    if ((first >= 0) & (first <= end) & (end <= queries.tokens)) continue;
    bad = true;
    if (report) queries.faults.BadIndex(first < 0 ? first : end);
  }
  return __syncthreads_or(bad) == 0;
}

// The token is some sequence's.
__device__ __forceinline__ uint32_t SearchOffsets(const QueryJob& queries, uint32_t token) {
  uint32_t low = 0;
  for (uint32_t high = queries.sequences; high - low > 1;) {
    const uint32_t middle = (low + high) / 2;
    (queries.Offset(middle) <= token ? low : high) = middle;
  }
  return low;
}

// By the whole block, each thread for a token of its choice. Padding gets a sequence with none.
__device__ __forceinline__ SequenceQueries SequenceOf(const QueryJob& queries, uint32_t token,
                                                      bool report) {
  if (queries.offsets.data == nullptr) {
    if (token >= queries.tokens) return {};
    return queries.QueriesOf(token / queries.tokens_each);
  }
  if (queries.sequences == 0) return {};
  // A search is a chain of loads, so it first guesses that all have equal shares.
  const SequenceQueries guess =
      queries.QueriesOf(min(token / max(queries.tokens_each, 1U), queries.sequences - 1));
  if (!OffsetsAreUsable(queries, report) || token >= queries.tokens) return {};
  if (token >= guess.first && token < guess.end) return guess;
  if (token < queries.Offset(0) || token >= queries.Offset(queries.sequences)) return {};
  return queries.QueriesOf(SearchOffsets(queries, token));
}

}  // namespace kvcache::internal::attention
