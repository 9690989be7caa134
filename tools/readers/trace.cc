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

absl::StatusOr<Request> RequestOf(const Json& object, int64_t line) {
  Request request{.line = line};
  KVCACHE_ASSIGN_OR_RETURN(request.input_length, LengthOf(object, "input_length"));
  KVCACHE_ASSIGN_OR_RETURN(request.output_length, LengthOf(object, "output_length"));
  const Json* ids = input::Find(object, "hash_ids");
  if (ids == nullptr || !ids->IsArray()) {
    return Invalid("hash_ids: got ", ids == nullptr ? "nothing" : input::Show(*ids),
                   ", needs a list");
  }
  for (const Json& item : ids->GetArray()) {
    const Json id = input::AsInteger(item);
    if (id.IsNull()) {
      return Invalid("hash_ids: got ", input::Show(item), ", needs exact integers of 64 bits");
    }
    request.hash_ids.push_back(id.IsUint64() ? id.GetUint64() : id.GetInt64());
  }
  const int64_t needed = (request.input_length + kTokensPerHash - 1) / kTokensPerHash;
  if (std::ssize(request.hash_ids) != needed) {
    return Invalid("hash_ids: got ", request.hash_ids.size(), ", needs ", needed,
                   " for an input_length of ", request.input_length, ": one for each 512 tokens");
  }
  return request;
}

}  // namespace

absl::StatusOr<std::vector<Request>> ReadTrace(File& file) {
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
    absl::StatusOr<Request> request = RequestOf(*object, line);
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
