#include "readers/trace.h"

#include "input/file_kind.h"
#include "input/json.h"
#include "input/text.h"
#include "kvcache/quant/status_macros.h"

namespace kvcache::tools {
namespace {

using input::Json;

template <class... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

absl::StatusOr<int64_t> LengthOf(const Json& object, const char* name) {
  const Json* value = input::Find(object, name);
  if (value == nullptr) return Invalid(name, ": got nothing, needs a number");
  return input::WholeNumber(name, *value, 0, kMaxRequestTokens);
}

absl::StatusOr<Request> ParseRequest(std::string_view text, int64_t line) {
  const absl::StatusOr<Json> object = input::ParseObject(text);
  if (!object.ok()) {
    return Invalid(object.status().message(), "; a trace has one whole JSON object on each line",
                   text.starts_with('[') ? ", as `jq -c '.[]'` makes of an array" : "");
  }
  Request request{.line = line};
  KVCACHE_ASSIGN_OR_RETURN(request.input_length, LengthOf(*object, "input_length"));
  KVCACHE_ASSIGN_OR_RETURN(request.output_length, LengthOf(*object, "output_length"));
  const Json* ids = input::Find(*object, "hash_ids");
  if (ids == nullptr || !ids->is_array()) {
    return Invalid("hash_ids: got ", ids == nullptr ? "nothing" : input::Show(*ids),
                   ", needs a list");
  }
  for (const Json& item : *ids) {
    const Json id = input::AsInteger(item);
    if (id.is_null()) {
      return Invalid("hash_ids: got ", input::Show(item), ", needs exact integers of 64 bits");
    }
    request.hash_ids.push_back(id.get<uint64_t>());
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
  KVCACHE_ASSIGN_OR_RETURN(std::string bytes, file.ReadAll(kMaxTraceBytes));
  const std::string text = input::ToAscii(std::move(bytes));

  std::vector<Request> requests;
  std::string_view rest = text;
  for (int64_t number = 1; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (line.find_first_not_of(" \t") == std::string_view::npos) continue;
    absl::StatusOr<Request> request = ParseRequest(line, number);
    if (!request.ok()) return file.Error("line ", number, ": ", request.status().message());
    requests.push_back(*std::move(request));
  }
  if (requests.empty()) return file.Error("the trace has no requests");
  return requests;
}

}  // namespace kvcache::tools
