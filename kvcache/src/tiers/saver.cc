#include "tiers/saver.h"

#include "errors.h"

namespace kvcache::internal {
namespace {

class PutTask final : public StoreCall {
 public:
  PutTask(const std::shared_ptr<RecordStore>& store,
          const std::shared_ptr<const RecordSpace>& space, std::vector<Entry> entries,
          std::shared_ptr<RecordRows> rows)
      : StoreCall(store, StoreOp::kPut, ItemsOf(space->format, entries, *rows), nullptr),
        space_(space),
        entries_(std::move(entries)),
        rows_(std::move(rows)) {}

 private:
  static std::vector<StoreItem> ItemsOf(const RecordFormat& format, std::span<const Entry> entries,
                                        const RecordRows& rows) {
    std::vector<StoreItem> items;
    items.reserve(entries.size());
    for (const Entry& entry : entries)
      items.push_back({format.KeyOf(entry), rows[std::ssize(items)]});
    return items;
  }

  void Run() override {
    // The staging is free again by the time that the task is seen to have finished.
    const std::shared_ptr<RecordRows> rows = std::move(rows_);
    for (int64_t i = 0; i < std::ssize(entries_); ++i) {
      Seal(space_->format.HeaderOf(entries_[i]), (*rows)[i]);
    }
    space_->weights.IsCurrent() ? StoreCall::Run() : Drop();
  }

  std::shared_ptr<const RecordSpace> space_;
  std::vector<Entry> entries_;
  std::shared_ptr<RecordRows> rows_;
};

}  // namespace

absl::Status Saver::Save(SequenceId sequence) {
  const PageAllocator& allocator = cache_.allocator();
  KVCACHE_ASSIGN_OR_RETURN(const std::span<const PrefixKey> keys,
                           allocator.PublishedKeys(sequence));
  std::vector<Entry> entries;
  std::vector<StoreItem> items;
  // Checkpoints go first, because they leave the cache first.
  for (const EntryKind kind : {EntryKind::kCheckpoint, EntryKind::kBlock}) {
    for (const PrefixKey& key : keys) {
      if (allocator.Find({kind, key}) != Tier::kDevice || IsSpare(allocator, {kind, key})) continue;
      std::string name = space_->format.KeyOf({kind, key});
      if (unsaved_.contains(name)) continue;
      entries.push_back({kind, key});
      items.push_back({std::move(name)});
    }
  }
  if (entries.empty()) return absl::OkStatus();
  if (lookups_.size() + missing_.size() >= max_waiting_) {
    link_->Note(Trouble::kDropped, std::ssize(entries), "more than max_waiting saves");
    return absl::OkStatus();
  }
  // All that can throw comes before the keys join unsaved_, where a key with no stage would stay.
  std::unordered_set<std::string> names;
  for (const StoreItem& item : items) names.insert(item.key);
  unsaved_.reserve(unsaved_.size() + names.size());
  auto call =
      std::make_shared<StoreCall>(link_->store(), StoreOp::kExists, std::move(items), nullptr);
  work_->Submit(call);
  lookups_.push_back({std::move(entries), std::move(call)});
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
  for (Export& running : exports_) running.entries.clear();
}

void Saver::EndLookups() {
  std::erase_if(lookups_, [&](const Lookup& lookup) {
    if (lookup.call->Poll() == Task::State::kPending) return false;
    const std::span<const StoreItem> items = lookup.call->Results();
    link_->NoteFailures(items);
    std::deque<Entry> missing;
    for (size_t i = 0; i < items.size(); ++i) {
      if (items[i].status == KeyStatus::kMissing ||
          (items[i].status == KeyStatus::kOk && link_->Distrusts(items[i].key))) {
        missing.push_back(lookup.entries[i]);
      } else {
        Forget(lookup.entries[i]);
      }
    }
    if (!missing.empty()) missing_.push_back(std::move(missing));
    return true;
  });
}

void Saver::EndPuts() {
  std::erase_if(puts_, [&](const std::shared_ptr<StoreCall>& put) {
    const Task::State state = put->Poll();
    if (state == Task::State::kPending) return false;
    if (state == Task::State::kDropped) {
      link_->Note(Trouble::kDropped, std::ssize(put->Results()),
                  "they were outdated, or memory ran out");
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
    std::deque<Entry>& queue = missing_.front();
    const EntryKind kind = queue.front().kind;
    const int64_t bytes = space_->format.RecordBytes(kind);
    int64_t run = 1;
    while (run < std::min(std::ssize(queue), RecordsInCall(bytes)) && queue[run].kind == kind)
      ++run;

    absl::Status status;
    if (std::shared_ptr<RecordRows> rows = pool_->Take(bytes, run)) {
      status = StartExport(queue, std::move(rows), stream);
    } else if (!exports_.empty() || !puts_.empty()) {
      break;
    } else {
      link_->Note(Trouble::kDropped, std::ssize(queue), "puts that timed out hold all save_bytes");
      for (; !queue.empty(); queue.pop_front()) Forget(queue.front());
    }
    if (queue.empty()) missing_.pop_front();
    KVCACHE_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

absl::Status Saver::StartExport(std::deque<Entry>& queue, std::shared_ptr<RecordRows> rows,
                                Stream stream) {
  std::vector<Entry> entries;
  for (int64_t i = 0; i < rows->count(); ++i, queue.pop_front()) {
    if (cache_.allocator().Find(queue.front()) == Tier::kDevice) {
      entries.push_back(queue.front());
    } else {
      link_->Note(Trouble::kDropped, 1, "they were evicted before they could be saved");
      Forget(queue.front());
    }
  }
  if (entries.empty()) return absl::OkStatus();
  const absl::Status status =
      cache_.Export(entries, rows->Payloads(0, std::ssize(entries)), stream);
  absl::StatusOr<InFlight> copy =
      status.ok() ? InFlight::After(cache_.device(), stream, std::move(rows)) : status;
  if (!copy.ok()) {
    for (const Entry& entry : entries) Forget(entry);
    return copy.status();
  }
  exports_.push_back({std::move(entries), *std::move(copy)});
  return absl::OkStatus();
}

absl::Status Saver::StartPuts() {
  for (; !exports_.empty(); exports_.pop_front()) {
    Export& next = exports_.front();
    KVCACHE_ASSIGN_OR_RETURN(const bool done, next.copy.IsDone());
    if (!done) break;
    if (next.entries.empty()) continue;
    puts_.push_back(std::make_shared<PutTask>(link_->store(), space_, std::move(next.entries),
                                              next.copy.Take()));
    work_->Submit(puts_.back());
  }
  return absl::OkStatus();
}

}  // namespace kvcache::internal
