#include <map>

#include "absl/strings/str_join.h"
#include "kvcache/quant/status_macros.h"
#include "readers/stored_array.h"

namespace kvcache::tools {
namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr size_t kNamesShown = 8;

// The float tensors, by name.
absl::StatusOr<std::map<std::string, StoredArray>> ReadHeader(File& file) {
  KVCACHE_ASSIGN_OR_RETURN(const std::string length, file.Read(0, 8, "header"));
  if (LittleEndian(length) > kMaxHeaderBytes) {
    return file.Error("its header is over the limit of 100 MB");
  }
  const auto header_bytes = static_cast<int64_t>(LittleEndian(length));
  KVCACHE_ASSIGN_OR_RETURN(const std::string text, file.Read(8, header_bytes, "header"));
  nlohmann::json header = nlohmann::json::parse(text, nullptr, false);
  if (!header.is_object()) return file.Error("its header is not a JSON object");
  header.erase("__metadata__");

  const std::map<std::string, DType> types{
      {"BF16", DType::kBf16}, {"F16", DType::kFp16}, {"F32", DType::kFp32}, {"F64", DType::kFp32}};
  std::map<std::string, StoredArray> arrays;
  for (const auto& [name, entry] : header.items()) {
    if (!entry.is_object() || !entry["dtype"].is_string()) {
      return file.Error("tensor \"", name, "\" has no dtype");
    }
    const auto type = entry["dtype"].get<std::string>();
    if (!types.contains(type)) continue;
    StoredArray array{.dtype = types.at(type), .is_float64 = type == "F64"};
    KVCACHE_ASSIGN_OR_RETURN(array.shape, ParseShape(file, entry["shape"]));
    const std::vector<int64_t> range =
        ParseShape(file, entry["data_offsets"]).value_or(std::vector<int64_t>());
    if (range.size() != 2 || std::min(range[1] - range[0], kMaxArrayBytes + 1) != array.bytes()) {
      return file.Error("the data_offsets of tensor \"", name, "\" do not fit its shape");
    }
    array.offset = 8 + header_bytes + std::min(range[0], file.size());
    arrays.emplace(name, std::move(array));
  }
  return arrays;
}

}  // namespace

absl::StatusOr<NamedTensor> ReadSafetensors(File& file, const std::string& name) {
  KVCACHE_ASSIGN_OR_RETURN(const auto arrays, ReadHeader(file));
  if (arrays.empty()) return file.Error("it has no tensor of BF16, F16, F32 or F64");
  const auto chosen = !name.empty() ? arrays.find(name)
                                    : std::ranges::max_element(arrays, {}, [](const auto& entry) {
                                        return entry.second.bytes() / entry.second.value_bytes();
                                      });
  if (chosen == arrays.end()) {
    std::vector<std::string> names;
    for (const auto& entry : arrays) {
      if (names.size() < kNamesShown) names.push_back(entry.first);
    }
    return file.Error("it has no float tensor \"", name, "\"; it has ", absl::StrJoin(names, ", "),
                      arrays.size() > kNamesShown ? ", and more" : "");
  }
  KVCACHE_ASSIGN_OR_RETURN(Tensor tensor, Load(file, chosen->second));
  return NamedTensor{chosen->first, std::move(tensor)};
}

}  // namespace kvcache::tools
