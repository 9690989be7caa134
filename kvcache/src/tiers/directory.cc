// One file a key. It is written under a draft's name and then renamed, so a kill leaves only whole
// records. Nothing is synced: what a power cut tears fails its checksum.

#include <sys/file.h>
#include <sys/stat.h>

#include <mutex>
#include <random>

#include "errors.h"
#include "kvcache/byte_size.h"
#include "tiers/back_ends.h"
#include "tiers/directory_survey.h"
#include "tiers/store_call.h"

namespace kvcache::internal {
namespace {

// How far each put takes the survey. A round then ends long before the last one's records run out.
constexpr int64_t kNamesInPut = 32;
// Opening surveys it all, but lets other processes write after each so many.
constexpr int64_t kNamesInTurn = 256;
// A put may find the disk full, or the directory deleted under it.
constexpr int kTriesInPut = 3;

bool IsDiskFull(int error) { return error == ENOSPC || error == EDQUOT; }

void FailWith(StoreItem& item, int error) {
  KeyStatus status = KeyStatus::kFailed;
  if (IsDiskFull(error) || error == EFBIG) status = KeyStatus::kFull;
  if (error == ETIMEDOUT) status = KeyStatus::kTimedOut;
  Fail(item, status, std::generic_category().message(error));
}

// The time of last use is kept as the time of modification. The kernel's own is too coarse to tell
// the keys of one call apart.
class UseClock {
 public:
  void Touch(const File& file) {
    using namespace std::chrono;
    last_ = std::max<nanoseconds>(system_clock::now().time_since_epoch(), last_ + 1ns);
    const timespec times[2] = {{.tv_nsec = UTIME_OMIT}, {last_ / 1s, (last_ % 1s).count()}};
    // Only a file's owner may choose the time.
    if (futimens(file.descriptor(), times) != 0) futimens(file.descriptor(), nullptr);
  }

 private:
  std::chrono::nanoseconds last_{};
};

class Directory final : public RecordStore {
 public:
  Directory(std::string path, int64_t capacity) : path_(std::move(path)), capacity_(capacity) {}

  // Counts the records, and evicts those past the capacity. Returns 0 or an errno.
  int Prepare() {
    for (bool counted = false;;) {
      DirectoryLedger ledger(path_);
      // A full disk still serves what it has.
      if (ledger.error() != 0) return IsDiskFull(ledger.error()) ? 0 : ledger.error();
      if (!counted) {
        // With no room for the ledger, each turn would start a new round.
        counted = survey_.Advance(ledger, kNamesInTurn) || !ledger.is_saved();
        continue;
      }
      const int64_t excess =
          std::min(ledger.totals().used - capacity_, kNamesInTurn * ChargeFor(1));
      if (excess <= 0 || survey_.Evict(ledger, excess) == 0) return 0;
    }
  }

  void Put(std::span<StoreItem> items) override {
    UseClock clock;
    for (StoreItem& item : items) {
      int error = Write(item, clock);
      for (int tries = 1; tries < kTriesInPut && MayRetry(item, error); ++tries) {
        error = Write(item, clock);
      }
      item.status = KeyStatus::kOk;
      if (error != 0) FailWith(item, error);
    }
  }

  void Get(std::span<StoreItem> items) override { Read(items, true); }
  void Exists(std::span<StoreItem> items) override { Read(items, false); }
  std::string Name() const override { return "file://" + path_; }

 private:
  // Returns "" for a key that could name a file elsewhere.
  std::string PathOf(const StoreItem& item) const {
    return IsStoreKey(item.key) ? absl::StrCat(path_, "/", item.key, Text(kRecordSuffix)) : "";
  }

  // A disk that fills before the directory does makes it evict as if it were full itself.
  bool MayRetry(const StoreItem& item, int error) {
    if (!IsDiskFull(error)) return error == ENOENT;
    const std::scoped_lock lock(threads_);
    DirectoryLedger ledger(path_);
    return ledger.error() == 0 && survey_.Evict(ledger, ChargeFor(std::ssize(item.bytes))) > 0;
  }

  // Evicts if it must. Returns 0 or an errno.
  int Charge(DirectoryLedger& ledger, int64_t charge) {
    if (ledger.error() != 0) return ledger.error();
    survey_.Advance(ledger, kNamesInPut);
    // One that is far past its capacity shrinks with each put, so that none pays for it all.
    const int64_t lacking = std::min(ledger.totals().used + charge - capacity_, 2 * charge);
    if (lacking > 0 && survey_.Evict(ledger, lacking) < lacking) return EFBIG;
    return ledger.Charge(charge);
  }

