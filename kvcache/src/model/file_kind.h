#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace kvcache::input {

inline constexpr int kFileKindBytes = 64;

// Names the kinds of file that people pass by mistake, from their first bytes, and says what to do.
// `needed` is such as "JSON".
absl::Status RefuseOtherKinds(std::string_view start, const char* needed);

}  // namespace kvcache::input
