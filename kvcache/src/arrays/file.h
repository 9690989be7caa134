#pragma once

#include <cstdint>
#include <istream>
#include <memory>
#include <string>

#include "errors.h"

namespace kvcache::input {

// A file or a pipe, whose errors start with its path. A pipe is read only as far as it is needed,
// so junk is refused from its first bytes.
class File {
 public:
  static constexpr int64_t kMaxPipeBytes = int64_t{1} << 30;

  // "-" is standard input.
  static absl::StatusOr<File> Open(const std::string& path, int64_t max_pipe_bytes = kMaxPipeBytes);
  static File InMemory(std::string name, std::string bytes);

  // `what` names the part being read, for the error if the file ends inside it.
  absl::Status Require(int64_t offset, int64_t bytes, const char* what);
  absl::Status Read(int64_t offset, int64_t bytes, const char* what, char* to);
  absl::StatusOr<std::string> Read(int64_t offset, int64_t bytes, const char* what);

  // Enough of the first bytes to tell what kind of file it is.
  absl::StatusOr<std::string> Start();
  absl::StatusOr<std::string> ReadAll(int64_t max_bytes);
  // A little-endian count of up to 8 bytes.
  absl::StatusOr<uint64_t> ReadCount(int64_t offset, int64_t bytes, const char* what);

  // Goes through the file once, keeping none of it: each call gives the next piece, and then "".
  // No other read may follow.
  absl::StatusOr<std::string> NextPiece(int64_t max_bytes);

  template <class... Pieces>
  absl::Status Error(const Pieces&... pieces) const {
    return internal::Invalid(path_, ": ", pieces...);
  }
  // A failure with the path before its message, and the same code.
  absl::Status Named(const absl::Status& status) const {
    return status.ok() ? status : internal::Prefixed(status, path_, ": ");
  }

 private:
  // Reads a pipe until it has given `end` bytes, or has ended.
  absl::Status Fill(int64_t end);
  absl::Status CheckSize(int64_t max_bytes) const;

  std::string path_;
  std::unique_ptr<std::istream> stream_;  // Null for bytes in memory.
  bool seekable_ = false;
  int64_t max_pipe_bytes_ = kMaxPipeBytes;
  std::string held_;    // Unless it is seekable, the bytes from `passed_` to `size_`.
  int64_t passed_ = 0;  // What NextPiece has given.
  int64_t size_ = 0;    // Of a pipe, so far.
};

}  // namespace kvcache::input
