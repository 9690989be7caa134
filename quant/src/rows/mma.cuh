#pragma once

#include "kvcache/codec/bits.h"
#include "kvcache/quant/tensor.h"

namespace kvcache::cuda {

// sums = a * b + addends: the m16n8k16 tensor-core instruction, with PTX's fragment layout.
template <DType kType>
__device__ __forceinline__ void Mma(float* sums, const codec::Words<4>& a, uint32_t b0, uint32_t b1,
                                    float4 addends) {
#define KVCACHE_MMA(type)                                                                          \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                              \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"          \
               : "=f"(sums[0]), "=f"(sums[1]), "=f"(sums[2]), "=f"(sums[3])                        \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1), \
                 "f"(addends.x), "f"(addends.y), "f"(addends.z), "f"(addends.w))
  if constexpr (kType == DType::kBf16) {
    KVCACHE_MMA("bf16");
  } else {
    KVCACHE_MMA("f16");
  }
#undef KVCACHE_MMA
}

// Four 8 x 8 matrices of 16-bit values in shared memory, each transposed, which makes rows of k
// into B operands. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ __forceinline__ codec::Words<4> LoadTransposed(const void* row) {
  codec::Words<4> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.word[0]), "=r"(words.word[1]), "=r"(words.word[2]), "=r"(words.word[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
  return words;
}

}  // namespace kvcache::cuda
