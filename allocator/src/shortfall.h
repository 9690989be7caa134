#pragma once

#include <span>

#include "absl/status/status.h"

namespace kvcache::internal {

// Stores the pages that each group lacks in an out-of-pages status, where ShortfallOf reads them.
// It may throw std::bad_alloc.
void AttachShortfall(absl::Status& refusal, std::span<const int64_t> pages);

}  // namespace kvcache::internal
