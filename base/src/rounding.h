#pragma once

// For sizes on the host. Kernels and their launchers use the 32-bit pair in cuda/launch.h.

#include <cstdint>

namespace kvcache::internal {

constexpr int64_t CeilDiv(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }
constexpr int64_t RoundUp(int64_t size, int64_t unit) { return CeilDiv(size, unit) * unit; }

}  // namespace kvcache::internal
