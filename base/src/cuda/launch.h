#pragma once

// What host code says of a kernel launch. It needs no CUDA header.

#include <cstdint>

#include "kvcache/quant/tensor.h"

namespace kvcache::cuda {

// When the next kernel of the stream may start, if it was launched with programmatic dependent
// launch (PDL).
enum class Release : uint8_t {
  kAtEnd,  // As after any ordinary kernel.
  kEarly,  // As soon as this one runs. The next must then wait for it by itself.
};

struct Queue {
  Stream stream = nullptr;
  Release release = Release::kAtEnd;
};

// What a kernel's shape may depend on.
struct Card {
  uint32_t multiprocessors = 1;
  uint32_t shared_bytes = 48 << 10;  // The most that one block may ask for.
};

struct Blocks {
  uint32_t x = 1;
  uint32_t y = 1;
  uint32_t z = 1;
};

struct Shape {
  Blocks blocks;
  uint32_t threads = 0;
  uint32_t shared_bytes = 0;
  uint32_t cluster_blocks = 1;  // Along x. More than 1 needs IsHopperCode.
};

KVCACHE_HD constexpr uint32_t CeilDiv(uint32_t a, uint32_t b) { return (a + b - 1) / b; }
KVCACHE_HD constexpr uint32_t RoundUp(uint32_t a, uint32_t b) { return CeilDiv(a, b) * b; }

}  // namespace kvcache::cuda
