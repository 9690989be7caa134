#pragma once

// What the array formats share, once their headers are parsed.

#include <vector>

#include "arrays/file.h"
#include "kvcache/quant/memory.h"
#include "model/json.h"

namespace kvcache::input {

inline constexpr int64_t kMaxArrayBytes = int64_t{4} << 30;

struct StoredArray {
  DType dtype = DType::kFp32;
  bool is_float64 = false;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<int64_t> shape{};
  int64_t offset = 0;

  int64_t value_bytes() const { return is_float64 ? 8 : SizeOf(dtype); }
  // Just over kMaxArrayBytes for anything larger.
  int64_t bytes() const;
};

// A member of a header that is a list of sizes or offsets.
absl::StatusOr<std::vector<int64_t>> SizesOf(const Json& object, const char* name);

// Into a contiguous host tensor. float64 becomes float32.
absl::StatusOr<Tensor> Load(File& file, const StoredArray& array);

// Element `i` of a contiguous host tensor of bf16, fp16 or float32.
float FloatAt(const TensorView& array, int64_t i);

// Where element `i` of a contiguous tensor is, such as "[3, 17]".
std::string PlaceOf(const TensorView& array, int64_t i);

}  // namespace kvcache::input
