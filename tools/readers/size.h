#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace kvcache::tools {

// Such as "60GiB", "60 GB", "1.5t" or "4096", in any case. "KB" is 1000 bytes, and "KiB" and a bare
// "K" are 1024.
absl::StatusOr<int64_t> ParseByteSize(const std::string& text);

}  // namespace kvcache::tools
