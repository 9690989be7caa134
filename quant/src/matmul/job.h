#pragma once

#include "cuda/launch.h"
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

// kThin is for a few rows of a, where reading b is the whole cost. With more, the tensor cores are.
enum class MatmulKernel : uint8_t { kThin, kWide };

constexpr MatmulKernel ChooseMatmul(uint32_t rows_of_a) {
  return rows_of_a <= 96 ? MatmulKernel::kThin : MatmulKernel::kWide;
}

// Returns a cudaError_t.
int LaunchMatmul(const MatmulJob& job, MatmulKernel kernel, cuda::Queue queue);

}  // namespace kvcache::internal
