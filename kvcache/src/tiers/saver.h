#pragma once

#include <deque>

#include "kvcache/cache.h"
#include "tiers/in_flight.h"
#include "tiers/prefix_use.h"
#include "tiers/store_call.h"

namespace kvcache::internal {

// A tier's saves. A record is looked up in the store, waits for staging if it is missing, is
// exported, and is then sealed and put by a worker. Poll moves it from each stage to the next.
class Saver {
 public:
  Saver(Cache& cache, std::shared_ptr<StoreLink> link, std::shared_ptr<const RecordSpace> space,
        std::shared_ptr<RecordPool> pool, std::shared_ptr<WorkQueue> work, int max_waiting)
      : cache_(cache),
        link_(std::move(link)),
        space_(std::move(space)),
        pool_(std::move(pool)),
        work_(std::move(work)),
        max_waiting_(max_waiting) {}

  // If it throws, nothing has changed.
  absl::Status Save(SequenceId sequence);
  // If memory runs out, it abandons every save.
  absl::Status Poll(Stream stream);
  // Abandons every save, and puts later ones in `space`.
  void Restart(std::shared_ptr<const RecordSpace> space);

  int64_t unsaved() const { return std::ssize(unsaved_); }
  const RecordPool& pool() const { return *pool_; }

 private:
  using Record = GrowingPrefix::Record;
  struct Lookup {
    std::vector<PrefixKey> keys;
    std::vector<Record> records;  // Of the call's items.
    std::shared_ptr<StoreCall> call;
  };
  struct Missing {
    std::shared_ptr<GrowingPrefix> prefix;
    std::deque<Record> records;
  };
  struct Export {
    std::shared_ptr<GrowingPrefix> prefix;
    std::vector<Record> records;  // None once abandoned.
    InFlight copy;
  };

  // Counts all unsaved records as dropped. It allocates nothing, and does not wait.
  void Abandon(std::string_view why);
  void EndLookups();
  void QueueMissing(Lookup& lookup);
  void EndPuts();
  absl::Status StartExports(Stream stream);
  // Exports as many of the first records as there are rows. They are all in `tier`.
  absl::Status StartExport(Missing& missing, Tier tier, std::shared_ptr<RecordRows> rows,
                           Stream stream);
  void DropFirst(Missing& missing, std::string_view why);
  absl::Status StartPuts();
  void Forget(const Entry& entry) { unsaved_.erase(space_->format.KeyOf(entry)); }

  Cache& cache_;
  std::shared_ptr<StoreLink> link_;
  std::shared_ptr<const RecordSpace> space_;
  std::shared_ptr<RecordPool> pool_;
  std::shared_ptr<WorkQueue> work_;
  size_t max_waiting_;  // Bounds the saves in the first two stages. Staging bounds the others.

  std::unordered_set<std::string> unsaved_;  // The keys in every stage.
  std::deque<Lookup> lookups_;
  std::deque<Missing> missing_;  // By save.
  std::deque<Export> exports_;
  std::deque<std::shared_ptr<StoreCall>> puts_;
};

}  // namespace kvcache::internal
