#pragma once

/// @file
/// A host tier, with an optional store behind it, for KV pages that an engine such as vLLM owns.
/// docs/offloading.md shows the whole loop.

#include <memory>
#include <optional>
#include <vector>

#include "kvcache/allocator/offload_index.h"
#include "kvcache/layout.h"
#include "kvcache/log.h"
#include "kvcache/record.h"
#include "kvcache/record_store.h"

namespace kvcache {

/// One of the engine's KV tensors: a whole layer, or only its keys or its values.
struct EngineLayer {
  /// The engine's memory, as uint8 `[blocks, bytes]`. The pointer, the stride between blocks and
  /// `bytes` are multiples of 16.
  TensorView pages;
  /// The layout of one block's bytes, which lets the pool compress them. With none, as for
  /// recurrent state, they are always copied exactly.
  ///
  /// To be compressed, the format is `bf16`, `fp16`, `fp32`, `fp8_static`, `fp8` or `fp8_pow2`, and
  /// is larger than the pool's. `dim` is a multiple of 16 up to 256, and heads times rows is a
  /// multiple of 16. Each row is compressed by itself, so keys and values that lie side by side can
  /// count as twice the heads.
  std::optional<LayoutSpec> layout{};
};

/// The engine's layers that share a block table. Block `i` of the group is `pages[i]` of each
/// layer.
using EngineGroup = std::vector<EngineLayer>;

/// The size, compression and store of an `OffloadPool`.
struct OffloadPoolOptions {
  /// The host memory to allocate, enough for at least one block. It is pinned if the engine's pages
  /// are on a GPU.
  int64_t bytes = 0;
  /// The format in which to keep every layer that has a layout: `nvfp4`, `nvfp4_refined` or `fp8`.
  /// Blocks then come back with quantization error. With none, all bytes are kept exactly.
  std::optional<Format> compress{};
  /// The store behind the host pages, which `Find`, `Fetch` and `Save` need. Null for none.
  std::shared_ptr<RecordStore> store{};
  RecordOrigin origin{};  ///< The model and rank to mark records with. Needed only with a store.
  QueueOptions queue{};   ///< The settings of each of three queues: for finds, fetches and saves.
  /// Gets one warning for each kind of trouble with the store, during a later call that starts a
  /// job.
  LogCallback log{};
};

namespace internal {
class BlockTask;
}

/// A handle to an `OffloadPool`'s find, fetch or save, which runs in the background. Any thread may
/// query it.
///
/// Once the job is done or destroyed it touches no host page, even if the store has yet to return.
class KVCACHE_API OffloadJob {
 public:
  /// Takes over another handle's job. The source then reports that it is done, with no flags.
  OffloadJob(OffloadJob&&) noexcept = default;
  /// Cancels this handle's job, and takes over that of `other`.
  OffloadJob& operator=(OffloadJob&& other) noexcept;
  /// Cancels whatever the job has yet to do.
  ~OffloadJob();

  /// Returns whether the job has ended or timed out, without waiting for the store.
  bool Done() const;
  /// Blocks until the job has ended or timed out. Returns a flag for each key: 1 if it was found,
  /// fetched or saved in time, and otherwise 0. The flags live as long as the job.
  std::span<const uint8_t> Wait() const;
  /// Blocks until the job has ended or timed out, but for at most `patience`. Returns `Done()`.
  bool WaitFor(std::chrono::milliseconds patience) const;

 private:
  friend class OffloadPool;
  explicit OffloadJob(std::shared_ptr<internal::BlockTask> task) : task_(std::move(task)) {}

  std::shared_ptr<internal::BlockTask> task_;
};

/// Owns the memory of one rank's host tier, and copies blocks between the engine's pages, its own
/// host pages and a store. A separate `OffloadIndex` decides which host pages hold which block.
///
/// One thread at a time may use it. A store that is slow, dead, full or corrupt makes no call fail:
/// it leaves a job's flags at 0, and is counted in `Metrics`.
class KVCACHE_API OffloadPool {
 public:
  /// Allocates the host pages, and with a store starts the worker threads. The engine's tensors are
  /// on one device and must outlive the pool. Other calls name a group by its index in `groups`.
  ///
  /// Fails with `kInvalidArgument` for an empty group, an invalid layer or option, a block of 2 GiB
  /// or more, or `options.compress` when no layer has a layout. Fails with `kUnavailable` if memory
  /// or threads run out.
  static absl::StatusOr<OffloadPool> Create(std::span<const EngineGroup> groups,
                                            const OffloadPoolOptions& options);

