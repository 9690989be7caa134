#include "errors.h"

#include <spdlog/fmt/fmt.h>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace kvcache::internal {
namespace {

// Made as the library loads, and never freed, since threads may still copy it at exit.
const absl::Status* const kNoHostMemory =
    new absl::Status(absl::StatusCode::kUnavailable, "out of host memory");

}  // namespace

std::string Escaped(std::string_view text) {
  // fmt's debug form is a string literal. Its quotes and backslashes are harmless as they were.
  const std::string literal = fmt::format("{:?}", text);
  return absl::StrReplaceAll({&literal[1], literal.size() - 2}, {{R"(\")", "\""}, {R"(\\)", "\\"}});
}

absl::Status NoHostMemory() { return *kNoHostMemory; }

std::string Text(std::span<const int64_t> sizes) {
  return absl::StrCat("[", absl::StrJoin(sizes, ", "), "]");
}

absl::Status EscapedError(absl::StatusCode code, std::initializer_list<std::string> pieces) {
  return {code, Escaped(absl::StrJoin(pieces, ""))};
}

}  // namespace kvcache::internal
