#include "readers/file.h"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <sstream>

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

uint64_t LittleEndian(const std::string& bytes) {
  uint64_t value = 0;
  for (size_t i = bytes.size(); i-- > 0;) value = (value << 8) | static_cast<uint8_t>(bytes[i]);
  return value;
}

}  // namespace kvcache::tools
