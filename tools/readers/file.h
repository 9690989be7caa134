#pragma once

#include <cstdint>
#include <istream>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace kvcache::tools {

// A file or a pipe, whose errors start with its path.
class File {
 public:
  static constexpr int64_t kMaxPipeBytes = int64_t{1} << 30;

  // "-" is standard input. A pipe is read to its end, which must come within `max_pipe_bytes`.
  static absl::StatusOr<File> Open(const std::string& path, int64_t max_pipe_bytes = kMaxPipeBytes);
  static File InMemory(std::string name, std::string bytes);

  int64_t size() const { return size_; }

  // `what` names the part being read, for the error if the file ends inside it.
  absl::Status Require(int64_t offset, int64_t bytes, const char* what) const;
  absl::Status Read(int64_t offset, int64_t bytes, const char* what, char* to);
  absl::StatusOr<std::string> Read(int64_t offset, int64_t bytes, const char* what);

  // Enough of the first bytes to tell what kind of file it is.
  absl::StatusOr<std::string> Start();
  absl::StatusOr<std::string> ReadAll(int64_t max_bytes);
  // A little-endian count of up to 8 bytes.
  absl::StatusOr<uint64_t> ReadCount(int64_t offset, int64_t bytes, const char* what);

  template <class... Pieces>
  absl::Status Error(const Pieces&... pieces) const {
    return absl::InvalidArgumentError(absl::StrCat(path_, ": ", pieces...));
  }

 private:
  std::string path_;
  std::unique_ptr<std::istream> stream_;
  int64_t size_ = 0;
};

}  // namespace kvcache::tools
