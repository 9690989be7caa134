#pragma once

#include "kvcache/quant/dense.h"

namespace kvcache {

// out = alpha * a @ b.T, for a of [m, k] and b of [n, k] in nvfp4 or nvfp4_static, each with linear
// or tiled block scales. k is a multiple of 32, and `out` is [m, n] in bf16, fp16 or fp32.
//
// Row scales are applied; fold static scales into `alpha`, which is a number, a float32 tensor of
// one value, or nothing for 1. Products are exact and are summed in fp32 on tensor cores.
KVCACHE_API absl::Status Matmul(const Quantized& a, const Quantized& b, const TensorView& out,
                                const Launch& launch = {}, const Scale& alpha = {});

}  // namespace kvcache
