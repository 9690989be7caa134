#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "kvcache/quant/macros.h"

namespace kvcache {

// Bytes, from 0 to 1 PiB, from such as "60GiB", "60 GB", "1.5t" or "4096", in any case. "GB" is
// 10^9, and "GiB" and a bare "G" are 2^30. An error starts with `name`.
KVCACHE_API absl::StatusOr<int64_t> ParseByteSize(std::string_view text,
                                                  std::string_view name = "size");

}  // namespace kvcache
