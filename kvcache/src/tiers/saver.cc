#include "tiers/saver.h"

#include <algorithm>

#include "cache/tier_access.h"
#include "errors.h"

namespace kvcache::internal {
namespace {

class PutTask final : public StoreCall {
 public:
  using Records = std::vector<GrowingPrefix::Record>;

  PutTask(const std::shared_ptr<RecordStore>& store,
          const std::shared_ptr<const RecordSpace>& space,
          const std::shared_ptr<GrowingPrefix>& prefix, Records records,
          std::shared_ptr<RecordRows> rows)
      : StoreCall(store, StoreOp::kPut, ItemsOf(space->format, *prefix, records, *rows), nullptr),
        touched_(store),
        space_(space),
        prefix_(prefix),
        records_(std::move(records)),
        rows_(std::move(rows)) {}

 private:
  static std::vector<StoreItem> ItemsOf(const RecordFormat& format, const GrowingPrefix& prefix,
                                        const Records& records, const RecordRows& rows) {
    std::vector<StoreItem> items;
    items.reserve(records.size());
    for (const GrowingPrefix::Record record : records)
      items.push_back({format.KeyOf(prefix.EntryOf(record)), rows[std::ssize(items)]});
    return items;
  }

  void Run() override {
    // The staging is free again by the time that the task is seen to have finished.
    std::shared_ptr<RecordRows> rows = std::move(rows_);
    if (prefix_->IsPastGap(records_.back())) return Drop();
    for (int64_t i = 0; i < std::ssize(records_); ++i) {
      Seal(space_->format.HeaderOf(prefix_->EntryOf(records_[i])), (*rows)[i]);
    }
    {
      const std::shared_lock putting = prefix_->LockForPut();
      if (!space_->weights.IsCurrent() || prefix_->IsPastGap(records_.back())) return Drop();
      StoreCall::Run();
    }
    rows.reset();
    if (space_->weights.IsCurrent()) prefix_->AfterPut(*touched_, space_->format, records_);
  }

