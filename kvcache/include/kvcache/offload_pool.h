#pragma once

// A host tier, and a store behind it, for pages that an engine owns. docs/offloading.md has the
// whole loop.

#include <memory>
#include <optional>
#include <vector>

#include "kvcache/allocator/offload_index.h"
#include "kvcache/layout.h"
#include "kvcache/log.h"
#include "kvcache/record.h"
#include "kvcache/record_store.h"

namespace kvcache {

// One of the engine's tensors: a layer, or its keys or its values alone.
struct EngineLayer {
  // uint8 [blocks, bytes]. Its pointer, its stride and `bytes` are multiples of 16.
  TensorView pages;
  // What those bytes are, if they may be compressed. With none, as for a recurrent state, they are
  // always kept exact. It is bf16, fp16, fp32, fp8_static, fp8 or fp8_pow2, with a `dim` that is a
  // multiple of 16 up to 256, and a multiple of 16 for heads times rows. Each row is compressed by
  // itself, so keys and values that lie side by side can count as twice the heads.
  std::optional<LayoutSpec> layout{};
};

// The layers that share a block table. A block is the page of that number in each of them.
using EngineGroup = std::vector<EngineLayer>;

struct OffloadPoolOptions {
  int64_t bytes = 0;  // Of host memory, which is pinned if the pages are on a GPU.
  // nvfp4, nvfp4_refined or fp8, for every layer that has a layout. Their hits are then lossy.
  std::optional<Format> compress{};
  std::shared_ptr<RecordStore> store{};
  RecordOrigin origin{};  // With a store.
  QueueOptions queue{};   // Finds, fetches and saves each have one such queue.
  LogCallback log{};      // Told once of each kind of trouble, in a call that starts a job.
};

namespace internal {
class BlockTask;
}

// A pool's call of its store, in the background. Any thread may ask it. Once it is done or
// destroyed it touches no page, even if the store has yet to return.
class KVCACHE_API OffloadJob {
 public:
  OffloadJob(OffloadJob&&) noexcept = default;
  OffloadJob& operator=(OffloadJob&& other) noexcept;
  // Cancels the rest.
  ~OffloadJob();

  // True once it has ended or its time is up.
  bool Done() const;
  // Blocks until Done. For each key, 1 if it was found, fetched or saved in time, and else 0. The
  // flags live as long as the job.
  std::span<const uint8_t> Wait() const;
  // Blocks until Done, or for `patience`. Returns Done.
  bool WaitFor(std::chrono::milliseconds patience) const;

 private:
  friend class OffloadPool;
  explicit OffloadJob(std::shared_ptr<internal::BlockTask> task) : task_(std::move(task)) {}

  std::shared_ptr<internal::BlockTask> task_;
};

// The bytes of one rank's host tier. It moves blocks between the engine's pages, its own host pages
// and a store. An OffloadIndex says which host pages are whose. In each call, `pages` has
// pages_per_block()[group] of them for each block or key in turn.
//
// One thread uses it at a time. A store that is slow, dead, full or corrupt makes no call fail: it
// clears a job's flags, and is counted in Metrics.
class KVCACHE_API OffloadPool {
 public:
  // The engine's tensors are on one device, and must outlive the pool. A block has under 2 GiB.
  static absl::StatusOr<OffloadPool> Create(std::span<const EngineGroup> groups,
                                            const OffloadPoolOptions& options);

  OffloadPool(OffloadPool&&) noexcept;
  OffloadPool& operator=(OffloadPool&&) noexcept;
  // Cancels its jobs, but waits for the store's calls in progress and for the device.
  ~OffloadPool();

  int64_t num_pages() const;
  int64_t page_bytes() const;
  // By group. A block's bytes are those that it has on the host.
  std::span<const int32_t> pages_per_block() const;
  std::span<const int64_t> block_bytes() const;

  // Enqueue copying blocks to the host, and back: a launch for the compressed layers and one for
  // the exact ones, for each few hundred blocks. On a stream that you created, large exact layers
  // go by the copy engines. Nothing is allocated, and the ids are read before the call returns. No
  // block or page may be written twice in a call.
  absl::Status Offload(int group, std::span<const int32_t> blocks, std::span<const int32_t> pages,
                       Stream stream = nullptr);
  absl::Status Onload(int group, std::span<const int32_t> blocks, std::span<const int32_t> pages,
                      Stream stream = nullptr);

  // Asks which of these blocks the store has. While the store does not answer, the job is done at
  // once and finds none.
  absl::StatusOr<OffloadJob> Find(int group, BlockKeys keys);
  // Gets and checks the blocks into host pages, up to the first that is missing or bad. The pages
  // of that one and of those after it stay as they were.
  absl::StatusOr<OffloadJob> Fetch(int group, BlockKeys keys, std::span<const int32_t> pages);
  // Puts those blocks that the store lacks, from host pages whose Offload has finished. Give it a
  // whole prefix: its start is then the last that a full store forgets.
  absl::StatusOr<OffloadJob> Save(int group, BlockKeys keys, std::span<const int32_t> pages);

  // For ToPrometheus. Each name starts with "offload_" or "store_".
  std::vector<Metric> Metrics() const;

 private:
  struct State;
  explicit OffloadPool(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kvcache
