#pragma once

#include "dense/locator.h"
#include "rows/jobs.h"

namespace kvcache::internal {

// The values in one 16-byte load of codes.
inline constexpr uint32_t kRunValues = 32;

// Keeps the rows of one block within 32-bit offsets.
inline constexpr int64_t kMaxRowStride = int64_t{1} << 23;

struct MatmulOperand {
  DenseLocator locator;
  uint32_t rows = 0;

  KVCACHE_HD codec::RowAddress Row(uint32_t row) const { return locator.Address(0, {0, row, 0}); }

  KVCACHE_HD float RowScale(uint32_t row) const {
    const StridedRows& scales = locator.planes[PlaneKind::kRowScales];
    return scales.data != nullptr ? codec::Load<float>(scales.At({0, row, 0})) : 1;
  }
};

struct MatmulJob {
  MatmulOperand a;
  MatmulOperand b;
  uint32_t k = 0;
  ValueRows out;
  StaticScale alpha;
};

// sum * factor. For a 16-bit result it is rounded to odd, so that the two roundings act as one.
KVCACHE_HD float ScaleSum(float sum, float factor, DType dtype) {
  const float product = sum * factor;
  const float rest = fmaf(sum, factor, -product);
  uint32_t bits = codec::BitsOf(product);
  if (dtype != DType::kFp32 && rest != 0 && codec::IsFinite(rest)) {
    bits = (bits - ((bits ^ codec::BitsOf(rest)) >> 31)) | 1;
  }
  return codec::FloatOf(bits);
}

// Returns a cudaError_t.
int LaunchMatmul(const MatmulJob& job, Stream stream);

}  // namespace kvcache::internal
