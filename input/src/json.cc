#include "input/json.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace kvcache::input {
namespace {

constexpr size_t kShownBytes = 40;

template <class... Pieces>
absl::Status Got(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat("got ", pieces...));
}

// The length of the string, comment or run of digits that starts `text`, or else 1.
size_t StepOver(std::string_view text) {
  size_t last = 0;
  if (text[0] == '"') {
    for (last = 1; last < text.size() && text[last] != '"';) last += text[last] == '\\' ? 2 : 1;
  } else if (text.starts_with("//")) {
    last = text.find_first_of("\r\n");
  } else if (text.starts_with("/*")) {
    last = std::min(text.find("*/", 2), text.size()) + 1;
  } else if (absl::ascii_isdigit(text[0])) {
    last = std::ranges::find_if_not(text, absl::ascii_isdigit) - text.begin() - 1;
  }
  return std::min(last, text.size() - 1) + 1;
}

// Quotes NaN and Infinity. The limits are checked here because the parser has none of its own.
absl::StatusOr<std::string> Prepare(std::string_view text) {
  std::string strict;
  strict.reserve(text.size());
  for (int depth = 0; !text.empty();) {
    const char first = text[0];
    if (first == '\0') return Got("a zero byte, needs JSON");  // The parser would stop there.
    depth += first == '[' || first == '{' ? 1 : first == ']' || first == '}' ? -1 : 0;
    if (depth > kMaxJsonDepth) {
      return Got("JSON nested too deeply, needs at most ", kMaxJsonDepth, " levels");
    }
    const std::string_view word = first == 'N' ? "NaN" : first == 'I' ? "Infinity" : "-Infinity";
    const bool quote = first == word[0] && text.starts_with(word);
    const size_t length = quote ? word.size() : StepOver(text);
    if (length > kMaxJsonDigits && absl::ascii_isdigit(first)) {
      return Got("a number of ", length, " digits, needs at most ", kMaxJsonDigits);
    }
    if (quote) strict += '"';
    strict += text.substr(0, length);
    if (quote) strict += '"';
    text.remove_prefix(length);
  }
  return strict;
}

absl::Status NotJson(const Json::parse_error& error, std::string_view text) {
  const std::string_view before = text.substr(0, std::max<size_t>(error.byte, 1) - 1);
  // The parser's words, without its own position or its quote of the text, which has no limit.
  std::string cause = error.what();
  cause = cause.substr(0, cause.find("; last read"));
  cause.erase(0, cause.find(" - ") + 3);
  const std::string line = text.find('\n') == std::string_view::npos
                               ? ""
                               : absl::StrCat("line ", std::ranges::count(before, '\n') + 1, ", ");
  return Got("text that is not JSON at ", line, "column ", before.size() - before.rfind('\n'), " (",
             cause, ")");
}

}  // namespace

absl::StatusOr<Json> ParseObject(std::string_view text) {
  if (std::ssize(text) > kMaxJsonBytes) {
    return Got(text.size(), " bytes of JSON, needs at most ", kMaxJsonBytes);
  }
  const absl::StatusOr<std::string> strict = Prepare(text);
  if (!strict.ok()) return strict.status();
  try {
    Json value = Json::parse(*strict, nullptr, true, /*ignore_comments=*/true);
    if (!value.is_object()) return Got(Show(value), ", needs an object");
    return value;
  } catch (const Json::parse_error& error) {
    return NotJson(error, *strict);
  } catch (const Json::out_of_range&) {
    return Got("a number too large for float64");
  }
}

const Json* Find(const Json& object, const char* name) {
  const auto found = object.find(name);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

std::string Show(const Json& value) {
  if (value.is_structured()) return absl::StrCat("an ", value.type_name());
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kShownBytes ? text : text.substr(0, kShownBytes) + "...";
}

Json AsInteger(const Json& value) {
  if (value.is_number_integer()) return value;
  double real = 0;
  if (const auto* text = value.get_ptr<const std::string*>()) {
    if (uint64_t positive = 0; absl::SimpleAtoi(*text, &positive)) return positive;
    if (int64_t negative = 0; absl::SimpleAtoi(*text, &negative)) return negative;
    if (!absl::SimpleAtod(*text, &real)) return {};
  } else if (value.is_number_float()) {
    real = value.get<double>();
  } else {
    return {};
  }
  // From 2^53 up, the writer may have rounded it.
  if (real != std::floor(real) || std::abs(real) >= 0x1p53) return {};
  return static_cast<int64_t>(real);
}

absl::StatusOr<int64_t> WholeNumber(const char* name, const Json& value, int64_t least,
                                    int64_t most) {
  const Json integer = AsInteger(value);
  if (integer.is_number_unsigned() ? integer.get<uint64_t>() <= INT64_MAX : !integer.is_null()) {
    const auto number = integer.get<int64_t>();
    if (number >= least && number <= most) return number;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      name, ": got ", Show(value), ", needs a whole number from ", least, " to ", most));
}

}  // namespace kvcache::input
