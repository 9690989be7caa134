#include "readers/file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <iostream>
#include <sstream>
#include <system_error>

#include "input/file_kind.h"
#include "kvcache/quant/status_macros.h"

namespace kvcache::tools {
namespace {

// Stops soon after `max_bytes`.
std::string Drain(std::istream& pipe, int64_t max_bytes) {
  std::string bytes;
  std::string piece(size_t{1} << 16, '\0');
  while (pipe && std::ssize(bytes) <= max_bytes) {
    bytes.append(piece, 0, pipe.read(piece.data(), std::ssize(piece)).gcount());
  }
  return bytes;
}

}  // namespace

absl::StatusOr<File> File::Open(const std::string& path, int64_t max_pipe_bytes) {
  const bool standard_input = path == "-";
  File file;
  file.path_ = standard_input ? "standard input" : path;
  const auto system_error = [&] { return file.Error(std::generic_category().message(errno)); };
  struct stat status{};
  if ((standard_input ? fstat(STDIN_FILENO, &status) : stat(path.c_str(), &status)) != 0) {
    return system_error();
  }
  if (S_ISDIR(status.st_mode)) return file.Error("got a folder, needs a file");
  if (S_ISCHR(status.st_mode) || S_ISBLK(status.st_mode)) {
    return file.Error("got a device, needs a file or a pipe");
  }
  if (!standard_input) {
    file.stream_ = std::make_unique<std::ifstream>(path, std::ios::binary);
    if (!*file.stream_) return system_error();
    file.size_ = status.st_size;
  }
  if (standard_input || !S_ISREG(status.st_mode)) {
    std::string bytes = Drain(standard_input ? std::cin : *file.stream_, max_pipe_bytes);
    if (std::ssize(bytes) > max_pipe_bytes) {
      return file.Error("the pipe has more than the limit of ", max_pipe_bytes, " bytes");
    }
    file = InMemory(file.path_, std::move(bytes));
  }
  if (file.size_ == 0) return file.Error("the file is empty");
  return file;
}

File File::InMemory(std::string name, std::string bytes) {
  File file;
  file.path_ = std::move(name);
  file.size_ = std::ssize(bytes);
  file.stream_ = std::make_unique<std::istringstream>(std::move(bytes));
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

absl::StatusOr<std::string> File::Start() {
  return Read(0, std::min<int64_t>(size_, input::kFileKindBytes), "start");
}

absl::StatusOr<std::string> File::ReadAll(int64_t max_bytes) {
  if (size_ > max_bytes) return Error("got ", size_, " bytes, needs at most ", max_bytes);
  return Read(0, size_, "text");
}

absl::StatusOr<uint64_t> File::ReadCount(int64_t offset, int64_t bytes, const char* what) {
  KVCACHE_ASSIGN_OR_RETURN(const std::string stored, Read(offset, bytes, what));
  uint64_t count = 0;
  for (size_t i = stored.size(); i-- > 0;) count = (count << 8) | static_cast<uint8_t>(stored[i]);
  return count;
}

}  // namespace kvcache::tools
