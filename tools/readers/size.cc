#include "readers/size.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace kvcache::tools {

absl::StatusOr<int64_t> ParseByteSize(const std::string& text) {
  // With the no-break spaces that come from a web page.
  const std::string plain = absl::AsciiStrToLower(
      absl::StrReplaceAll(text, {{"\xC2\xA0", " "}, {"\xE2\x80\xAF", " "}, {"_", ""}}));
  const size_t end = std::min(plain.find_first_not_of("0123456789.e+ \t"), plain.size());
  const std::string unit(absl::StripAsciiWhitespace(plain.substr(end)));
  const size_t power = unit.empty() ? std::string::npos : std::string_view("kmgtp").find(unit[0]);
  const std::string rest = power == std::string::npos ? unit : unit.substr(1);
  const bool binary = power != std::string::npos && (rest.empty() || rest == "i" || rest == "ib");
  double bytes = 0;
  if (absl::SimpleAtod(plain.substr(0, end), &bytes) && (binary || rest.empty() || rest == "b")) {
    bytes *= std::pow(binary ? 1024 : 1000, static_cast<double>(power + 1));
    if (bytes >= 1 && bytes <= 0x1p50) return static_cast<int64_t>(bytes);
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "got \"", text, "\", needs a size from 1 byte to 1 PiB, such as 60GiB or 1.5GB"));
}

}  // namespace kvcache::tools
