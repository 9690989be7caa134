#include "kvcache/byte_size.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "errors.h"

namespace kvcache {
namespace {

constexpr size_t kMaxTextBytes = 64;
constexpr double kMaxBytes = 0x1p50;

// 0 for what is not a unit.
double BytesIn(const std::string& unit) {
  if (unit.empty() || unit == "b" || unit == "bytes") return 1;
  const size_t prefix = std::string_view("kmgtp").find(unit[0]);
  const std::string rest = unit.substr(1);
  const bool binary = rest.empty() || rest == "i" || rest == "ib";
  if (prefix == std::string_view::npos || (!binary && rest != "b")) return 0;
  return std::pow(binary ? 1024 : 1000, static_cast<double>(prefix + 1));
}

}  // namespace

absl::StatusOr<int64_t> ParseByteSize(std::string_view text, std::string_view name) try {
  const std::string start(text.substr(0, kMaxTextBytes));
  // With the no-break spaces that come from a web page.
  const std::string plain = absl::AsciiStrToLower(
      absl::StrReplaceAll(start, {{"\xC2\xA0", " "}, {"\xE2\x80\xAF", " "}, {"_", ""}}));
  const size_t end = std::min(plain.find_first_not_of("0123456789.e+ \t"), plain.size());
  const double unit = BytesIn(std::string(absl::StripAsciiWhitespace(plain.substr(end))));
  double count = 0;
  if (text.size() <= kMaxTextBytes && unit > 0 && absl::SimpleAtod(plain.substr(0, end), &count) &&
      count * unit <= kMaxBytes && (unit > 1 || count == std::floor(count))) {
    return std::llround(count * unit);
  }
  return internal::Invalid(name, ": got \"", start,
                           "\", needs a size of up to 1PiB, such as 60GiB or 1.5GB");
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
