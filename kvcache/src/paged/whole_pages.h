#pragma once

#include "cuda/launch.h"
#include "rows/grid.h"

namespace kvcache::internal {

// Pages of several layers, and the ids of those to touch. Strides are in bytes.
struct ChosenPages {
  char* data = nullptr;
  int64_t layer_stride = 0;
  int64_t page_stride = 0;
  uint32_t num_pages = 0;
  Indices ids;

  KVCACHE_HD Found Find(uint32_t i) const { return Found::Within(ids.At(0, i), num_pages); }
  KVCACHE_HD char* At(uint32_t layer, int64_t page) const {
    return data + layer * layer_stride + page * page_stride;
  }
};

// A clear is a copy from pages of zeros.
struct PageCopy {
  ChosenPages to;
  ChosenPages from;
  bool clear = false;
  bool with_host = false;  // One side is pinned host memory.
  uint32_t count = 0;
  uint32_t layers = 0;
  uint32_t page_bytes = 0;
  FaultSink faults;
};

// Returns a cudaError_t.
int LaunchPageCopy(const PageCopy& copy, cuda::Queue queue);

}  // namespace kvcache::internal
