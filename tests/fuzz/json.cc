#include "model/json.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "fuzz.h"

namespace kvcache::fuzz {
namespace {

using input::Json;

int DepthOf(const Json& value) {
  int depth = 0;
  if (value.IsArray()) {
    for (const Json& item : value.GetArray()) depth = std::max(depth, DepthOf(item));
  } else if (value.IsObject()) {
    for (const auto& member : input::MembersOf(value))
      depth = std::max(depth, DepthOf(member.value));
  } else {
    return 0;
  }
  return depth + 1;
}

std::string Outline(const Json& object) {
  std::string text;
  for (const auto& [name, value] : input::MembersOf(object))
    text += input::Show(name) + input::Show(value);
  return text;
}

}  // namespace

void Fuzz(const std::string& bytes) {
  const absl::StatusOr<input::JsonDocument> object = input::ParseObject(bytes);
  if (!Accepted(object)) return;
  Require(object->IsObject() && DepthOf(*object) <= input::kMaxJsonDepth);
  for (const auto& [name, value] : input::MembersOf(*object)) {
    const Json integer = input::AsInteger(value);
    Require(integer.IsNull() || value.IsString() || integer.GetDouble() == value.GetDouble());
  }

  // Every way of saving ASCII text gives the same object.
  if (!std::ranges::all_of(bytes, [](uint8_t letter) { return letter > 0 && letter < 0x80; }))
    return;
  const std::string windows = absl::StrReplaceAll(bytes, {{"\n", "\r\n"}});
  std::string little;
  std::string big;
  for (const char letter : windows) {
    little += {letter, '\0'};
    big += {'\0', letter};
  }
  for (const std::string& saved :
       {"\xEF\xBB\xBF" + windows, little, big, "\xFF\xFE" + little, "\xFE\xFF" + big}) {
    const absl::StatusOr<input::JsonDocument> again = input::ParseObject(saved);
    Require(again.ok() && Outline(*again) == Outline(*object));
  }
}

}  // namespace kvcache::fuzz
