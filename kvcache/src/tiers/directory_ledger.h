#pragma once

#include "tiers/file.h"

namespace kvcache::internal {

inline constexpr std::string_view kRecordSuffix = ".kvr";
// A record that is being written. Its writer holds its flock, so one with none was abandoned.
inline constexpr std::string_view kDraftSuffix = ".kvr-draft";

// What a file counts for: its whole blocks.
int64_t ChargeFor(int64_t bytes);

// Makes it if it is not there. Returns 0 or an errno.
int MakeDirectory(const std::string& directory);

// The bytes that a directory's records take, kept in one small file for every process that shares
// them. While this object lives, no other adds, renames or evicts a record.
//
// Bytes are charged before they are written and refunded after they are gone, so a kill can only
// leave the count too high.
class DirectoryLedger {
 public:
  // As it is stored. Release 0.1.0 keeps `used` alone.
  struct Totals {
    int64_t used = 0;
    uint64_t id = 0;  // Another one means that the totals began anew.
    // The bytes of all names that have ever come and gone. They may wrap.
    uint64_t added = 0;
    uint64_t removed = 0;
  };

  // It makes the directory again if that has been deleted.
  explicit DirectoryLedger(const std::string& directory);
  ~DirectoryLedger();

  // 0, or the errno for which the lock is not held. Nothing else may be called then.
  int error() const { return error_; }
  const Totals& totals() const { return totals_; }
  // False if the disk has had no room for the totals, which then begin anew each time.
  bool is_saved() const { return is_saved_; }

  // Returns 0 or an errno.
  int Charge(int64_t bytes);
  void Refund(int64_t bytes);
  // A draft has become a record.
  void NoteRename(int64_t bytes);
  // For a listing that found `bytes`, and began when the totals were `start`. It may have missed
  // any name that came since, and seen any that went, so only a count that is certainly wrong
  // changes, and to the most that it can be.
  void Reconcile(const Totals& start, int64_t bytes);

 private:
  int Open(const std::string& directory);
  void Load();
  bool Save();

  File file_;
  int error_ = 0;
  Totals totals_;
  bool is_saved_ = true;
};

}  // namespace kvcache::internal
