#include "tiers/directory_budget.h"

#include <dirent.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <memory>
#include <thread>
#include <vector>

#include "rounding.h"

namespace kvcache::internal {
namespace {

struct RecordFile {
  std::pair<int64_t, int64_t> used_at;
  int64_t charge;
  std::string path;
};

// A stopped process may hold the lock, so it is not waited for without end.
int Lock(const File& file) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  while (flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) return errno;
    if (std::chrono::steady_clock::now() > deadline) return ETIMEDOUT;
    std::this_thread::sleep_for(200us);
  }
  return 0;
}

bool RemoveIfAbandoned(const std::string& draft) {
  const File file(draft, O_RDWR);
  return file.is_open() && flock(file.descriptor(), LOCK_EX | LOCK_NB) == 0 &&
         unlink(draft.c_str()) == 0;
}

// Returns the charge for records and live drafts, or -1. Files of other names are not ours.
int64_t Scan(const std::string& directory, std::vector<RecordFile>& records) {
  const auto close = [](DIR* opened) { closedir(opened); };
  const std::unique_ptr<DIR, decltype(close)> listing(opendir(directory.c_str()));
  if (listing == nullptr) return -1;
  int64_t used = 0;
  while (const dirent* entry = readdir(listing.get())) {
    const std::string_view name = entry->d_name;
    const bool is_record = name.ends_with(kRecordSuffix);
    struct stat status{};
    if ((!is_record && !name.ends_with(kDraftSuffix)) ||
        fstatat(dirfd(listing.get()), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
        !S_ISREG(status.st_mode)) {
      continue;
    }
    std::string path = directory + "/" + entry->d_name;
    if (!is_record && RemoveIfAbandoned(path)) continue;
    const int64_t charge = ChargeFor(status.st_size);
    used += charge;
    if (is_record) {
      records.push_back({{status.st_mtim.tv_sec, status.st_mtim.tv_nsec}, charge, std::move(path)});
    }
  }
  return used;
}

std::span<uint8_t> BytesOf(int64_t& number) {
  return {reinterpret_cast<uint8_t*>(&number), sizeof(number)};
}

}  // namespace

int64_t ChargeFor(int64_t bytes) { return RoundUp(std::max<int64_t>(bytes, 1), 4096); }

DirectoryBudget::DirectoryBudget(const std::string& directory, int64_t capacity,
                                 std::mutex& threads)
    : directory_(directory),
      capacity_(capacity),
      threads_(threads),
      ledger_(directory + "/kvcache.usage", O_RDWR | O_CREAT),
      error_(ledger_.is_open() ? Lock(ledger_) : errno) {
  if (error_ != 0 || !ledger_.Read(BytesOf(used_))) used_ = -1;
}

DirectoryBudget::~DirectoryBudget() {
  // Closing is not enough: a child forked meanwhile shares the lock.
  if (error_ == 0) flock(ledger_.descriptor(), LOCK_UN);
}

bool DirectoryBudget::Save() { return ledger_.Write(BytesOf(used_)); }

int DirectoryBudget::Charge(int64_t bytes) {
  if (error_ != 0) return error_;
  if (used_ < 0 || used_ > capacity_ - bytes) Recount(bytes);
  if (used_ < 0) return EIO;
  if (used_ > capacity_ - bytes) return EFBIG;
  used_ += bytes;
  return Save() ? 0 : errno;
}

void DirectoryBudget::Refund(int64_t bytes) {
  if (used_ < 0 || bytes == 0) return;
  used_ -= bytes;
  Save();
}

void DirectoryBudget::Recount(int64_t incoming) { Recount(incoming, false); }

void DirectoryBudget::Shrink() { Recount(0, true); }

void DirectoryBudget::Recount(int64_t incoming, bool disk_is_full) {
  if (error_ != 0) return;
  std::vector<RecordFile> records;
  used_ = Scan(directory_, records);
  const int64_t limit = disk_is_full ? used_ : capacity_;
  if (disk_is_full || used_ > limit - incoming) {
    // A tenth goes at once, so that the next scan is many puts away.
    const int64_t target = limit - std::max(limit / 10, incoming);
    std::ranges::sort(records, {}, &RecordFile::used_at);
    for (const RecordFile& record : records) {
      if (used_ <= target) break;
      if (unlink(record.path.c_str()) == 0 || errno == ENOENT) used_ -= record.charge;
    }
  }
  Save();
}

}  // namespace kvcache::internal
