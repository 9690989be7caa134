#pragma once

#include <mutex>

#include "tiers/file.h"

namespace kvcache::internal {

inline constexpr std::string_view kRecordSuffix = ".kvr";
// A record that is being written. Its writer holds its flock, so one with none was abandoned.
inline constexpr std::string_view kDraftSuffix = ".kvr-draft";

// What a file counts for: its whole blocks.
int64_t ChargeFor(int64_t bytes);

// The bytes that a directory's records take, kept in one small file for every process that shares
// them. While this object lives, no other adds, renames or evicts a record.
//
// Bytes are charged before they are written and refunded after they are gone, so a kill can only
// leave the count too high. It is taken afresh from the files whenever it says that they are full.
class DirectoryBudget {
 public:
  // `threads` spares the threads of one process from polling the file's lock.
  DirectoryBudget(const std::string& directory, int64_t capacity, std::mutex& threads);
  ~DirectoryBudget();

  // 0, or the errno for which the lock is not held.
  int error() const { return error_; }

  // Evicts if it must. Returns 0 or an errno.
  int Charge(int64_t bytes);
  void Refund(int64_t bytes);

  // Removes abandoned drafts, and the oldest records if `incoming` more bytes would not fit.
  void Recount(int64_t incoming = 0);
  // For a disk that filled before the directory did: evicts as if the directory had.
  void Shrink();

 private:
  void Recount(int64_t incoming, bool disk_is_full);
  bool Save();

  const std::string& directory_;
  int64_t capacity_;
  std::scoped_lock<std::mutex> threads_;
  File ledger_;
  int error_ = 0;
  int64_t used_ = -1;  // Negative if unknown.
};

}  // namespace kvcache::internal
