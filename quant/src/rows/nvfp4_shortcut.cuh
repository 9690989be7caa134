#pragma once

// NVFP4's bytes in fewer instructions than the codec's, for blocks of ordinary magnitudes.
//
// A search here estimates each error, and knows how far off that can be. If another candidate is
// within that of the best one, it gives up, so that rounding never makes it differ from the codec.

#include "kvcache/codec/nvfp4.h"
#include "rows/divisor.cuh"

namespace kvcache::internal {

// Encodes x[0..8) * multiplier as E2M1, ties to even, where no product reaches 7.
//
// Adding max(|v|, 1) * 2^22 rounds v to E2M1's precision. Taking a little less away again leaves
// that value plus a quarter of the maximum, which gives a zero its sign and never reaches the next
// code. Times 2^-6, its E4M3 byte has the code in bits 7, 4, 3 and 2.
__device__ __forceinline__ uint32_t ToE2m1x8UnderSeven(const float* x, float multiplier) {
#if __CUDA_ARCH__ >= 890 && __CUDA_ARCH__ < 1000
  constexpr float kUnit = 0x1p-6F;
  float marked[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float v = x[i] * (multiplier * kUnit);
    float floored = 0;
    asm("max.xorsign.abs.f32 %0, %1, %2;" : "=f"(floored) : "f"(v), "f"(kUnit));
    marked[i] = __fmaf_rz(floored, 0.25F - 0x1p22F, __fmaf_rn(floored, 0x1p22F, v));
  }
  const uint32_t even = codec::ToE4m3x4(marked[0], marked[2], marked[4], marked[6]);
  const uint32_t odd = codec::ToE4m3x4(marked[1], marked[3], marked[5], marked[7]);
  const auto blend = [](uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
    uint32_t blended = 0;
    asm("lop3.b32 %0, %1, %2, %3, 0xE4;"
        : "=r"(blended)
        : "r"(where_set), "r"(elsewhere), "r"(mask));
    return blended;
  };
  return blend(0x77777777, blend(0x0F0F0F0F, even >> 2, odd << 2),
               blend(0x0F0F0F0F, even >> 4, odd));
#else
  return codec::ToE2m1x8<codec::Multiplier::kModerate>(x, multiplier, Ties::kEven);
#endif
}

// One block of 16 values under a moderate outer scale. It starts with the plain block scale.
class Nvfp4Block {
 public:
  __device__ __forceinline__ Nvfp4Block(const float* x, float max, float scale)
      : x_(x),
        max_(max),
        scale_(scale),
        code_(CodeWithMaxAt(codec::kE2m1Max)),
        step_(StepOf(code_)) {
    // This fails if the block scale is zero, saturated or among the smallest, or on a NaN.
    exact_ = max < 6.75F * step_;
  }

  // Whether Encode gives the codec's bytes.
  __device__ __forceinline__ bool exact() const { return exact_; }

  __device__ __forceinline__ void SearchQuickly() {
    const uint32_t other = CodeWithMaxAt(4);
    const float other_step = StepOf(other);
    const float error = ErrorWith<Reach::kSix>(step_);
    const float other_error = ErrorWith<Reach::kFour>(other_step);
    exact_ = exact_ & (max_ < 4.4F * other_step) & FarApart(error, other_error);
    code_ = other_error < error ? other : code_;
    step_ = other_error < error ? other_step : step_;
  }

