#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

namespace kvcache::internal {

// An open file. A call that fails leaves its reason in errno.
class File {
 public:
  File() = default;
  // O_NONBLOCK does nothing to a file, but keeps a stray pipe from hanging the caller.
  File(const std::string& path, int flags)
      : descriptor_(open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666)) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File() {
    const int error = errno;
    if (is_open()) close(descriptor_);
    errno = error;
  }

  bool is_open() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }

  // Both start at the file's first byte, and fail unless they move every byte.
  bool Read(std::span<uint8_t> bytes) const { return Move(pread, bytes); }
  bool Write(std::span<const uint8_t> bytes) const { return Move(pwrite, bytes); }

 private:
  template <class Call, class Bytes>
  bool Move(const Call& call, Bytes bytes) const {
    for (size_t done = 0; done < bytes.size();) {
      const ssize_t moved = call(descriptor_, &bytes[done], bytes.size() - done, done);
      if (moved == 0) errno = ENODATA;
      if (moved <= 0 && errno != EINTR) return false;
      if (moved > 0) done += moved;
    }
    return true;
  }

  int descriptor_ = -1;
};

}  // namespace kvcache::internal
