#pragma once

#include <dirent.h>

#include <memory>
#include <set>

#include "tiers/directory_ledger.h"

namespace kvcache::internal {

// Lists a directory over and over, a few names at a time, so that no caller pays for all of it.
// Each round finds the least recently used records, removes abandoned drafts and corrects the
// ledger. For one thread at a time.
class DirectorySurvey {
 public:
  // `directory` must outlive it.
  explicit DirectorySurvey(const std::string& directory) : directory_(directory) {}

  // Reads up to that many names. Returns true if that ended a round.
  bool Advance(DirectoryLedger& ledger, int64_t names) { return Advance(ledger, names, nullptr); }

  // Removes the least recently used records until `bytes` are gone, and returns how many went. Its
  // work grows with `bytes`, and not with the directory. If all that the last round found have been
  // used or removed since, it takes the oldest of those that it can look at.
  int64_t Evict(DirectoryLedger& ledger, int64_t bytes);

 private:
  struct Record {
    std::pair<int64_t, int64_t> used_at;
    std::string name;

    friend auto operator<=>(const Record&, const Record&) = default;
  };
  struct Close {
    void operator()(DIR* listing) const { closedir(listing); }
  };
  struct Round {
    std::unique_ptr<DIR, Close> listing;
    pid_t process = 0;
    DirectoryLedger::Totals start{};
    int64_t bytes = 0;
    std::set<Record> oldest{};
  };

  // It adds the records that it finds to `found` too, if that is given.
  bool Advance(DirectoryLedger& ledger, int64_t names, std::set<Record>* found);
  void Visit(DirectoryLedger& ledger, const char* name, std::set<Record>* found);
  // Takes out the first, and returns its charge if it removed its file, or else 0.
  int64_t EvictIfUnused(DirectoryLedger& ledger, std::set<Record>& records);

  const std::string& directory_;
  Round round_;
  // Of the last whole round. A use only makes a file newer, so the first that is unchanged is still
  // the oldest of all.
  std::set<Record> oldest_;
};

}  // namespace kvcache::internal
