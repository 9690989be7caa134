#pragma once

#include <span>

#include "absl/status/status.h"

namespace kvcache::internal {

// For ShortfallOf. It throws if memory runs out.
void AttachShortfall(absl::Status& refusal, std::span<const int64_t> pages);

}  // namespace kvcache::internal
