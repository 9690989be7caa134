#include "tiers/directory_ledger.h"

#include <sys/file.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "rounding.h"

namespace kvcache::internal {
namespace {

// More than any disk has, and little enough to add to.
constexpr int64_t kMostUsedBytes = int64_t{1} << 60;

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

template <class Value>
std::span<uint8_t> BytesOf(Value& value) {
  return {reinterpret_cast<uint8_t*>(&value), sizeof(value)};
}

}  // namespace

int64_t ChargeFor(int64_t bytes) { return RoundUp(std::max<int64_t>(bytes, 1), 4096); }

int MakeDirectory(const std::string& directory) {
  namespace fs = std::filesystem;
  // Records reveal prompts, so a new directory is its owner's alone.
  std::error_code error;
  if (fs::create_directories(directory, error)) {
    fs::permissions(directory, fs::perms::owner_all, error);
  }
  return error.value();
}

DirectoryLedger::DirectoryLedger(const std::string& directory) {
  error_ = Open(directory);
  if (error_ == ENOENT && MakeDirectory(directory) == 0) error_ = Open(directory);
  if (error_ == 0) Load();
}

DirectoryLedger::~DirectoryLedger() {
  // Closing is not enough: a child forked meanwhile shares the lock.
  if (error_ == 0) flock(file_.descriptor(), LOCK_UN);
}

int DirectoryLedger::Open(const std::string& directory) {
  file_ = File(directory + "/kvcache.usage", O_RDWR | O_CREAT);
  return file_.is_open() ? Lock(file_) : errno;
}

void DirectoryLedger::Load() {
  if (!file_.Read(BytesOf(totals_))) {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    totals_ = {.id = static_cast<uint64_t>(now.count())};
    if (!file_.Read(BytesOf(totals_.used))) totals_.used = 0;
    is_saved_ = Save();
  }
  if (totals_.used < 0 || totals_.used > kMostUsedBytes) totals_.used = 0;
}

bool DirectoryLedger::Save() { return file_.Write(BytesOf(totals_)); }

int DirectoryLedger::Charge(int64_t bytes) {
  totals_.used += bytes;
  totals_.added += bytes;
  return Save() ? 0 : errno;
}

void DirectoryLedger::Refund(int64_t bytes) {
  totals_.used = std::max<int64_t>(totals_.used - bytes, 0);
  totals_.removed += bytes;
  Save();
}

void DirectoryLedger::NoteRename(int64_t bytes) {
  totals_.added += bytes;
  totals_.removed += bytes;
  Save();
}

void DirectoryLedger::Reconcile(const Totals& start, int64_t bytes) {
  const auto since = [](uint64_t now, uint64_t then) {
    return static_cast<int64_t>(std::min<uint64_t>(now - then, kMostUsedBytes));
  };
  const int64_t least = bytes - since(totals_.removed, start.removed);
  const int64_t most = bytes + since(totals_.added, start.added);
  if (totals_.used >= least && totals_.used <= most) return;
  totals_.used = most;
  Save();
}

}  // namespace kvcache::internal