  /// Takes another pool's state. The source may then only be destroyed or assigned to.
  OffloadPool(OffloadPool&&) noexcept;
  /// Ends this pool as the destructor does, and takes another's state.
  OffloadPool& operator=(OffloadPool&&) noexcept;
  /// Cancels the pool's jobs, waits for the store's calls in progress and for the device, and frees
  /// the host pages.
  ~OffloadPool();

  /// Returns the number of host pages, for `OffloadIndexOptions::num_pages`.
  int64_t num_pages() const;
  /// Returns the size of a host page in bytes. All groups share pages of this one size.
  int64_t page_bytes() const;
  /// Returns, for each group, how many host pages one block takes, for
  /// `OffloadIndexOptions::pages_per_block`.
  std::span<const int32_t> pages_per_block() const;
  /// Returns, for each group, the bytes of one block on the host, after any compression.
  std::span<const int64_t> block_bytes() const;

  /// Enqueues copying the engine's `blocks` of `group` to host `pages` on `stream`, compressing
  /// them if the pool does. `pages` has `pages_per_block()[group]` ids for each block in turn, and
  /// must not name a page twice.
  ///
  /// Every few hundred blocks take one launch for the compressed layers and one for the exact ones.
  /// On a stream that you created, large exact layers go by the copy engines instead. Nothing is
  /// allocated, and the ids are read before the call returns.
  ///
  /// Fails with `kOutOfRange` for a block or page id out of range, and with `kInvalidArgument` for
  /// a bad group or the wrong number of pages.
  absl::Status Offload(int group, std::span<const int32_t> blocks, std::span<const int32_t> pages,
                       Stream stream = nullptr);

  /// Enqueues copying host `pages` back to the engine's `blocks` of `group` on `stream`, converting
  /// compressed layers back to the engine's format. `pages` has `pages_per_block()[group]` ids for
  /// each block in turn, and `blocks` must not name a block twice.
  ///
  /// Nothing is allocated, and the ids are read before the call returns. Its launches and errors
  /// are those of `Offload`.
  absl::Status Onload(int group, std::span<const int32_t> blocks, std::span<const int32_t> pages,
                      Stream stream = nullptr);

  /// Starts a job that asks which of `keys` the store has for `group`. While the store is not
  /// answering, the job is done at once and finds none.
  ///
  /// Fails with `kInvalidArgument` if the pool has no store, or for a bad group or key, and with
  /// `kFailedPrecondition` in a forked child.
  absl::StatusOr<OffloadJob> Find(int group, BlockKeys keys);

  /// Starts a job that reads the blocks of `keys` from the store, verifies them, and writes them to
  /// host `pages`. `pages` has `pages_per_block()[group]` ids for each key in turn.
  ///
  /// The job stops at the first block that is missing or corrupt, and leaves the pages of that
  /// block and of later ones as they were. Besides the errors of `Find`, the call fails with
  /// `kOutOfRange` for a page id out of range, and with `kInvalidArgument` for the wrong number of
  /// pages.
  absl::StatusOr<OffloadJob> Fetch(int group, BlockKeys keys, std::span<const int32_t> pages);

  /// Starts a job that writes to the store those blocks of `keys` that it lacks. `pages` has
  /// `pages_per_block()[group]` ids for each key in turn. Their `Offload` must have finished, and
  /// they must not change until the job is done.
  ///
  /// Pass a whole prefix, in order, so that a full store forgets its start last. The errors are
  /// those of `Fetch`.
  absl::StatusOr<OffloadJob> Save(int group, BlockKeys keys, std::span<const int32_t> pages);

  /// Returns the pool's metrics, for `ToPrometheus`. Each name starts with "offload_" or "store_".
  /// Throws `std::bad_alloc` if host memory runs out.
  std::vector<Metric> Metrics() const;

 private:
  struct State;
  explicit OffloadPool(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kvcache