  __device__ __forceinline__ void SearchThoroughly() {
    constexpr int kLargestCode = 0x7E;
    const int plain = static_cast<int>(code_);
    // The three least errors, each with its candidate's offset from `plain` in its last five bits.
    // The error of a zero block scale is at least 1.
    float least[3] = {1, 1, 1};
    const auto consider = [&](float error, int offset) {
      float tagged = codec::FloatOf((codec::BitsOf(error) & ~31U) | (offset + 12));
#pragma unroll
      for (float& held : least) {
        const float larger = fmaxf(held, tagged);
        held = fminf(held, tagged);
        tagged = larger;
      }
    };
    const int highest = min(12, kLargestCode - plain);
    exact_ = exact_ & (highest < 5 || max_ < 4.4F * StepOf(plain + 5));
#pragma unroll 1
    for (int i = 5; i <= highest; ++i) consider(ErrorWith<Reach::kFour>(StepOf(plain + i)), i);
#pragma unroll 1
    for (int i = 0; i <= min(4, highest); ++i)
      consider(ErrorWith<Reach::kSix>(StepOf(plain + i)), i);
#pragma unroll 1
    for (int i = -1; i >= max(-12, 1 - plain); --i) {
      const float step = StepOf(plain + i);
      // From here down, the maximum alone is further off than the best.
      const float clipped = fmaxf(__fmaf_rn(-codec::kE2m1Max * step, RoughReciprocal(max_), 1), 0);
      if (clipped * clipped > least[0] && FarApart(clipped * clipped, least[0])) break;
      consider(ErrorWith<Reach::kAny>(step), i);
    }
    int best = static_cast<int>(codec::BitsOf(least[0]) % 32) - 12;
    exact_ = exact_ & FarApart(least[0], least[2]);
    // A scale and its double often round a block alike, so a tie of two is settled here.
    if (exact_ && !FarApart(least[0], least[1])) {
      best = Better(plain, best, static_cast<int>(codec::BitsOf(least[1]) % 32) - 12);
    }
    code_ = plain + best;
    step_ = StepOf(code_);
  }

  // A thorough search may have picked a scale that clips.
  template <bool kMayClip>
  __device__ __forceinline__ codec::Chunk<4> Encode() const {
    const float multiplier = Reciprocal(step_);
    codec::Chunk<4> chunk{.block_scale = code_};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      chunk.codes.word[i] = kMayClip ? codec::ToE2m1x8<codec::Multiplier::kModerate>(
                                           x_ + 8 * i, multiplier, Ties::kEven)
                                     : ToE2m1x8UnderSeven(x_ + 8 * i, multiplier);
    }
    return chunk;
  }

 private:
  // The largest E2M1 point that a value can be nearest to, or any value at all.
  enum class Reach : uint8_t { kFour, kSix, kAny };

  __device__ __forceinline__ uint32_t CodeWithMaxAt(float point) const {
    return codec::ToE4m3(Divide(max_, point * scale_));
  }
  __device__ __forceinline__ float StepOf(uint32_t code) const {
    return codec::FromE4m3(code) * scale_;
  }

  // The squared error in units of the maximum. Its root is within 2^-17 of that of the codec's.
  //
  // Mirrored about 1, E2M1's points are the floats with one bit of mantissa. Up to 4, they are also
  // 2 less than those with two bits. The distance from either is the rounding error of a product.
  template <Reach kReach>
  __device__ __forceinline__ float ErrorWith(float step) const {
    constexpr float kSplitter = (kReach == Reach::kFour ? 0x1p21F : 0x1p22F) - 1;
    const float multiplier = RoughReciprocal(step);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < codec::kChunkValues; ++i) {
      const float size = fabsf(x_[i]);
      const float moved = kReach == Reach::kFour ? __fmaf_rn(size, multiplier, 2)
                                                 : fabsf(__fmaf_rn(size, multiplier, -1)) + 1;
      float distance = __fmaf_rn(moved, kSplitter, -(moved * kSplitter));
      if constexpr (kReach == Reach::kAny)
        distance = fmaxf(fabsf(distance), moved - codec::kE2m1Max);
      sum = __fmaf_rn(distance, distance, sum);
    }
    const float unit = step * RoughReciprocal(max_);
    return sum * (unit * unit);
  }

  // The offset that the codec would pick of two. It tries 0, 1, -1, 2 and so on, and keeps the
  // first of equals.
  __device__ __forceinline__ int Better(int plain, int first, int second) const {
    const float first_error = codec::Nvfp4Static::ErrorWith(x_, plain + first, scale_);
    const float second_error = codec::Nvfp4Static::ErrorWith(x_, plain + second, scale_);
    const bool first_is_earlier = abs(4 * first - 1) < abs(4 * second - 1);
    return first_error < second_error || (first_error == second_error && first_is_earlier) ? first
                                                                                           : second;
  }

  // Whether the roots of two errors differ by over 2^-16. Few blocks in 10,000 fail.
  __device__ __forceinline__ static bool FarApart(float first, float second) {
    return (first - second) * (first - second) > 0x1p-31F * (first + second);
  }

  const float* x_;
  float max_;
  float scale_;
  uint32_t code_;
  float step_;  // What a code of 1 is worth.
  bool exact_;
};

}  // namespace kvcache::internal
