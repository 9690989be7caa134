#include "readers/trace.h"

#include "absl/strings/str_join.h"
#include "fuzz.h"

namespace kvcache::fuzz {
namespace {

absl::StatusOr<std::vector<tools::Request>> Read(const std::string& bytes) {
  tools::File file = tools::File::InMemory("trace", bytes);
  return tools::ReadTrace(file);
}

std::string Write(const std::vector<tools::Request>& requests) {
  std::string text;
  for (const tools::Request& request : requests) {
    absl::StrAppend(&text, R"({"input_length": )", request.input_length, R"(, "output_length": )",
                    request.output_length);
    const auto add = [&](const char* name, const auto& ids) {
      absl::StrAppend(&text, R"(, ")", name, R"(": [)", absl::StrJoin(ids, ", "), "]");
    };
    const std::span ids(request.token_ids);
    ids.empty() ? add("hash_ids", request.hash_ids)
                : add("token_ids", ids.first(request.input_length));
    if (std::ssize(ids) > request.input_length)
      add("output_token_ids", ids.subspan(request.input_length));
    text += "}\n";
  }
  return text;
}

}  // namespace

void Fuzz(const std::string& bytes) {
  const auto requests = Read(bytes);
  if (!Accepted(requests)) return;
  int64_t line = 0;
  for (const tools::Request& request : *requests) {
    // Replay looks up a hash id or a token id for every prompt token.
    Require(request.line > line && request.input_length >= 0 && request.output_length >= 0 &&
            request.tokens() <= 2 * tools::kMaxRequestTokens &&
            std::ssize(request.hash_ids) * tools::kTokensPerHash + std::ssize(request.token_ids) >=
                request.input_length);
    line = request.line;
  }
  const auto again = Read(Write(*requests));
  Require(again.ok() && Write(*again) == Write(*requests));
}

}  // namespace kvcache::fuzz
