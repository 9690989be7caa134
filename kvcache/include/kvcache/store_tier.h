#pragma once

/// @file
/// `StoreTier`, which saves a cache's prefixes to a `RecordStore` and fetches them back, so that
/// they outlive the process or reach other machines. See docs/tiers.md.

#include <memory>
#include <optional>
#include <vector>

#include "kvcache/cache.h"
#include "kvcache/record.h"
#include "kvcache/record_store.h"

namespace kvcache {

/// The staging memory, queues and log of a `StoreTier`.
struct StoreTierOptions {
  /// Bytes of pinned staging memory for fetches, at least one block's record plus one checkpoint's.
  /// 0 means 256 MiB, or twice that minimum if it is more.
  ///
  /// A fetch that does not fit in the free staging overflows to pageable memory. All fetches
  /// together take at most twice the records of the longest hit that the cache can hold. The
  /// overflow passes through up to 32 MiB more of pinned memory, or two records if that is more.
  int64_t fetch_bytes = 0;
  /// Bytes of pinned staging memory for saves, at least one block's record plus one checkpoint's. 0
  /// means 64 MiB, or twice that minimum if it is more.
  int64_t save_bytes = 0;
  QueueOptions queue{};  ///< The settings of each of two queues: one for fetches, one for saves.
  /// Gets one warning for each kind of trouble with the store, such as a time-out.
  LogCallback log{};
};

namespace internal {
class FetchTask;
}

/// A handle to a prompt's records on their way from the store, from `StoreTier::Fetch`. It holds
/// memory until it is imported, cancelled or destroyed. Any thread may query it.
class KVCACHE_API StoreFetch {
 public:
  /// How far a fetch has got.
  struct Progress {
    bool done = false;  ///< Whether the fetch has ended or timed out.
    /// The prefix hit that importing at this point would give, unless the cache has evicted some of
    /// the prefix since the fetch started.
    int64_t tokens = 0;
    /// Whether the fetch got only a part of the prefix, because other fetches held too much memory.
    /// After `StoreTier::Import`, another `StoreTier::Fetch` goes on from there. A loop on this
    /// flag ends once an import gets no further.
    bool more = false;
  };

  /// Takes over another handle's fetch. The source then reports that it is done, with no tokens.
  StoreFetch(StoreFetch&&) noexcept = default;
  /// Cancels this handle's fetch, and takes over that of `other`.
  StoreFetch& operator=(StoreFetch&& other) noexcept;
  /// Cancels the fetch, unless it has been imported.
  ~StoreFetch();

  /// Returns how far the fetch has got, without waiting for the store.
  Progress progress() const;
  /// Blocks until the fetch has ended or timed out, and returns its progress.
  Progress Wait() const;
  /// Blocks until the fetch has ended or timed out, but for at most `patience`. Returns whether it
  /// is done.
  bool WaitFor(std::chrono::milliseconds patience) const;
  /// Ends the fetch, and gives up its memory and the records that have arrived. It cannot be
  /// imported afterwards.
  void Cancel() const;

 private:
  friend class StoreTier;
  explicit StoreFetch(std::shared_ptr<internal::FetchTask> task) : task_(std::move(task)) {}

  std::shared_ptr<internal::FetchTask> task_;
};

/// Joins a `Cache` to a `RecordStore`: it saves cached prefixes as records, and fetches those that
/// the cache lacks.
///
/// Call it from the thread that changes the cache, outside graph capture. Only `Flush` and the
/// destructor wait for the store. Those two may wait for the device, and so may an `Import` whose
/// fetch overflowed its staging. A store that is slow, dead, full or corrupt makes no call fail: it
/// shortens hits, and is counted in `Metrics`. In a forked child, calls fail with
/// `kFailedPrecondition`.
///
/// After `Cache::Invalidate`, the tier drops its saves and fetches, and never again reads or writes
/// its origin's records. It logs a warning, and goes on under a random model name that nothing else
/// shares. To share again, create a tier whose origin names the new weights.
class KVCACHE_API StoreTier {
 public:
  /// Allocates the staging memory, and starts the worker threads. `cache` must outlive the tier and
  /// stay at the same address. The tier shares ownership of `store`.
  ///
  /// Fails with `kInvalidArgument` for a null store, an invalid `origin` or an option out of range,
  /// and with `kUnavailable` if memory or threads run out.
  static absl::StatusOr<StoreTier> Create(Cache& cache, std::shared_ptr<RecordStore> store,
                                          const RecordOrigin& origin,
                                          const StoreTierOptions& options = {});

  /// Takes another tier's state. The source may then only be destroyed or assigned to.
  StoreTier(StoreTier&&) noexcept;
  /// Ends this tier as the destructor does, and takes another's state.
  StoreTier& operator=(StoreTier&&) noexcept;
  /// Abandons unfinished saves, but waits for the store's calls in progress. Call `Flush` first to
  /// keep the saves.
  ~StoreTier();

  /// Starts saving those of a sequence's published blocks and checkpoints that the store lacks. It
  /// does not block; `Poll` does the copying.
  ///
  /// The sequence may be released at once. An entry that has left both the device and the host tier
  /// before `Poll` gets to it is not saved. Fails with `kInvalidArgument` if the cache has no such
  /// sequence.
  absl::Status Save(SequenceId sequence);

  /// Moves saves forward, frees staging memory and logs trouble, without blocking. Call it once a
  /// step. Returns how many records are still to be saved.
  ///
  /// It enqueues copies out of the cache on `stream`, which must be ordered after the committed
  /// steps. If host memory runs out, it may drop all unsaved records.
  absl::StatusOr<int64_t> Poll(Stream stream = nullptr);

  /// Calls `Poll` with `stream` until no record is left to save, and so blocks.
  /// `QueueOptions::timeout` bounds each wait for the store. Records that the store failed to take
  /// are counted in `Metrics`, and are not an error.
  absl::Status Flush(Stream stream = nullptr);

  /// Starts fetching, in the background, what the cache lacks of the longest prefix of `prompt`
  /// that the cache and the store have between them. Pass the result to `Import`.
  ///
  /// `prompt` is needed only during the call. Fails with `kInvalidArgument` if one of its fields is
  /// outside its limits.
  absl::StatusOr<StoreFetch> Fetch(const Prompt& prompt);

  /// Ends a fetch, done or not, and adds the records that have arrived to the prefix cache, as far
  /// as pages allow. With `max_tokens`, it takes only the records of that many first tokens.
  /// Returns the prompt's hit in tokens, within that limit.
  ///
  /// The copies go on `stream`, which must be ordered before the step that uses the hit. Fails with
  /// `kInvalidArgument` for a negative `max_tokens`, or a fetch that is another tier's or has been
  /// imported or cancelled. If host memory runs out, the fetch may still have ended.
  absl::StatusOr<int64_t> Import(StoreFetch& fetch, std::optional<int64_t> max_tokens = {},
                                 Stream stream = nullptr);

  /// Returns the tier's counters and gauges, for `ToPrometheus`. Each name starts with "store_".
  /// Throws `std::bad_alloc` if host memory runs out.
  std::vector<Metric> Metrics() const;

 private:
  struct State;
  explicit StoreTier(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kvcache
