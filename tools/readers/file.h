#pragma once

#include <cstdint>
#include <istream>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace kvcache::tools {

// A regular file, whose errors start with its path.
class File {
 public:
  static absl::StatusOr<File> Open(const std::string& path);
  static File InMemory(std::string name, const std::string& bytes);

  int64_t size() const { return size_; }

  // `what` names the part being read, for the error if the file ends inside it.
  absl::Status Require(int64_t offset, int64_t bytes, const char* what) const;
  absl::Status Read(int64_t offset, int64_t bytes, const char* what, char* to);
  absl::StatusOr<std::string> Read(int64_t offset, int64_t bytes, const char* what);

  template <class... Pieces>
  absl::Status Error(const Pieces&... pieces) const {
    return absl::InvalidArgumentError(absl::StrCat(path_, ": ", pieces...));
  }

 private:
  std::string path_;
  std::unique_ptr<std::istream> stream_;
  int64_t size_ = 0;
};

// UTF-8 or UTF-16 with any line ends. Every field that matters is ASCII, so any other character
// becomes '?'.
std::string ToAscii(const std::string& bytes);

uint64_t LittleEndian(const std::string& bytes);

}  // namespace kvcache::tools
