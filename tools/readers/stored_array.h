#pragma once

// What the array formats share, once their headers are parsed.

#include "model/json.h"
#include "readers/array.h"
#include "readers/file.h"

namespace kvcache::tools {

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
absl::StatusOr<std::vector<int64_t>> SizesOf(const input::Json& object, const char* name);

absl::StatusOr<Tensor> Load(File& file, const StoredArray& array);

}  // namespace kvcache::tools
