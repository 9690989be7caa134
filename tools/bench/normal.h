#pragma once

#include "kvcache/quant/tensor.h"

namespace kvcache::tools {

// Enqueues on the default stream, and returns a cudaError_t.
int FillNormal(void* data, DType dtype, int64_t count, uint64_t seed);

}  // namespace kvcache::tools
