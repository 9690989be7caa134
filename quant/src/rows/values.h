#pragma once

// Moves runs of bf16, fp16 or fp32 values between memory and floats. The dtype is chosen at run
// time: the branch is uniform, and it spares three copies of every kernel.

#include "kvcache/codec/floats.h"
#include "rows/grid.h"

namespace kvcache::internal {

// Unquantized rows.
struct ValueRows {
  StridedRows rows;
  int64_t value_stride = 0;  // In bytes.
  DType dtype = DType::kFp32;
  bool vectorized = false;  // Rows are contiguous and 16-byte aligned.
};

template <DType kType, int kCount, bool kKeepNan>
KVCACHE_HD void LoadVector(const char* address, float* values) {
  const auto words = codec::Load<codec::Words<kCount * SizeOf(kType) / 4>>(address);
  codec::Unpack<kType, kCount, kKeepNan>(words.word, values);
}

// Loads values [first, first + kCount) of an array that is aligned for it.
template <int kCount, bool kKeepNan = false>
KVCACHE_HD void LoadVector(const char* array, uint32_t first, DType dtype, float* values) {
  if (dtype == DType::kBf16) {
    LoadVector<DType::kBf16, kCount, kKeepNan>(array + 2 * first, values);
  } else if (dtype == DType::kFp16) {
    LoadVector<DType::kFp16, kCount, kKeepNan>(array + 2 * first, values);
  } else {
    LoadVector<DType::kFp32, kCount, kKeepNan>(array + 4 * first, values);
  }
}

template <DType kType, int kCount, bool kKeepNan>
KVCACHE_HD void StoreVector(char* address, const float* values) {
  codec::Words<kCount * SizeOf(kType) / 4> words;
  codec::Pack<kType, kCount, kKeepNan>(values, words.word);
  codec::Store(address, words);
}

KVCACHE_HD float LoadValue(const char* address, DType dtype) {
  if (dtype == DType::kFp32) return codec::Load<float>(address);
  const uint32_t half = codec::Load<uint16_t>(address);
  return dtype == DType::kBf16 ? codec::FromBf16(half) : codec::FromFp16(half);
}

KVCACHE_HD void StoreValue(char* address, DType dtype, float value) {
  if (dtype == DType::kFp32) {
    codec::Store(address, value);
  } else {
    const uint32_t half = dtype == DType::kBf16 ? codec::ToBf16(value) : codec::ToFp16(value);
    codec::Store(address, static_cast<uint16_t>(half));
  }
}

// Without kAnyStride the rows must be vectorized.
template <int kCount, bool kAnyStride, bool kKeepNan>
KVCACHE_HD void LoadValues(const ValueRows& source, const char* row, uint32_t column,
                           float* values) {
  if (!kAnyStride || source.vectorized) {
    LoadVector<kCount, kKeepNan>(row, column, source.dtype, values);
  } else {
    KVCACHE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] = LoadValue(row + (column + i) * source.value_stride, source.dtype);
    }
  }
}

template <int kCount, bool kAnyStride, bool kKeepNan>
KVCACHE_HD void StoreValues(const ValueRows& target, char* row, uint32_t column,
                            const float* values) {
  if (kAnyStride && !target.vectorized) {
    KVCACHE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      StoreValue(row + (column + i) * target.value_stride, target.dtype, values[i]);
    }
  } else if (target.dtype == DType::kBf16) {
    StoreVector<DType::kBf16, kCount, kKeepNan>(row + 2 * column, values);
  } else if (target.dtype == DType::kFp16) {
    StoreVector<DType::kFp16, kCount, kKeepNan>(row + 2 * column, values);
  } else {
    StoreVector<DType::kFp32, kCount, kKeepNan>(row + 4 * column, values);
  }
}

}  // namespace kvcache::internal
