#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace kvcache::internal {

// A store's URL, with its escapes undone. A mistyped password can land in any part, so no message
// quotes one.
struct Url {
  struct Address {
    std::string host;  // An IPv6 address has no brackets.
    int port = 0;      // 0 if there is none.
  };

  static absl::StatusOr<Url> Parse(std::string_view text);

  // Refuses every option but these.
  absl::Status AllowOptions(const std::vector<std::string>& names) const;
  std::string Option(const std::string& name, const std::string& otherwise = "") const;

  std::string scheme;  // In lower case.
  std::string user;
  std::string password;
  std::vector<Address> addresses;
  std::string path;
  std::map<std::string, std::string> options;
};

}  // namespace kvcache::internal
