#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace kvcache::input {

using Json = nlohmann::json;

inline constexpr int64_t kMaxJsonBytes = int64_t{1} << 24;
inline constexpr int kMaxJsonDepth = 64;
inline constexpr size_t kMaxJsonDigits = 1000;

// One object, in UTF-8. It may have comments, and the NaN and Infinity that Python writes, which
// become strings.
absl::StatusOr<Json> ParseObject(std::string_view text);

// Null if the member is missing or null, or `object` is not one.
const Json* Find(const Json& object, const char* name);

// Short, for a message.
std::string Show(const Json& value);

// Tools write 32 as 32.0 and "32" too. Null for all but an exact integer of 64 bits.
Json AsInteger(const Json& value);

absl::StatusOr<int64_t> WholeNumber(const char* name, const Json& value, int64_t least,
                                    int64_t most);

}  // namespace kvcache::input
