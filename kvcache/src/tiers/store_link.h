#pragma once

#include <mutex>
#include <unordered_set>

#include "cache/weights_version.h"
#include "kvcache/allocator/metrics.h"
#include "kvcache/record_store.h"
#include "tiers/record_format.h"

namespace kvcache::internal {

enum class Trouble : uint8_t { kTimedOut, kFailed, kFull, kRejected, kDropped };

// The records of one version of the weights. Each task keeps the one that it began with.
struct RecordSpace {
  RecordFormat format;
  WeightsVersion weights;
};

// What a tier shares with its tasks: the store, and the account of how it has behaved. Any thread
// may use it.
class StoreLink {
 public:
  explicit StoreLink(std::shared_ptr<RecordStore> store)
      : store_(std::move(store)), name_(store_->Name()) {}

  const std::shared_ptr<RecordStore>& store() const { return store_; }

  // None of the Note functions throws.
  void Note(Trouble trouble, int64_t records, std::string_view why);
  // Notes each item that is neither kOk nor kMissing.
  void NoteFailures(std::span<const StoreItem> items);
  void NoteSaved(const StoreItem& item);
  void NoteFetched(const StoreItem& item);
  void NoteHit(int64_t tokens);

  // Whether a get gave that entry's record. A bad one is noted.
  bool Accept(const RecordFormat& format, const Entry& entry, const StoreItem& item);

  // A record that exists but cannot be used must be put again, or it would spoil hits for good.
  void Distrust(std::string key);
  // By the answer of an exists: the store lacks the record, or has one that is distrusted.
  bool NeedsPut(const StoreItem& item) const;

  // The first message of each kind of trouble, once.
  std::vector<std::string> TakeMessages();
  std::vector<Metric> Metrics() const;

 private:
  struct Traffic {
    int64_t records = 0;
    int64_t bytes = 0;
  };

  const std::shared_ptr<RecordStore> store_;
  const std::string name_;

  mutable std::mutex mutex_;
  Traffic saved_;
  Traffic fetched_;
  int64_t hit_tokens_ = 0;
  std::array<int64_t, 5> troubles_{};
  std::vector<std::string> messages_;
  std::unordered_set<std::string> distrusted_;
};

}  // namespace kvcache::internal
