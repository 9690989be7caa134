#pragma once

// The offset and scale of each channel, a run of values at a time, on both back ends.

#include "rows/values.h"

namespace kvcache::internal {

// Inside this range no product or reciprocal of the codecs overflows.
inline constexpr float kSmallestScale = 1e-30F;
inline constexpr float kLargestScale = 1e30F;

KVCACHE_HD bool IsUsableScale(float scale) {
  return scale >= kSmallestScale && scale <= kLargestScale;
}

// Float32 rows, aligned to 16 bytes.
struct ChannelTable {
  const char* data = nullptr;
  int64_t head_stride = 0;  // In bytes.

  template <int kCount>
  KVCACHE_HD void Load(uint32_t head, uint32_t column, float otherwise, float* values) const {
    if (data != nullptr) {
      LoadVector<kCount>(data + head * head_stride, column, DType::kFp32, values);
    } else {
      KVCACHE_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = otherwise;
    }
  }
};

struct ChannelMap {
  ChannelTable offset;
  ChannelTable scale;

  KVCACHE_HD bool given() const { return offset.data != nullptr || scale.data != nullptr; }

  // Zeroes each channel whose offset or scale is unusable, and then returns false.
  template <int kCount, bool kUndo>
  KVCACHE_HD bool Apply(float* x, uint32_t head, uint32_t column) const {
    float offsets[kCount];
    float scales[kCount];
    offset.Load<kCount>(head, column, 0, offsets);
    scale.Load<kCount>(head, column, 1, scales);
    bool all_usable = true;
    KVCACHE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const bool usable = IsUsableScale(scales[i]) && codec::IsFinite(offsets[i]);
      const float mapped = kUndo ? x[i] * scales[i] + offsets[i] : (x[i] - offsets[i]) / scales[i];
      x[i] = usable ? mapped : 0;
      all_usable = all_usable && usable;
    }
    return all_usable;
  }
};

}  // namespace kvcache::internal
