#include "arrays/safetensors.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "kvcache/quant/status_macros.h"

namespace kvcache::input {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr size_t kNamesShown = 8;
constexpr size_t kNameBytesShown = 100;

// Nothing for a tensor that is not of floats.
absl::StatusOr<std::optional<StoredArray>> ParseEntry(const Json& entry, int64_t data_start) {
  static const std::map<std::string, DType> kTypes{
      {"BF16", DType::kBf16}, {"F16", DType::kFp16}, {"F32", DType::kFp32}, {"F64", DType::kFp32}};
  const Json* dtype = Find(entry, "dtype");
  if (dtype == nullptr || !dtype->IsString()) return absl::InvalidArgumentError("it has no dtype");
  const auto type = kTypes.find(std::string(TextOf(*dtype)));
  if (type == kTypes.end()) return std::nullopt;
  StoredArray array{.dtype = type->second, .is_float64 = type->first == "F64"};
  KVCACHE_ASSIGN_OR_RETURN(array.shape, SizesOf(entry, "shape"));
  KVCACHE_ASSIGN_OR_RETURN(const std::vector<int64_t> range, SizesOf(entry, "data_offsets"));
  if (range.size() != 2 || std::min(range[1] - range[0], kMaxArrayBytes + 1) != array.bytes()) {
    return absl::InvalidArgumentError("its data_offsets do not fit its shape");
  }
  array.offset = data_start + range[0];
  return array;
}

}  // namespace

// The format has no mark: only a length, which fits in half its bytes, and then JSON.
bool IsSafetensors(std::string_view start) {
  return start.size() > kLengthBytes && start.substr(4, 4) == std::string(4, '\0') &&
         (start[kLengthBytes] == '{' || absl::ascii_isspace(start[kLengthBytes]));
}

absl::StatusOr<StoredArrays> ReadSafetensorsHeader(File& file) {
  KVCACHE_ASSIGN_OR_RETURN(const uint64_t length, file.ReadCount(0, kLengthBytes, "header"));
  if (length > kMaxJsonBytes) return file.Error("its header is over the limit of 16 MiB");
  const auto header_bytes = static_cast<int64_t>(length);
  KVCACHE_ASSIGN_OR_RETURN(const std::string text, file.Read(kLengthBytes, header_bytes, "header"));
  const absl::StatusOr<JsonDocument> header = ParseObject(text);
  if (!header.ok()) return file.Error("header: ", header.status().message());

  StoredArrays arrays;
  for (const auto& [name, entry] : MembersOf(*header)) {
    if (TextOf(name) == "__metadata__") continue;
    const auto parsed = ParseEntry(entry, kLengthBytes + header_bytes);
    if (!parsed.ok()) return file.Error("tensor ", Show(name), ": ", parsed.status().message());
    if (const std::optional<StoredArray>& array = *parsed)
      arrays[std::string(TextOf(name))] = *array;
  }
  if (arrays.empty()) return file.Error("it has no tensor of BF16, F16, F32 or F64");
  return arrays;
}

absl::StatusOr<StoredArray> FindTensor(const File& file, const StoredArrays& arrays,
                                       const std::string& name) {
  if (const auto found = arrays.find(name); found != arrays.end()) return found->second;
  std::vector<std::string> names;
  for (const auto& entry : arrays) {
    if (names.size() < kNamesShown) names.push_back(entry.first.substr(0, kNameBytesShown));
  }
  return file.Error("it has no tensor \"", name, "\" of BF16, F16, F32 or F64; it has ",
                    absl::StrJoin(names, ", "), arrays.size() > kNamesShown ? ", and more" : "");
}

}  // namespace kvcache::input