  int Write(const StoreItem& item, UseClock& clock) {
    const std::string path = PathOf(item);
    const int64_t charge = ChargeFor(std::ssize(item.bytes));
    if (path.empty()) return EINVAL;
    if (charge > capacity_) return EFBIG;

    std::string draft_path;
    File draft;
    int error = 0;
    {
      const std::scoped_lock lock(threads_);
      DirectoryLedger ledger(path_);
      if (const int refused = Charge(ledger, charge); refused != 0) return refused;
      draft_path = absl::StrCat(path_, "/", getpid(), "-", names_(), Text(kDraftSuffix));
      draft = File(draft_path, O_WRONLY | O_CREAT | O_EXCL);
      // It has its lock and its size before another process can count it.
      if (!draft.is_open() || flock(draft.descriptor(), LOCK_EX | LOCK_NB) != 0 ||
          ftruncate(draft.descriptor(), std::ssize(item.bytes)) != 0) {
        error = errno;
        if (draft.is_open()) unlink(draft_path.c_str());
        ledger.Refund(charge);
        return error;
      }
    }
    if (!draft.Write(item.bytes)) error = errno;
    clock.Touch(draft);

    const std::scoped_lock lock(threads_);
    DirectoryLedger ledger(path_);
    // The survey removes the draft, once it is closed.
    if (ledger.error() != 0) return ledger.error();
    struct stat replaced{};
    const bool replaces = lstat(path.c_str(), &replaced) == 0 && S_ISREG(replaced.st_mode);
    if (error == 0 && rename(draft_path.c_str(), path.c_str()) != 0) error = errno;
    if (error != 0) {
      if (unlink(draft_path.c_str()) == 0) ledger.Refund(charge);
      return error;
    }
    ledger.NoteRename(charge);
    if (replaces) ledger.Refund(ChargeFor(replaced.st_size));
    return 0;
  }

  void Read(std::span<StoreItem> items, bool wants_bytes) const {
    UseClock clock;
    for (StoreItem& item : items) {
      const File file(PathOf(item), O_RDONLY);
      struct stat status{};
      if (!file.is_open() && errno == ENOENT) {
        item.status = KeyStatus::kMissing;
      } else if (!file.is_open() || fstat(file.descriptor(), &status) != 0 ||
                 (wants_bytes && !file.Read(item.bytes.first(
                                     std::min<size_t>(item.bytes.size(), status.st_size))))) {
        FailWith(item, errno);
      } else {
        item.status = KeyStatus::kOk;
        if (wants_bytes) item.size = status.st_size;
        clock.Touch(file);
      }
    }
  }

  std::string path_;
  int64_t capacity_;
  // It guards the rest, and spares the threads of one process from polling the ledger's lock.
  std::mutex threads_;
  DirectorySurvey survey_{path_};
  std::mt19937_64 names_{std::random_device()()};
};

}  // namespace

absl::StatusOr<std::shared_ptr<RecordStore>> OpenDirectory(const Url& url) {
  const bool local =
      url.addresses.empty() || (url.addresses.size() == 1 && url.addresses[0].host == "localhost");
  if (!local || url.path.empty() || !url.user.empty() || !url.password.empty()) {
    return Invalid("url: needs an absolute path after file://, as in file:///var/cache/kv");
  }
  KVCACHE_RETURN_IF_ERROR(url.AllowOptions({"capacity"}));
  const absl::StatusOr<int64_t> capacity = ParseByteSize(url.Option("capacity", "16GiB"));
  if (absl::IsUnavailable(capacity.status())) return capacity.status();
  if (!capacity.ok() || *capacity < ChargeFor(1)) {
    return Invalid("capacity: needs a size of 4KiB to 1PiB, such as 500MB or 64GiB");
  }

  auto directory = std::make_shared<Directory>(url.path, *capacity);
  int error = MakeDirectory(url.path);
  if (error == 0) error = directory->Prepare();
  if (error != 0) {
    return Invalid("url: cannot keep records in ", url.path, ": ",
                   std::generic_category().message(error));
  }
  return directory;
}

}  // namespace kvcache::internal
