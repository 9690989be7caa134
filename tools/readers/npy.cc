#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "kvcache/quant/status_macros.h"
#include "readers/stored_array.h"

namespace kvcache::tools {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int64_t kMaxHeaderBytes = 65536;

// The header is a Python dict, a few spellings away from JSON. Python 2 wrote sizes as 64L.
nlohmann::json ParseHeader(std::string text) {
  std::erase_if(text, [](char letter) { return absl::ascii_isspace(letter) || letter == 'L'; });
  text = absl::StrReplaceAll(text, {{"'", "\""},
                                    {"(", "["},
                                    {",)", "]"},
                                    {")", "]"},
                                    {",}", "}"},
                                    {"True", "true"},
                                    {"False", "false"}});
  return nlohmann::json::parse(text, nullptr, false);
}

absl::Status SetDType(const File& file, const nlohmann::json& descr, StoredArray& array) {
  if (!descr.is_string()) return file.Error("it holds records, and plain numbers are needed");
  const auto text = descr.get<std::string>();
  const bool has_order = text.find_first_of("<>|=") == 0;
  const std::string type = text.substr(has_order ? 1 : 0);
  const std::map<std::string, DType> types{{"f2", DType::kFp16},  {"f4", DType::kFp32},
                                           {"f8", DType::kFp32},  {"i4", DType::kInt32},
                                           {"i8", DType::kInt64}, {"u1", DType::kUint8}};
  if (type == "V2") {
    return file.Error(
        "its dtype is two raw bytes, which is how NumPy saves bfloat16; save it as float32");
  }
  if (!types.contains(type)) {
    return file.Error("its dtype is '", text, "', and float16, float32 or float64 is needed");
  }
  array.dtype = types.at(type);
  array.is_float64 = type == "f8";
  array.big_endian = text.starts_with('>');
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Tensor> ReadNpy(File& file) {
  KVCACHE_ASSIGN_OR_RETURN(const std::string start,
                           file.Read(0, std::min<int64_t>(file.size(), 8), "start"));
  if (start.size() < 8) return file.Error("not a .npy or .safetensors file");
  if (start.starts_with("PK")) {
    return file.Error("this is a zip archive, such as .npz or .pt; save one array with numpy.save");
  }
  if (!start.starts_with(kMagic)) return file.Error("not a .npy or .safetensors file");
  const int version = static_cast<uint8_t>(start[6]);
  if (version < 1 || version > 3) {
    return file.Error("its .npy version is ", version, ", and 1 to 3 can be read");
  }

  const int64_t length_bytes = version == 1 ? 2 : 4;
  KVCACHE_ASSIGN_OR_RETURN(const std::string length, file.Read(8, length_bytes, "header"));
  const auto header_bytes = static_cast<int64_t>(LittleEndian(length));
  if (header_bytes > kMaxHeaderBytes) return file.Error("its header is over the limit of 64 KiB");
  KVCACHE_ASSIGN_OR_RETURN(const std::string text,
                           file.Read(8 + length_bytes, header_bytes, "header"));
  nlohmann::json header = ParseHeader(text);
  if (!header.is_object() || !header.contains("descr") || !header["fortran_order"].is_boolean()) {
    return file.Error("its header is not a dict with descr, fortran_order and shape");
  }

  StoredArray array{.fortran_order = header["fortran_order"].get<bool>(),
                    .offset = 8 + length_bytes + header_bytes};
  KVCACHE_RETURN_IF_ERROR(SetDType(file, header["descr"], array));
  KVCACHE_ASSIGN_OR_RETURN(array.shape, ParseShape(file, header["shape"]));
  return Load(file, array);
}

}  // namespace kvcache::tools
