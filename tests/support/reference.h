#pragma once

// The formats written out naively, from docs/formats.md. It shares no arithmetic with the library:
// rounding is a search of a table of values.

#include <cstdint>
#include <span>
#include <vector>

#include "kvcache/layout.h"

namespace kvcache::test {

uint16_t ToHalf(DType dtype, float value);
float FromHalf(DType dtype, uint16_t half);
float E4m3Value(uint8_t code);
float E2m1Value(uint8_t code);
float RefinedValue(uint8_t code, int quarter);

struct ReferenceOptions {
  float scale = 1;  // For the static formats.
  int block_size = 0;
  Ties ties = Ties::kDefault;
};

// One row or many, end to end in each plane.
struct ReferenceRows {
  PerPlane<std::vector<uint8_t>> planes;
  std::vector<float> decoded;
  int64_t zeroed_values = 0;
};

ReferenceRows Encode(Format format, std::span<const float> values, int64_t dim,
                     const ReferenceOptions& options = {});

// Puts one row's planes where they belong in contiguous pages.
void Place(const LayoutSpec& spec, int64_t page_bytes, int64_t slot, int64_t head,
           const ReferenceRows& row, std::vector<uint8_t>& pages);

// In float64, with the Hadamard matrix if `matrix` is empty.
std::vector<float> Rotate(std::span<const float> values, int size,
                          std::span<const float> matrix = {});

}  // namespace kvcache::test
