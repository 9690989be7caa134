#include "input/json.h"

#include <algorithm>

#include "fuzz.h"

namespace kvcache::fuzz {
namespace {

using input::Json;

int DepthOf(const Json& value) {
  if (!value.is_structured()) return 0;
  int depth = 0;
  for (const Json& item : value) depth = std::max(depth, DepthOf(item));
  return depth + 1;
}

}  // namespace

// The pass before the parser must see strings and comments just as the parser does.
void Fuzz(const std::string& bytes) {
  const absl::StatusOr<Json> ours = input::ParseObject(bytes);
  const Json plain = Json::parse(bytes, nullptr, false, /*ignore_comments=*/true);
  if (!Accepted(ours)) {
    const auto brackets = std::ranges::count(bytes, '[') + std::ranges::count(bytes, '{');
    Require(!plain.is_object() || brackets > input::kMaxJsonDepth ||
            bytes.size() > input::kMaxJsonDigits || bytes.find('\0') != std::string::npos);
    return;
  }
  Require(ours->is_object() && DepthOf(*ours) <= input::kMaxJsonDepth);
  Require(plain.is_discarded() ? bytes.find_first_of("NI") != std::string::npos : plain == *ours);
  for (const Json& value : *ours) {
    const Json integer = input::AsInteger(value);
    Require(integer.is_null() ||
            (integer.is_number_integer() && (value.is_string() || integer == value)));
  }
}

}  // namespace kvcache::fuzz
