#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kvcache/cache.h"
#include "kvcache/record.h"
#include "kvcache/record_store.h"

namespace kvcache {

struct StoreTierOptions {
  // Pinned staging. With 0 it is 256 MiB for fetches and 64 MiB for saves, or more if a block and a
  // checkpoint need it. A fetch that does not fit in what is free overflows to pageable memory:
  // for all fetches together, at most twice the records of the longest hit that the cache can hold.
  // Those pass through up to 32 MiB more of pinned memory, or two records if that is more.
  int64_t fetch_bytes = 0;
  int64_t save_bytes = 0;
  QueueOptions queue{};  // Fetches have one such queue, and saves another.
  LogCallback log{};     // Told once of each kind of trouble.
};

namespace internal {
class FetchTask;
}

// A prompt's records on their way from the store. It holds memory until it is imported,
// cancelled or destroyed. Any thread may ask it.
class KVCACHE_API StoreFetch {
 public:
  struct Progress {
    bool done = false;   // It has ended, or its time is up.
    int64_t tokens = 0;  // The hit that importing now would give, unless the cache has evicted.
    // Other fetches held so much memory that it got only a part. After Import, another Fetch goes
    // on from there. A loop on this ends once imports get no further.
    bool more = false;
  };

  StoreFetch(StoreFetch&&) noexcept = default;
  StoreFetch& operator=(StoreFetch&& other) noexcept;
  ~StoreFetch();

  Progress progress() const;
  // Blocks until done.
  Progress Wait() const;
  // Blocks until done, or for `patience`. Returns whether it is done.
  bool WaitFor(std::chrono::milliseconds patience) const;
  // Gives up its memory, and what has arrived.
  void Cancel() const;

 private:
  friend class StoreTier;
  explicit StoreFetch(std::shared_ptr<internal::FetchTask> task) : task_(std::move(task)) {}

  std::shared_ptr<internal::FetchTask> task_;
};

// Joins a cache to a store. It is used by the thread that changes the cache, outside graph capture,
// and only Flush and the destructor wait for the store or the device, or an Import that overflowed
// for the device. A store that is slow, dead, full or corrupt makes no call fail: it shortens hits,
// and is counted in Metrics.
//
// After Cache::Invalidate it drops its saves and fetches, and never again reads or writes its
// origin's records. It goes on under a random name, which nothing else shares, and logs that. To
// share again, make a tier whose origin names the new weights.
class KVCACHE_API StoreTier {
 public:
  // The cache must outlive the tier, at the same address.
  static absl::StatusOr<StoreTier> Create(Cache& cache, std::shared_ptr<RecordStore> store,
                                          const RecordOrigin& origin,
                                          const StoreTierOptions& options = {});

  StoreTier(StoreTier&&) noexcept;
  StoreTier& operator=(StoreTier&&) noexcept;
  // Abandons unfinished saves, but waits for the store's calls in progress.
  ~StoreTier();

  // Starts saving those of a sequence's published blocks and checkpoints that the store lacks. The
  // sequence may be released at once; what has left both the device and the host tier before Poll
  // gets to it is not saved.
  absl::Status Save(SequenceId sequence);

  // Call it once a step. It enqueues exports on a stream that comes after the committed steps,
  // frees staging and logs. It returns how many records are still to be saved. If host memory
  // runs out, it may drop all of those.
  absl::StatusOr<int64_t> Poll(Stream stream = nullptr);

  // Polls until no record is left. The time-out bounds each wait for the store.
  absl::Status Flush(Stream stream = nullptr);

  // Starts fetching what the cache lacks of the longest prefix that it and the store can make.
  absl::StatusOr<StoreFetch> Fetch(const Prompt& prompt);

  // Ends a fetch, done or not. It puts what has arrived of the first `max_tokens` in the prefix
  // cache, as far as pages allow, and returns the prompt's hit within that limit. The stream must
  // come before the step that uses the hit. If host memory runs out, the fetch may still have
  // ended.
  absl::StatusOr<int64_t> Import(StoreFetch& fetch, std::optional<int64_t> max_tokens = {},
                                 Stream stream = nullptr);

  // For ToPrometheus. Each name starts with "store_".
  std::vector<Metric> Metrics() const;

 private:
  struct State;
  explicit StoreTier(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kvcache
