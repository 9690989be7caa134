#pragma once

// Kernels of the tests' own. They run on the default stream unless given one.

#include "kvcache/device/page_view.h"

namespace kvcache::test {

// As a user's attention kernel would, reads slots -1 to pages.slots in place, all heads, into
// `out`.
void ReadInPlace(Format format, PageView pages, int heads, int dim, float static_scale, float* out);

// Lets the next kernel start at once, waits, and only then copies.
void CopyLate(void* to, const void* from, int bytes, Stream stream);

// Launches with PDL and never waits, as FlashMLA's dense decode does. It adds to `stale` how many
// of `count` words, `stride` words apart, are not yet `expected`.
void CountStale(const void* words, int count, int64_t stride, uint32_t expected, int* stale,
                Stream stream);

// Takes as long as CopyLate, but lets nothing start early.
void Spin(Stream stream);

// The bf16 bits of a @ b.T, summed in float64 and rounded once.
void MultiplyInFloat64(const float* a, const float* b, int m, int n, int k, uint16_t* out);

}  // namespace kvcache::test