  std::shared_ptr<RecordStore> touched_;
  std::shared_ptr<const RecordSpace> space_;
  std::shared_ptr<GrowingPrefix> prefix_;
  Records records_;  // From last to first.
  std::shared_ptr<RecordRows> rows_;
};

}  // namespace

absl::Status Saver::Save(SequenceId sequence) {
  const PageAllocator& allocator = cache_.allocator();
  KVCACHE_ASSIGN_OR_RETURN(const std::span<const PrefixKey> keys,
                           allocator.PublishedKeys(sequence));
  std::vector<Record> records;
  std::vector<StoreItem> items;
  // A lookup is a use, so it has the order of TouchPrefix.
  for (int64_t block = std::ssize(keys) - 1; block >= 0; --block) {
    for (const EntryKind kind : {EntryKind::kCheckpoint, EntryKind::kBlock}) {
      const Entry entry{kind, keys[block]};
      if (!allocator.Find(entry).has_value() || IsSpare(allocator, entry)) continue;
      std::string name = space_->format.KeyOf(entry);
      if (unsaved_.contains(name)) continue;
      records.push_back({kind, block});
      items.push_back({std::move(name)});
    }
  }
  if (records.empty()) return absl::OkStatus();
  if (lookups_.size() + missing_.size() >= max_waiting_) {
    link_->Note(Trouble::kDropped, std::ssize(records), "more than max_waiting saves");
    return absl::OkStatus();
  }
  // All that can throw comes before the keys join unsaved_, where a key with no stage would stay.
  std::unordered_set<std::string> names;
  for (const StoreItem& item : items) names.insert(item.key);
  unsaved_.reserve(unsaved_.size() + names.size());
  auto call =
      std::make_shared<StoreCall>(link_->store(), StoreOp::kExists, std::move(items), nullptr);
  work_->Submit(call);
  lookups_.push_back({{keys.begin(), keys.end()}, std::move(records), std::move(call)});
  unsaved_.merge(names);
  return absl::OkStatus();
}

absl::Status Saver::Poll(Stream stream) try {
  EndLookups();
  EndPuts();
  KVCACHE_RETURN_IF_ERROR(StartExports(stream));
  return StartPuts();
} catch (const std::bad_alloc&) {
  // Records may be between two stages.
  Abandon("the host is out of memory");
  return NoHostMemory();
}

void Saver::Restart(std::shared_ptr<const RecordSpace> space) {
  Abandon("the cache was invalidated");
  space_ = std::move(space);
}

void Saver::Abandon(std::string_view why) {
  for (const std::shared_ptr<StoreCall>& put : puts_) put->Drop();
  EndPuts();
  link_->Note(Trouble::kDropped, unsaved(), why);
  unsaved_.clear();
  lookups_.clear();
  missing_.clear();
  // Their staging stays lent until the device has written it.
  for (Export& running : exports_) running.records.clear();
}

void Saver::EndLookups() {
  for (auto lookup = lookups_.begin(); lookup != lookups_.end();) {
    if (lookup->call->Poll() == Task::State::kPending) {
      ++lookup;
    } else {
      QueueMissing(*lookup);
      lookup = lookups_.erase(lookup);
    }
  }
}

void Saver::QueueMissing(Lookup& lookup) {
  const std::span<const StoreItem> items = lookup.call->Results();
  link_->NoteFailures(items);
  std::vector<bool> stored(lookup.keys.size());
  std::deque<Record> missing;
  for (size_t i = 0; i < items.size(); ++i) {
    const Record record = lookup.records[i];
    if (link_->NeedsPut(items[i])) {
      missing.push_back(record);
    } else {
      if (record.kind == EntryKind::kBlock)
        stored[record.block] = items[i].status == KeyStatus::kOk;
      unsaved_.erase(items[i].key);
    }
  }
  if (missing.empty()) return;
  // Checkpoints go first, because they leave the cache first.
  std::ranges::sort(missing, {}, [](Record record) {
    return std::pair(record.kind == EntryKind::kBlock, record.block);
  });
  missing_.push_back({std::make_shared<GrowingPrefix>(std::move(lookup.keys), std::move(stored),
                                                      std::ssize(missing)),
                      std::move(missing)});
}

void Saver::EndPuts() {
  std::erase_if(puts_, [&](const std::shared_ptr<StoreCall>& put) {
    const Task::State state = put->Poll();
    if (state == Task::State::kPending) return false;
    if (state == Task::State::kDropped) {
      link_->Note(Trouble::kDropped, std::ssize(put->Results()),
                  "they were outdated or past a gap, or memory ran out");
    } else {
      link_->NoteFailures(put->Results());
    }
    for (const StoreItem& item : put->Results()) {
      if (item.status == KeyStatus::kOk) link_->NoteSaved(item);
      unsaved_.erase(item.key);
    }
    return true;
  });
}

absl::Status Saver::StartExports(Stream stream) {
  while (!missing_.empty()) {
    Missing& missing = missing_.front();
    const std::deque<Record>& records = missing.records;
    const auto tier_of = [&](Record record) {
      return cache_.allocator().Find(missing.prefix->EntryOf(record));
    };
    const Record first = records.front();
    const std::optional<Tier> tier = tier_of(first);

    absl::Status status;
    if (!tier.has_value()) {
      DropFirst(missing, "they were evicted before they could be saved");
    } else if (missing.prefix->IsPastGap(first)) {
      DropFirst(missing, "it did not keep the blocks before them");
    } else {
      const int64_t bytes = space_->format.RecordBytes(first.kind);
      int64_t run = 1;
      while (run < std::min(std::ssize(records), RecordsInCall(bytes)) &&
             records[run].kind == first.kind && tier_of(records[run]) == tier) {
        ++run;
      }
      if (std::shared_ptr<RecordRows> rows = pool_->Take(bytes, run)) {
        status = StartExport(missing, *tier, std::move(rows), stream);
      } else if (!exports_.empty() || !puts_.empty()) {
        break;
      } else {
        DropFirst(missing, "puts that timed out hold all save_bytes");
      }
    }
    if (records.empty()) missing_.pop_front();
    KVCACHE_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

void Saver::DropFirst(Missing& missing, std::string_view why) {
  Forget(missing.prefix->EntryOf(missing.records.front()));
  link_->Note(Trouble::kDropped, 1, why);
  missing.prefix->Skip();
  missing.records.pop_front();
}

absl::Status Saver::StartExport(Missing& missing, Tier tier, std::shared_ptr<RecordRows> rows,
                                Stream stream) {
  // Within a call, later keys count as more recent.
  const auto end = missing.records.begin() + rows->count();
  std::vector<Record> records(std::make_reverse_iterator(end), missing.records.rend());
  missing.records.erase(missing.records.begin(), end);
  std::vector<Entry> entries;
  entries.reserve(records.size());
  for (const Record record : records) entries.push_back(missing.prefix->EntryOf(record));

  const absl::Status status =
      TierAccess::Export(cache_, tier, entries, rows->Payloads(0, rows->count()), stream);
  absl::StatusOr<InFlight> copy =
      status.ok() ? InFlight::After(cache_.device(), stream, std::move(rows)) : status;
  if (!copy.ok()) {
    for (const Entry& entry : entries) {
      Forget(entry);
      missing.prefix->Skip();
    }
    return copy.status();
  }
  exports_.push_back({missing.prefix, std::move(records), *std::move(copy)});
  return absl::OkStatus();
}

absl::Status Saver::StartPuts() {
  for (; !exports_.empty(); exports_.pop_front()) {
    Export& next = exports_.front();
    KVCACHE_ASSIGN_OR_RETURN(const bool done, next.copy.IsDone());
    if (!done) break;
    if (next.records.empty()) continue;
    puts_.push_back(std::make_shared<PutTask>(link_->store(), space_, next.prefix,
                                              std::move(next.records), next.copy.Take()));
    work_->Submit(puts_.back());
  }
  return absl::OkStatus();
}

}  // namespace kvcache::internal
