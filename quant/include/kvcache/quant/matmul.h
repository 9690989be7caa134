#pragma once

/// @file
/// Matrix multiplication of two NVFP4 tensors, with no dequantized copy of either.

#include "kvcache/quant/dense.h"

namespace kvcache {

/// Computes `out = alpha * a @ b.T`. It enqueues on `launch.stream`, on the device of `out`.
///
/// `a` stands for `[m, k]` and `b` for `[n, k]`, with `k` a multiple of 32. Each is `nvfp4` or
/// `nvfp4_static`, with linear or tiled block scales. On a GPU, rows of codes are aligned to 16
/// bytes and rows of block scales to 2. `out` is `[m, n]` in bf16, fp16 or fp32. Anything else
/// fails with `kInvalidArgument`.
///
/// The row scales of `nvfp4` are applied, but the caller must fold any static scales into `alpha`.
/// `alpha` is a number, a float32 tensor of one value, or empty for 1. Products are exact, and a
/// GPU sums them in fp32 on tensor cores.
KVCACHE_API absl::Status Matmul(const Quantized& a, const Quantized& b, const TensorView& out,
                                const Launch& launch = {}, const Scale& alpha = {});

}  // namespace kvcache
