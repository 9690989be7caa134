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
      LoadVector<DType::kFp32, kCount, false>(data + head * head_stride + 4 * column, values);
    } else {
      KVCACHE_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = otherwise;
    }
  }
};

// The offsets and scales of kCount neighbouring channels.
template <int kCount>
struct ChannelRun {
  float offsets[kCount];
  float scales[kCount];

  KVCACHE_HD bool Usable(int i) const {
    return IsUsableScale(scales[i]) && codec::IsFinite(offsets[i]);
  }
  KVCACHE_HD bool Usable() const {
    bool all = true;
    KVCACHE_UNROLL
    for (int i = 0; i < kCount; ++i) all = all && Usable(i);
    return all;
  }

  template <bool kUndo>
  KVCACHE_HD float Map(float x, int i) const {
    return kUndo ? x * scales[i] + offsets[i] : (x - offsets[i]) / scales[i];
  }

  // Zeroes each channel whose offset or scale is unusable, and then returns false.
  template <bool kUndo>
  KVCACHE_HD bool Apply(float* x) const {
    KVCACHE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float mapped = Map<kUndo>(x[i], i);
      x[i] = Usable(i) ? mapped : 0;
    }
    return Usable();
  }
};

struct ChannelMap {
  ChannelTable offset;
  ChannelTable scale;

  KVCACHE_HD bool given() const { return offset.data != nullptr || scale.data != nullptr; }

  template <int kCount>
  KVCACHE_HD ChannelRun<kCount> Load(uint32_t head, uint32_t column) const {
    ChannelRun<kCount> run;
    offset.Load<kCount>(head, column, 0, run.offsets);
    scale.Load<kCount>(head, column, 1, run.scales);
    return run;
  }

  template <int kCount, bool kUndo>
  KVCACHE_HD bool Apply(float* x, uint32_t head, uint32_t column) const {
    return Load<kCount>(head, column).template Apply<kUndo>(x);
  }

  // The same, for a kernel's rare path. The loop stays rolled, over a copy in local memory, so it
  // costs the usual path no registers.
  template <int kCount, bool kUndo>
  KVCACHE_HD bool ApplySlowly(float* x, uint32_t head, uint32_t column) const {
    float copy[kCount];
    KVCACHE_UNROLL
    for (int i = 0; i < kCount; ++i) copy[i] = x[i];
    bool usable = true;
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
    for (int i = 0; i < kCount; ++i) usable &= Apply<1, kUndo>(copy + i, head, column + i);
    KVCACHE_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = copy[i];
    return usable;
  }
};

}  // namespace kvcache::internal
