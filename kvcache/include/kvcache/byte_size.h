#pragma once

/// @file
/// Parses memory sizes, such as "60GiB", from flags and configuration.

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "kvcache/quant/macros.h"

namespace kvcache {

/// Parses a size such as "60GiB", "60 GB", "1.5t" or "4096", in upper or lower case, and returns it
/// in bytes. "GB" is 10^9, while "GiB" and a bare "G" are 2^30; K, M, T and P follow the same rule.
///
/// Fails with `kInvalidArgument` unless `text` is a size from 0 to 1 PiB. The message starts with
/// `name`, so pass the name of the option being parsed.
KVCACHE_API absl::StatusOr<int64_t> ParseByteSize(std::string_view text,
                                                  std::string_view name = "size");

}  // namespace kvcache
