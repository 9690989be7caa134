#include "tiers/url.h"

#include "absl/strings/str_cat.h"
#include "fuzz.h"

namespace kvcache::fuzz {
namespace {

using internal::Url;

std::string Escaped(const std::string& text) {
  std::string escaped;
  for (const char letter : text) {
    absl::StrAppend(&escaped, "%", absl::Hex(static_cast<uint8_t>(letter), absl::kZeroPad2));
  }
  return escaped;
}

}  // namespace

void Fuzz(const std::string& bytes) {
  // Any password survives escaping, and none changes the host.
  if (bytes.size() < 2000 && bytes.find('\0') == std::string::npos) {
    const absl::StatusOr<Url> url = Url::Parse("valkey://u:" + Escaped(bytes) + "@host:7/1");
    Require(url.ok() && url->password == bytes && url->addresses.at(0).host == "host");
  }

  const absl::StatusOr<Url> url = Url::Parse(bytes);
  if (!Accepted(url)) {
    Require(bytes.find("s3cret") == std::string::npos ||
            url.status().message().find("s3cret") == std::string::npos);
    return;
  }
  // These are passed on as C strings.
  std::string parts = url->user + url->password + url->path;
  for (const Url::Address& address : url->addresses) {
    Require(!address.host.empty() && address.port >= 0 && address.port <= UINT16_MAX);
    parts += address.host;
  }
  for (const auto& option : url->options) parts += option.second;
  Require(parts.find('\0') == std::string::npos);
  Require(url->path.empty() || url->path[0] == '/');
}

}  // namespace kvcache::fuzz
