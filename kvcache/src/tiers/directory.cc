// One file a key. It is written under a draft's name and then renamed, so a kill leaves only whole
// records. Nothing is synced: what a power cut tears fails its checksum.

#include <sys/file.h>
#include <sys/stat.h>

#include <filesystem>
#include <random>

#include "errors.h"
#include "kvcache/byte_size.h"
#include "tiers/back_ends.h"
#include "tiers/directory_budget.h"
#include "tiers/store_call.h"

namespace kvcache::internal {
namespace {

bool IsDiskFull(int error) { return error == ENOSPC || error == EDQUOT; }

void FailWith(StoreItem& item, int error) {
  KeyStatus status = KeyStatus::kFailed;
  if (IsDiskFull(error) || error == EFBIG) status = KeyStatus::kFull;
  if (error == ETIMEDOUT) status = KeyStatus::kTimedOut;
  Fail(item, status, std::generic_category().message(error));
}

// The time of last use is kept as the time of modification. Within a batch it falls by a
// nanosecond a key, so that the end of a prefix is evicted before its start.
class UseClock {
 public:
  UseClock() { clock_gettime(CLOCK_REALTIME, &now_); }

  void Touch(const File& file) {
    if (now_.tv_nsec > 0) --now_.tv_nsec;
    const timespec times[2] = {{.tv_nsec = UTIME_OMIT}, now_};
    // Only a file's owner may choose the time.
    if (futimens(file.descriptor(), times) != 0) futimens(file.descriptor(), nullptr);
  }

 private:
  timespec now_{};
};

class Directory final : public RecordStore {
 public:
  Directory(std::string path, int64_t capacity) : path_(std::move(path)), capacity_(capacity) {}

  // Returns 0 or an errno.
  int Prepare() {
    DirectoryBudget budget = Budget();
    budget.Recount();
    // A full disk still serves what it has.
    return IsDiskFull(budget.error()) ? 0 : budget.error();
  }

  void Put(std::span<StoreItem> items) override {
    UseClock clock;
    bool disk_is_full = false;
    for (StoreItem& item : items) {
      const int error = Write(item, clock);
      item.status = KeyStatus::kOk;
      if (error != 0) FailWith(item, error);
      disk_is_full |= IsDiskFull(error);
    }
    if (disk_is_full) Budget().Shrink();
  }

  void Get(std::span<StoreItem> items) override { Read(items, true); }
  void Exists(std::span<StoreItem> items) override { Read(items, false); }
  std::string Name() const override { return "file://" + path_; }

 private:
  DirectoryBudget Budget() { return {path_, capacity_, threads_}; }

  // Returns "" for a key that could name a file elsewhere.
  std::string PathOf(const StoreItem& item) const {
    return IsStoreKey(item.key) ? absl::StrCat(path_, "/", item.key, Text(kRecordSuffix)) : "";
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
      DirectoryBudget budget = Budget();
      if (const int refused = budget.Charge(charge); refused != 0) return refused;
      draft_path = absl::StrCat(path_, "/", getpid(), "-", names_(), Text(kDraftSuffix));
      draft = File(draft_path, O_WRONLY | O_CREAT | O_EXCL);
      // It has its lock and its size before another process can count it.
      if (!draft.is_open() || flock(draft.descriptor(), LOCK_EX | LOCK_NB) != 0 ||
          ftruncate(draft.descriptor(), std::ssize(item.bytes)) != 0) {
        error = errno;
        if (draft.is_open()) unlink(draft_path.c_str());
        budget.Refund(charge);
        return error;
      }
    }
    if (!draft.Write(item.bytes)) error = errno;
    clock.Touch(draft);

    DirectoryBudget budget = Budget();
    if (error == 0) error = budget.error();
    struct stat replaced{};
    const bool replaces = lstat(path.c_str(), &replaced) == 0 && S_ISREG(replaced.st_mode);
    if (error == 0 && rename(draft_path.c_str(), path.c_str()) != 0) error = errno;
    if (error != 0) {
      if (unlink(draft_path.c_str()) == 0) budget.Refund(charge);
    } else if (replaces) {
      budget.Refund(ChargeFor(replaced.st_size));
    }
    return error;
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
  std::mutex threads_;
  std::mt19937_64 names_{std::random_device()()};  // Used only while a budget is held.
};

}  // namespace

absl::StatusOr<std::shared_ptr<RecordStore>> OpenDirectory(const Url& url) {
  namespace fs = std::filesystem;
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

  // Records reveal prompts, so a new directory is its owner's alone.
  std::error_code error;
  if (fs::create_directories(url.path, error)) {
    fs::permissions(url.path, fs::perms::owner_all, error);
  }
  auto directory = std::make_shared<Directory>(url.path, *capacity);
  if (!error) error.assign(directory->Prepare(), std::generic_category());
  if (error) return Invalid("url: cannot keep records in ", url.path, ": ", error.message());
  return directory;
}

}  // namespace kvcache::internal
