#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvcache/allocator/prefix.h"
#include "readers/file.h"

namespace kvcache::tools {

inline constexpr int64_t kTokensPerHash = 512;
inline constexpr int64_t kMaxTokensPerHash = 65536;
inline constexpr int64_t kMaxRequestTokens = int64_t{1} << 24;
inline constexpr int64_t kMaxTraceBytes = int64_t{1} << 30;

struct Request {
  int64_t line = 0;
  int64_t input_length = 0;
  int64_t output_length = 0;
  std::vector<uint64_t> hash_ids{};  // One for each run of the prompt. Equal ids, equal prefixes.
  int64_t tokens_per_hash = kTokensPerHash;
  // In place of those: the prompt's ids, and then the output's if the trace has them.
  std::vector<Token> token_ids{};

  int64_t tokens() const { return input_length + output_length; }
};

// JSON Lines in Mooncake's form or with token ids, as UTF-8 or UTF-16, with any line ends and blank
// lines.
absl::StatusOr<std::vector<Request>> ReadTrace(File& file,
                                               int64_t tokens_per_hash = kTokensPerHash);

}  // namespace kvcache::tools
