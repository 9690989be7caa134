#include "tiers/store_link.h"

#include "errors.h"

namespace kvcache::internal {
namespace {

struct TroubleText {
  std::string_view metric;
  std::string_view help;
  std::string_view message;
};

// In the order of Trouble.
constexpr std::array<TroubleText, 5> kTroubles = {{
    {"store_timed_out_total", "Records given up at a time-out or an early import.", "is too slow"},
    {"store_failed_total", "Records that the store failed on.", "failed"},
    {"store_full_total", "Records that the store had no room for.", "is full"},
    {"store_rejected_total", "Records that were corrupt or not ours.", "gave a bad record"},
    {"store_dropped_total",
     "Records skipped for want of queue, staging, pages or memory, or outdated.",
     "was not used for some records"},
}};

}  // namespace

void StoreLink::Note(Trouble trouble, int64_t records, std::string_view why) {
  if (records == 0) return;
  const auto index = static_cast<size_t>(trouble);
  const std::scoped_lock lock(mutex_);
  if (std::exchange(troubles_[index], troubles_[index] + records) != 0) return;
  try {
    messages_.push_back(
        Escaped(absl::StrCat("store ", name_, " ", Text(kTroubles[index].message), " (",
                             why.empty() ? "no reason given" : Text(why), "); kvcache_",
                             Text(kTroubles[index].metric), " counts from here on")));
  } catch (const std::bad_alloc&) {
    return;  // The count stands without its message.
  }
}

void StoreLink::NoteFailures(std::span<const StoreItem> items) {
  for (const StoreItem& item : items) {
    if (item.status == KeyStatus::kOk || item.status == KeyStatus::kMissing) continue;
    Trouble trouble = Trouble::kFailed;
    if (item.status == KeyStatus::kFull) trouble = Trouble::kFull;
    if (item.status == KeyStatus::kTimedOut) trouble = Trouble::kTimedOut;
    Note(trouble, 1, item.error);
  }
}

void StoreLink::NoteSaved(const StoreItem& item) {
  const std::scoped_lock lock(mutex_);
  ++saved_.records;
  saved_.bytes += std::ssize(item.bytes);
  distrusted_.erase(item.key);
}

void StoreLink::NoteFetched(const StoreItem& item) {
  const std::scoped_lock lock(mutex_);
  ++fetched_.records;
  fetched_.bytes += item.size;
}

void StoreLink::NoteHit(int64_t tokens) {
  const std::scoped_lock lock(mutex_);
  hit_tokens_ += tokens;
}

bool StoreLink::Accept(const RecordFormat& format, const Entry& entry, const StoreItem& item) {
  if (item.status != KeyStatus::kOk) return false;
  // Staging still holds earlier records, so a short value could pass for a whole one.
  const absl::Status status =
      item.size == std::ssize(item.bytes)
          ? format.Check(entry, item.bytes)
          : Invalid("record: got ", item.size, " bytes, needs ", item.bytes.size());
  if (!status.ok()) Note(Trouble::kRejected, 1, std::string(status.message()));
  return status.ok();
}

void StoreLink::Distrust(std::string key) {
  constexpr size_t kMostKeys = 65536;
  const std::scoped_lock lock(mutex_);
  // The next fetch finds out again about one that is forgotten.
  if (distrusted_.size() >= kMostKeys) distrusted_.clear();
  distrusted_.insert(std::move(key));
}

bool StoreLink::NeedsPut(const StoreItem& item) const {
  if (item.status != KeyStatus::kOk) return item.status == KeyStatus::kMissing;
  const std::scoped_lock lock(mutex_);
  return distrusted_.contains(item.key);
}

std::vector<std::string> StoreLink::TakeMessages() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(messages_, {});
}

std::vector<Metric> StoreLink::Metrics() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Metric> metrics{
      {"store_hit_tokens_total", "Tokens by which imports lengthened hits.", hit_tokens_},
      {"store_saved_records_total", "Records put in the store.", saved_.records},
      {"store_saved_bytes_total", "Their bytes.", saved_.bytes},
      {"store_fetched_records_total", "Good records got from the store.", fetched_.records},
      {"store_fetched_bytes_total", "Their bytes.", fetched_.bytes}};
  for (size_t i = 0; i < kTroubles.size(); ++i) {
    metrics.push_back({kTroubles[i].metric, kTroubles[i].help, troubles_[i]});
  }
  return metrics;
}

}  // namespace kvcache::internal
