#include "readers/file.h"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/str_replace.h"
#include "kvcache/quant/status_macros.h"

namespace kvcache::tools {

absl::StatusOr<File> File::Open(const std::string& path) {
  File file;
  file.path_ = path;
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(path, error);
  if (error) return file.Error(error.message());
  if (!is_regular_file(status)) return file.Error("not a regular file");
  file.size_ = static_cast<int64_t>(std::filesystem::file_size(path, error));
  file.stream_ = std::make_unique<std::ifstream>(path, std::ios::binary);
  if (!*file.stream_) return file.Error(std::generic_category().message(errno));
  if (file.size_ == 0) return file.Error("the file is empty");
  return file;
}

File File::InMemory(std::string name, const std::string& bytes) {
  File file;
  file.path_ = std::move(name);
  file.stream_ = std::make_unique<std::istringstream>(bytes);
  file.size_ = std::ssize(bytes);
  return file;
}

absl::Status File::Require(int64_t offset, int64_t bytes, const char* what) const {
  if (offset <= size_ && bytes <= size_ - offset) return absl::OkStatus();
  return Error("the file is cut short: it has ", size_, " bytes, and its ", what, " needs ", bytes,
               " from byte ", offset);
}

absl::Status File::Read(int64_t offset, int64_t bytes, const char* what, char* to) {
  KVCACHE_RETURN_IF_ERROR(Require(offset, bytes, what));
  if (!stream_->seekg(offset).read(to, bytes)) return Error("could not read its ", what);
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::Read(int64_t offset, int64_t bytes, const char* what) {
  KVCACHE_RETURN_IF_ERROR(Require(offset, bytes, what));
  std::string text(bytes, '\0');
  KVCACHE_RETURN_IF_ERROR(Read(offset, bytes, what, text.data()));
  return text;
}

std::string ToAscii(const std::string& bytes) {
  const bool little =
      bytes.starts_with("\xFF\xFE") || (bytes.size() > 1 && bytes[0] != 0 && bytes[1] == 0);
  const bool big =
      bytes.starts_with("\xFE\xFF") || (bytes.size() > 1 && bytes[0] == 0 && bytes[1] != 0);
  const size_t width = little || big ? 2 : 1;
  std::string text;
  for (size_t i = 0; i + width <= bytes.size(); i += width) {
    uint32_t unit = static_cast<uint8_t>(bytes[big ? i + 1 : i]);
    if (width == 2) unit |= static_cast<uint8_t>(bytes[big ? i : i + 1]) << 8;
    if (width == 1 && bytes.compare(i, 3, "\xEF\xBB\xBF") == 0) {
      i += 2;  // Files joined end to end have a byte order mark each.
    } else if (unit != 0xFEFF) {
      text += unit < 0x80 && unit != 0 ? static_cast<char>(unit) : '?';
    }
  }
  return absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
}

uint64_t LittleEndian(const std::string& bytes) {
  uint64_t value = 0;
  for (size_t i = bytes.size(); i-- > 0;) value = (value << 8) | static_cast<uint8_t>(bytes[i]);
  return value;
}

}  // namespace kvcache::tools
