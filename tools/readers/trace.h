#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "readers/file.h"

namespace kvcache::tools {

inline constexpr int64_t kTokensPerHash = 512;
inline constexpr int64_t kMaxRequestTokens = int64_t{1} << 24;
inline constexpr int64_t kMaxTraceBytes = int64_t{1} << 30;

struct Request {
  int64_t line = 0;
  int64_t input_length = 0;
  int64_t output_length = 0;
  std::vector<uint64_t> hash_ids{};  // One for each 512 prompt tokens. Equal ids, equal prefixes.

  int64_t tokens() const { return input_length + output_length; }
};

// JSON Lines in Mooncake's form, as UTF-8 or UTF-16, with any line ends and blank lines.
absl::StatusOr<std::vector<Request>> ReadTrace(File& file);

}  // namespace kvcache::tools
