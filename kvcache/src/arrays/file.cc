#include "arrays/file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <iostream>
#include <system_error>

#include "model/file_kind.h"

namespace kvcache::input {
namespace {

constexpr int64_t kPieceBytes = int64_t{1} << 16;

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
  file.stream_ = standard_input ? std::make_unique<std::istream>(std::cin.rdbuf())
                                : std::make_unique<std::ifstream>(path, std::ios::binary);
  if (!*file.stream_) return system_error();
  file.seekable_ = !standard_input && S_ISREG(status.st_mode);
  file.size_ = file.seekable_ ? status.st_size : 0;
  file.max_pipe_bytes_ = max_pipe_bytes;
  KVCACHE_RETURN_IF_ERROR(file.Fill(kPieceBytes));
  if (file.size_ == 0) return file.Error("the file is empty");
  return file;
}

File File::InMemory(std::string name, std::string bytes) {
  File file;
  file.path_ = std::move(name);
  file.size_ = std::ssize(bytes);
  file.held_ = std::move(bytes);
  return file;
}

absl::Status File::Fill(int64_t end) {
  while (!seekable_ && stream_ != nullptr && *stream_ && size_ < end) {
    const size_t before = held_.size();
    held_.resize(before + kPieceBytes);
    const int64_t count = stream_->read(&held_[before], kPieceBytes).gcount();
    held_.resize(before + count);
    size_ += count;
    if (size_ > max_pipe_bytes_) {
      return Error("the pipe has more than the limit of ", max_pipe_bytes_, " bytes");
    }
  }
  return absl::OkStatus();
}

absl::Status File::CheckSize(int64_t max_bytes) const {
  if (size_ <= max_bytes) return absl::OkStatus();
  return Error("got ", size_, " bytes, needs at most ", max_bytes);
}

absl::Status File::Require(int64_t offset, int64_t bytes, const char* what) {
  KVCACHE_RETURN_IF_ERROR(Fill(offset + bytes));
  if (offset <= size_ && bytes <= size_ - offset) return absl::OkStatus();
  return Error("the file is cut short: it has ", size_, " bytes, and its ", what, " needs ", bytes,
               " from byte ", offset);
}

absl::Status File::Read(int64_t offset, int64_t bytes, const char* what, char* to) {
  KVCACHE_RETURN_IF_ERROR(Require(offset, bytes, what));
  if (!seekable_) {
    held_.copy(to, bytes, offset - passed_);
  } else if (!stream_->seekg(offset).read(to, bytes)) {
    return Error("could not read its ", what);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::Read(int64_t offset, int64_t bytes, const char* what) {
  KVCACHE_RETURN_IF_ERROR(Require(offset, bytes, what));
  std::string text(bytes, '\0');
  KVCACHE_RETURN_IF_ERROR(Read(offset, bytes, what, text.data()));
  return text;
}

absl::StatusOr<std::string> File::Start() {
  return Read(0, std::min<int64_t>(size_, kFileKindBytes), "start");
}

absl::StatusOr<std::string> File::ReadAll(int64_t max_bytes) {
  KVCACHE_RETURN_IF_ERROR(Fill(max_bytes + 1));
  KVCACHE_RETURN_IF_ERROR(CheckSize(max_bytes));
  return Read(0, size_, "text");
}

absl::StatusOr<std::string> File::NextPiece(int64_t max_bytes) {
  KVCACHE_RETURN_IF_ERROR(Fill(passed_ + kPieceBytes));
  KVCACHE_RETURN_IF_ERROR(CheckSize(max_bytes));
  KVCACHE_ASSIGN_OR_RETURN(std::string piece,
                           Read(passed_, std::min(kPieceBytes, size_ - passed_), "text"));
  passed_ += std::ssize(piece);
  held_.erase(0, piece.size());
  return piece;
}

absl::StatusOr<uint64_t> File::ReadCount(int64_t offset, int64_t bytes, const char* what) {
  KVCACHE_ASSIGN_OR_RETURN(const std::string stored, Read(offset, bytes, what));
  uint64_t count = 0;
  for (size_t i = stored.size(); i-- > 0;) count = (count << 8) | static_cast<uint8_t>(stored[i]);
  return count;
}

}  // namespace kvcache::input
