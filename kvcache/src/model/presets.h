#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace kvcache::internal {

// The config.json of the preset with that name. Any other name is kNotFound.
absl::StatusOr<std::string> PresetConfig(std::string_view name);

}  // namespace kvcache::internal
