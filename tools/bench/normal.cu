#include "bench/normal.h"
#include "kvcache/codec/floats.h"

namespace kvcache::tools {
namespace {

// SplitMix64 of the index, then Box and Muller's transform.
__global__ void NormalKernel(void* data, DType dtype, int64_t count, uint64_t seed) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= count) return;
  uint64_t bits = ((seed << 40) + i) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  bits ^= bits >> 31;
  const float radius = sqrtf(-2 * logf(static_cast<float>((bits >> 40) + 1) * 0x1p-24F));
  const float value = radius * cospif(static_cast<float>(bits & 0xFFFFFF) * 0x1p-23F);
  if (dtype == DType::kFp32) {
    static_cast<float*>(data)[i] = value;
  } else {
    static_cast<uint16_t*>(data)[i] = codec::ToBf16(value);
  }
}

}  // namespace

int FillNormal(void* data, DType dtype, int64_t count, uint64_t seed) {
  NormalKernel<<<(count + 255) / 256, 256>>>(data, dtype, count, seed);
  return cudaGetLastError();
}

}  // namespace kvcache::tools
