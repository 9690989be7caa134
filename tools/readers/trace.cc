#include "readers/trace.h"

#include "model/file_kind.h"
#include "model/json.h"

namespace kvcache::tools {
namespace {

using input::Json;
using internal::Invalid;
absl::StatusOr<int64_t> LengthOf(const Json& object, const char* name) {
  const Json* value = input::Find(object, name);
  if (value == nullptr) return Invalid(name, ": got nothing, needs a number");
  return input::WholeNumber(name, *value, 0, kMaxRequestTokens);
}

// Appends a list of token ids, and returns how many. A length that the line states must agree.
absl::StatusOr<int64_t> AddTokens(const Json& object, const char* name, const char* length_name,
                                  std::vector<Token>& tokens) {
  const Json* ids = input::Find(object, name);
  const bool has_length = input::Find(object, length_name) != nullptr;
  if (ids == nullptr) return has_length ? LengthOf(object, length_name) : 0;
  if (!ids->IsArray()) return Invalid(name, ": got ", input::Show(*ids), ", needs a list");
  const int64_t count = ids->Size();
  KVCACHE_RETURN_IF_ERROR(internal::CheckRange(length_name, count, 0, kMaxRequestTokens));
  KVCACHE_ASSIGN_OR_RETURN(const int64_t stated,
                           has_length ? LengthOf(object, length_name) : count);
  if (stated != count)
    return Invalid(length_name, ": got ", stated, ", but ", name, " has ", count);
  for (const Json& item : ids->GetArray()) {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t id,
                             input::WholeNumber(name, item, INT32_MIN, INT32_MAX));
    tokens.push_back(static_cast<Token>(id));
  }
  return count;
}

absl::StatusOr<Request> RequestOf(const Json& object, int64_t line, int64_t tokens_per_hash) {
  Request request{.line = line, .tokens_per_hash = tokens_per_hash};
  if (input::Find(object, "hash_ids") == nullptr && input::Find(object, "token_ids") != nullptr) {
    KVCACHE_ASSIGN_OR_RETURN(request.input_length,
                             AddTokens(object, "token_ids", "input_length", request.token_ids));
    KVCACHE_ASSIGN_OR_RETURN(request.output_length, AddTokens(object, "output_token_ids",
                                                              "output_length", request.token_ids));
    return request;
  }
  KVCACHE_ASSIGN_OR_RETURN(request.input_length, LengthOf(object, "input_length"));
  KVCACHE_ASSIGN_OR_RETURN(request.output_length, LengthOf(object, "output_length"));
  const Json* ids = input::Find(object, "hash_ids");
  if (ids == nullptr || !ids->IsArray()) {
    return Invalid("hash_ids: got ", ids == nullptr ? "nothing" : input::Show(*ids),
                   ", needs a list, or token_ids in its place");
  }
  for (const Json& item : ids->GetArray()) {
    const Json id = input::AsInteger(item);
    if (id.IsNull()) {
      return Invalid("hash_ids: got ", input::Show(item), ", needs exact integers of 64 bits");
    }
    request.hash_ids.push_back(id.IsUint64() ? id.GetUint64() : id.GetInt64());
  }
  const int64_t needed = (request.input_length + tokens_per_hash - 1) / tokens_per_hash;
  if (std::ssize(request.hash_ids) != needed) {
    return Invalid("hash_ids: got ", request.hash_ids.size(), ", needs ", needed,
                   " for an input_length of ", request.input_length, ": one for each ",
                   tokens_per_hash, " tokens, unless --block-size says otherwise");
  }
  return request;
}

}  // namespace

absl::StatusOr<std::vector<Request>> ReadTrace(File& file, int64_t tokens_per_hash) {
  KVCACHE_RETURN_IF_ERROR(
      internal::CheckRange("--block-size", tokens_per_hash, 1, kMaxTokensPerHash));
  KVCACHE_ASSIGN_OR_RETURN(const std::string start, file.Start());
  if (const absl::Status other = input::RefuseOtherKinds(start, "JSON Lines"); !other.ok()) {
    return file.Error(other.message());
  }

  absl::StatusOr<std::string> piece;
  const auto next = [&]() -> std::string_view {
    piece = file.NextPiece(kMaxTraceBytes);
    return piece.ok() ? std::string_view(*piece) : "";
  };
  std::vector<Request> requests;
  const auto add = [&](int64_t line, const absl::StatusOr<input::JsonDocument>& object) {
    if (!object.ok()) {
      return file.Error("line ", line, ": ", object.status().message(),
                        "; a trace has one whole JSON object on each line",
                        start.starts_with('[') ? ", as `jq -c '.[]'` makes of an array" : "");
    }
    absl::StatusOr<Request> request = RequestOf(*object, line, tokens_per_hash);
    if (!request.ok()) return file.Error("line ", line, ": ", request.status().message());
    requests.push_back(*std::move(request));
    return absl::OkStatus();
  };
  const absl::Status parsed = input::ParseLines(next, add);
  KVCACHE_RETURN_IF_ERROR(piece.status());  // To the parser, a failed read was the end.
  KVCACHE_RETURN_IF_ERROR(parsed);
  if (requests.empty()) return file.Error("the trace has no requests");
  return requests;
}

}  // namespace kvcache::tools
