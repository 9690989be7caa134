#include "readers/trace.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "kvcache/quant/status_macros.h"

namespace kvcache::tools {
namespace {

using nlohmann::json;

template <class... Pieces>
absl::Status Cause(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

std::string Show(const json& value) {
  return value.is_structured() ? absl::StrCat("an ", value.type_name())
                               : value.dump().substr(0, 40);
}

// Data frames write whole numbers as 500.0.
bool IsWhole(const json& value) {
  if (!value.is_number_float()) return value.is_number();
  const auto number = value.get<double>();
  return number == std::floor(number) && std::abs(number) <= 0x1p53;
}

// Exporters quote numbers, above all 64-bit ids.
json Unquoted(const json& value) {
  if (!value.is_string()) return value.is_structured() ? json(value.type()) : value;
  const json number = json::parse(value.get<std::string>(), nullptr, false);
  return number.is_number() ? number : value;
}

absl::StatusOr<int64_t> LengthOf(const json& object, const char* field) {
  if (!object.contains(field)) return Cause(field, " is missing");
  const json value = Unquoted(object[field]);
  if (!IsWhole(value) || value.get<double>() < 0 || value.get<double>() > kMaxRequestTokens) {
    return Cause(field, " is ", Show(value), ", and must be a whole number from 0 to ",
                 kMaxRequestTokens);
  }
  return value.get<int64_t>();
}

absl::StatusOr<Request> ParseRequest(std::string_view line) {
  json object;
  try {
    object = json::parse(line);
  } catch (const json::parse_error& error) {
    return Cause("not valid JSON at column ", error.byte, "; each line must be one whole object");
  } catch (const json::out_of_range&) {
    return Cause("a number is too large");
  }
  if (!object.is_object()) {
    return Cause("it is ", Show(object), ", and each line must be one object");
  }
  Request request;
  KVCACHE_ASSIGN_OR_RETURN(request.input_length, LengthOf(object, "input_length"));
  KVCACHE_ASSIGN_OR_RETURN(request.output_length, LengthOf(object, "output_length"));
  if (!object["hash_ids"].is_array()) return Cause("hash_ids is missing, or is not a list");
  for (const json& item : object["hash_ids"]) {
    const json id = Unquoted(item);
    if (!IsWhole(id)) return Cause("hash_ids has ", Show(id), ", and must have whole numbers");
    request.hash_ids.push_back(id.is_number_unsigned() ? id.get<uint64_t>() : id.get<int64_t>());
  }
  const int64_t needed = (request.input_length + kTokensPerHash - 1) / kTokensPerHash;
  if (std::ssize(request.hash_ids) != needed) {
    return Cause("hash_ids has ", request.hash_ids.size(), " ids, and an input_length of ",
                 request.input_length, " needs ", needed, ", one for each 512 tokens");
  }
  return request;
}

}  // namespace

absl::StatusOr<std::vector<Request>> ReadTrace(File& file) {
  if (file.size() > kMaxTraceBytes) {
    return file.Error("the trace is over the limit of 1 GiB; split it");
  }
  KVCACHE_ASSIGN_OR_RETURN(const std::string bytes, file.Read(0, file.size(), "text"));
  if (bytes.starts_with("\x1F\x8B")) return file.Error("the trace is compressed; gunzip it first");
  const std::string text = ToAscii(bytes);
  if (text.starts_with('['))
    return file.Error(
        "line 1: the trace is one JSON array; `jq -c '.[]'` gives it a line for each request");

  std::vector<Request> requests;
  int64_t number = 1;
  for (size_t start = 0; start < text.size(); ++number) {
    const size_t end = std::min(text.find('\n', start), text.size());
    const std::string_view line = std::string_view(text).substr(start, end - start);
    start = end + 1;
    if (line.find_first_not_of(" \t\x1A") == std::string_view::npos) continue;
    absl::StatusOr<Request> request = ParseRequest(line);
    if (!request.ok()) return file.Error("line ", number, ": ", request.status().message());
    request->line = number;
    requests.push_back(*std::move(request));
  }
  if (requests.empty()) return file.Error("the trace has no requests");
  return requests;
}

}  // namespace kvcache::tools
