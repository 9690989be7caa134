#include "tiers/url.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "errors.h"

namespace kvcache::internal {
namespace {

constexpr size_t kNone = std::string::npos;

// Removes what follows the first `mark`, and returns it.
std::string CutAfter(std::string& text, char mark) {
  const size_t at = text.find(mark);
  if (at == kNone) return "";
  std::string tail = text.substr(at + 1);
  text.resize(at);
  return tail;
}

absl::StatusOr<std::string> Unescape(const std::string& text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '%') {
      plain += text[i];
      continue;
    }
    const std::string digits = text.substr(i + 1, 2);
    if (digits.size() != 2 || !std::ranges::all_of(digits, absl::ascii_isxdigit)) {
      return Invalid("url: got a % without two hex digits; write a % itself as %25");
    }
    plain += static_cast<char>(std::stoi(digits, nullptr, 16));
    i += 2;
  }
  if (plain.find('\0') != kNone) return Invalid("url: got a zero byte");
  return plain;
}

absl::StatusOr<Url::Address> ParseAddress(std::string text) {
  Url::Address address;
  const bool bracketed = text.starts_with('[') && text.find(']') != kNone;
  const size_t host_end = bracketed ? text.find(']') + 1 : std::min(text.find(':'), text.size());
  address.host = bracketed ? text.substr(1, host_end - 2) : text.substr(0, host_end);
  const auto fits = [&](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_' || (bracketed && c == ':');
  };
  if (address.host.empty() || !std::ranges::all_of(address.host, fits)) {
    return Invalid("url: got a bad host, needs a name, an IPv4 address or an [IPv6] one");
  }
  text.erase(0, host_end);
  if (!text.empty() && (text[0] != ':' || !absl::SimpleAtoi(text.substr(1), &address.port) ||
                        address.port < 1 || address.port > UINT16_MAX)) {
    return Invalid("url: got a bad port, needs 1 to 65535");
  }
  return address;
}

absl::Status ParseAuthority(std::string text, Url& url) {
  if (const size_t at = text.rfind('@'); at != kNone) {
    std::string user = text.substr(0, at);
    // A word alone is the password.
    const std::string password =
        user.find(':') != kNone ? CutAfter(user, ':') : std::exchange(user, {});
    KVCACHE_ASSIGN_OR_RETURN(url.password, Unescape(password));
    KVCACHE_ASSIGN_OR_RETURN(url.user, Unescape(user));
    text.erase(0, at + 1);
  }
  if (text.empty()) return absl::OkStatus();
  for (const auto address : absl::StrSplit(text, ',')) {
    KVCACHE_ASSIGN_OR_RETURN(url.addresses.emplace_back(), ParseAddress(std::string(address)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Url> Url::Parse(std::string_view text) {
  constexpr size_t kMaxBytes = 8192;
  if (text.size() > kMaxBytes) {
    return Invalid("url: got ", text.size(), " bytes, needs at most ", kMaxBytes);
  }
  std::string rest(text);
  absl::StripAsciiWhitespace(&rest);
  const size_t scheme_end = rest.find("://");
  if (scheme_end == kNone) return Invalid("url: got no scheme, needs file:// or valkey://");
  Url url;
  url.scheme = absl::AsciiStrToLower(rest.substr(0, scheme_end));
  rest.erase(0, scheme_end + 3);

  // Otherwise the start of a password would be taken for the host.
  const size_t authority_end = std::min(rest.find_first_of("/?"), rest.size());
  if (authority_end != 0 && rest.find('@', authority_end) != kNone) {
    return Invalid("url: got an @ after a / or ?; in a password or option write %40, %2F and %3F");
  }
  KVCACHE_RETURN_IF_ERROR(ParseAuthority(rest.substr(0, authority_end), url));
  rest.erase(0, authority_end);

  const std::string query = CutAfter(rest, '?');
  KVCACHE_ASSIGN_OR_RETURN(url.path, Unescape(rest));
  for (const auto pair : absl::StrSplit(query, '&', absl::SkipEmpty())) {
    std::string name(pair);
    KVCACHE_ASSIGN_OR_RETURN(std::string value, Unescape(CutAfter(name, '=')));
    if (value.empty()) return Invalid("url: got an option with no value, needs NAME=VALUE");
    if (!url.options.emplace(name, std::move(value)).second) {
      return Invalid("url: got an option twice");
    }
  }
  return url;
}

absl::Status Url::AllowOptions(const std::vector<std::string>& names) const {
  for (const auto& [name, value] : options) {
    if (std::ranges::find(names, name) == names.end()) {
      return Invalid("url: got an unknown option; ", scheme, ":// takes ",
                     absl::StrJoin(names, ", "));
    }
  }
  return absl::OkStatus();
}

std::string Url::Option(const std::string& name, const std::string& otherwise) const {
  const auto found = options.find(name);
  return found != options.end() ? found->second : otherwise;
}

}  // namespace kvcache::internal
