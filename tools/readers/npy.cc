#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "arrays/stored_array.h"
#include "kvcache/quant/status_macros.h"
#include "readers/array.h"

namespace kvcache::tools {
namespace {

using input::StoredArray;

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int64_t kStartBytes = 8;  // With the version.
constexpr uint64_t kMaxHeaderBytes = 65536;

// The header is a Python dict, a few spellings away from JSON. Python 2 wrote sizes as 64L.
absl::StatusOr<input::JsonDocument> ParseHeader(std::string text) {
  std::erase_if(text, [](char letter) { return absl::ascii_isspace(letter) || letter == 'L'; });
  text = absl::StrReplaceAll(text, {{"'", "\""},
                                    {"(", "["},
                                    {",)", "]"},
                                    {")", "]"},
                                    {",}", "}"},
                                    {"True", "true"},
                                    {"False", "false"}});
  return input::ParseObject(text);
}

absl::Status SetDType(const File& file, const input::Json& descr, StoredArray& array) {
  if (!descr.IsString()) return file.Error("got a structured array, needs plain numbers");
  const std::string text(input::TextOf(descr));
  const bool has_order = text.find_first_of("<>|=") == 0;
  const std::string type = text.substr(has_order ? 1 : 0);
  const std::map<std::string, DType> types{{"f2", DType::kFp16},  {"f4", DType::kFp32},
                                           {"f8", DType::kFp32},  {"i4", DType::kInt32},
                                           {"i8", DType::kInt64}, {"u1", DType::kUint8}};
  if (type == "V2") {
    return file.Error(
        "its dtype is two raw bytes, which is how NumPy saves bfloat16; save it as float32, or as "
        ".safetensors");
  }
  if (!types.contains(type)) {
    return file.Error("dtype: got ", type == "O" ? "pickled objects" : input::Show(descr),
                      ", needs float16, float32 or float64");
  }
  array.dtype = types.at(type);
  array.is_float64 = type == "f8";
  array.big_endian = text.starts_with('>');
  return absl::OkStatus();
}

}  // namespace

bool IsNpy(std::string_view start) { return start.starts_with(kMagic); }

absl::StatusOr<Tensor> ReadNpy(File& file) {
  KVCACHE_ASSIGN_OR_RETURN(const std::string start, file.Read(0, kStartBytes, "header"));
  if (!IsNpy(start)) return file.Error("not a .npy file");
  const int version = static_cast<uint8_t>(start[kMagic.size()]);
  if (version < 1 || version > 3) {
    return file.Error("got .npy version ", version, ", needs 1 to 3");
  }

  const int64_t length_bytes = version == 1 ? 2 : 4;
  KVCACHE_ASSIGN_OR_RETURN(const uint64_t length,
                           file.ReadCount(kStartBytes, length_bytes, "header"));
  if (length > kMaxHeaderBytes) return file.Error("its header is over the limit of 64 KiB");
  const int64_t header_start = kStartBytes + length_bytes;
  KVCACHE_ASSIGN_OR_RETURN(const std::string text,
                           file.Read(header_start, static_cast<int64_t>(length), "header"));
  const input::JsonDocument header = ParseHeader(text).value_or(input::JsonDocument());
  const input::Json* descr = input::Find(header, "descr");
  const input::Json* fortran_order = input::Find(header, "fortran_order");
  if (descr == nullptr || fortran_order == nullptr || !fortran_order->IsBool()) {
    return file.Error("its header is not a dict with descr, fortran_order and shape");
  }
  const absl::StatusOr<std::vector<int64_t>> shape = SizesOf(header, "shape");
  if (!shape.ok()) return file.Error(shape.status().message());

  StoredArray array{.fortran_order = fortran_order->IsTrue(),
                    .shape = *shape,
                    .offset = header_start + std::ssize(text)};
  KVCACHE_RETURN_IF_ERROR(SetDType(file, *descr, array));
  return Load(file, array);
}

}  // namespace kvcache::tools
