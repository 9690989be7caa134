#include "tiers/directory_survey.h"

#include <sys/file.h>
#include <sys/stat.h>

namespace kvcache::internal {
namespace {

// How many of the oldest records a round remembers.
constexpr size_t kRememberedRecords = 16384;
// How often one eviction may read further names, and how many each time.
constexpr int kSearches = 2;
constexpr int64_t kNamesInSearch = 512;
// How many remembered records it may find to be outdated before it searches.
constexpr int64_t kMostOutdated = 1024;

bool RemoveIfAbandoned(const std::string& draft) {
  const File file(draft, O_RDWR);
  return file.is_open() && flock(file.descriptor(), LOCK_EX | LOCK_NB) == 0 &&
         unlink(draft.c_str()) == 0;
}

std::pair<int64_t, int64_t> UseTimeOf(const struct stat& status) {
  return {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

}  // namespace

bool DirectorySurvey::Advance(DirectoryLedger& ledger, int64_t names, std::set<Record>* found) {
  // A forked child would share its parent's place in the listing.
  if (round_.listing == nullptr || round_.process != getpid() ||
      round_.start.id != ledger.totals().id) {
    round_ = {std::unique_ptr<DIR, Close>(opendir(directory_.c_str())), getpid(), ledger.totals()};
    if (round_.listing == nullptr) return true;
  }
  for (; names > 0; --names) {
    errno = 0;
    const dirent* entry = readdir(round_.listing.get());
    if (entry == nullptr) {
      if (errno == 0) ledger.Reconcile(round_.start, round_.bytes);
      oldest_ = std::exchange(round_, {}).oldest;
      return true;
    }
    Visit(ledger, entry->d_name, found);
  }
  return false;
}

void DirectorySurvey::Visit(DirectoryLedger& ledger, const char* name, std::set<Record>* found) {
  const bool is_record = std::string_view(name).ends_with(kRecordSuffix);
  struct stat status{};
  // Files of other names are not ours.
  if ((!is_record && !std::string_view(name).ends_with(kDraftSuffix)) ||
      fstatat(dirfd(round_.listing.get()), name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
      !S_ISREG(status.st_mode)) {
    return;
  }
  const int64_t charge = ChargeFor(status.st_size);
  round_.bytes += charge;
  if (is_record) {
    const Record record{UseTimeOf(status), name};
    if (found != nullptr) found->insert(record);
    round_.oldest.insert(record);
    if (round_.oldest.size() > kRememberedRecords) round_.oldest.erase(--round_.oldest.end());
  } else if (RemoveIfAbandoned(directory_ + "/" + name)) {
    round_.bytes -= charge;
    ledger.Refund(charge);
  }
}

int64_t DirectorySurvey::Evict(DirectoryLedger& ledger, int64_t bytes) {
  // A round that ends here may find that there is room after all.
  const int64_t before = ledger.totals().used;
  int64_t evicted = 0;
  const auto freed = [&] { return std::max(evicted, before - ledger.totals().used); };
  const auto evict_from = [&](std::set<Record>& records) {
    for (int64_t outdated = 0; freed() < bytes && !records.empty() && outdated < kMostOutdated;) {
      const int64_t charge = EvictIfUnused(ledger, records);
      evicted += charge;
      outdated += charge == 0 ? 1 : 0;
    }
  };
  evict_from(oldest_);
  std::set<Record> just_found;
  for (int search = 0; search < kSearches && freed() < bytes; ++search) {
    // Every record counts for a block, so even the smallest ones can make up what is lacking.
    const int64_t names = kNamesInSearch + (bytes - freed()) / ChargeFor(1);
    if (Advance(ledger, names, &just_found)) evict_from(oldest_);
  }
  evict_from(round_.oldest);
  evict_from(just_found);
  return freed();
}

int64_t DirectorySurvey::EvictIfUnused(DirectoryLedger& ledger, std::set<Record>& records) {
  const Record record = std::move(records.extract(records.begin()).value());
  const std::string path = directory_ + "/" + record.name;
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0 || UseTimeOf(status) != record.used_at ||
      unlink(path.c_str()) != 0) {
    return 0;
  }
  ledger.Refund(ChargeFor(status.st_size));
  return ChargeFor(status.st_size);
}

}  // namespace kvcache::internal
