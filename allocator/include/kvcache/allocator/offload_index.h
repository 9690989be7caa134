#pragma once

/// @file
/// `OffloadIndex`, the scheduler's side of a host tier for an engine that manages its own device
/// pages. `OffloadPool` holds the bytes.

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kvcache/allocator/eviction.h"
#include "kvcache/allocator/metrics.h"
#include "kvcache/allocator/prefix.h"

namespace kvcache {

/// The engine's own keys for blocks, in order from the start of their prefix.
///
/// A key is any 1 to `kMaxBlockKeyBytes` bytes. It must cover all that its block's contents depend
/// on: the tokens up to the block's end, the adapter, the salt, the media and the group.
using BlockKeys = std::span<const std::string>;
/// The most bytes in one of `BlockKeys`.
inline constexpr int64_t kMaxBlockKeyBytes = 1024;

/// What an `OffloadIndex` has under a key.
enum class BlockState : uint8_t {
  /// The key is unknown, or the write of its block was aborted.
  kAbsent,
  /// The block has pages, and its writer has yet to call `Commit` or `Abort`.
  kPending,
  /// The block's pages have been written, and can be read.
  kReady,
};

/// The settings of an `OffloadIndex`.
struct OffloadIndexOptions {
  /// The host pages to manage, from 1 to 2^28. Pass `OffloadPool::num_pages()`.
  int64_t num_pages = 0;
  /// For each group, the host pages that one block takes, from 1 to `num_pages`. Pass
  /// `OffloadPool::pages_per_block()`.
  std::vector<int32_t> pages_per_block{1};
  /// Makes the policy that chooses which block to evict.
  EvictionFactory eviction = MakeAdaptive;
};

/// The result of `OffloadIndex::Reserve`.
struct Reservation {
  /// How many of the keys, counted from the first, the call has held. The caller must release them.
  int64_t held = 0;
  /// The indices of the keys that became pending. The caller must write their pages, and then call
  /// `Commit` or `Abort`.
  std::vector<int64_t> fresh;
};

/// Maps an engine's block keys to host pages, and chooses which blocks to evict. It handles ids and
/// no bytes, so one index in the scheduler serves the `OffloadPool` of every rank.
///
/// A hold is a counted reference that keeps a block from being evicted. Hold a request's blocks
/// until the request and its copies have ended. Then release them in one call, so that the eviction
/// policy sees whole prefixes.
///
/// One thread at a time may use an index. A call that fails changes nothing.
class KVCACHE_ALLOCATOR_API OffloadIndex {
 public:
  /// Creates an empty index. Returns `kInvalidArgument` if a count in `options` is outside its
  /// limits, if there is no group, or if `options.eviction` makes no policy.
  static absl::StatusOr<OffloadIndex> Create(const OffloadIndexOptions& options);

  /// Takes another index's state. The source may then only be destroyed or assigned to.
  OffloadIndex(OffloadIndex&&) noexcept;
  /// Drops this index's state and takes another's. The source may then only be destroyed or
  /// assigned to.
  OffloadIndex& operator=(OffloadIndex&&) noexcept;
  /// Frees all bookkeeping. Blocks need not be released first.
  ~OffloadIndex();

  /// Returns the state of the block with this key. It takes no hold, and does not count as a use.
  BlockState Find(std::string_view key) const;

  /// Takes one hold on each key, stopping before the first that is not ready. Returns how many it
  /// held, which is the hit in blocks. The caller must `Release` those keys.
  int64_t Hold(BlockKeys keys);

  /// Takes one hold on each key of a group, stopping before the first for which there is no room.
  /// Absent keys get pages and become pending, which may evict blocks that nothing holds.
  ///
  /// `parent` is the key before the first of `keys`, if there is one. It tells the eviction policy
  /// which prefix they continue.
  ///
  /// A lack of room is not an error. Returns `kInvalidArgument` if there is no such group, or if a
  /// key has a bad size, names a block of another group, or is new and listed twice.
  absl::StatusOr<Reservation> Reserve(int group, BlockKeys keys, std::string_view parent = {});

  /// Returns the host pages of each key in turn, `pages_per_block[group]` for each, as
  /// `OffloadPool` takes them. Returns `kInvalidArgument` if a key is not held.
  absl::StatusOr<std::vector<int32_t>> PagesOf(BlockKeys keys) const;

  /// Marks pending blocks as ready, once their pages have been written. They stay held. Returns
  /// `kInvalidArgument` unless every key is held and pending.
  absl::Status Commit(BlockKeys keys);
  /// Marks pending blocks as absent, when their write has failed or was given up. They stay held,
  /// so they still need `Release`. Returns `kInvalidArgument` unless every key is held and pending.
  absl::Status Abort(BlockKeys keys);

  /// Drops one hold on each key. A ready block with no hold left can be evicted, the later keys
  /// first. Any other block with no hold left is removed, and its pages are freed.
  ///
  /// Returns `kInvalidArgument` if a key is listed more often than it is held.
  absl::Status Release(BlockKeys keys);

  /// Removes every block that nothing holds.
  void DropCached();

  /// Returns gauges of the free, cached and held pages and a counter of evictions, for
  /// `ToPrometheus`. Each name starts with `offload_`. Throws `std::bad_alloc` if host memory runs
  /// out.
  std::vector<Metric> Metrics() const;

 private:
  struct State;
  explicit OffloadIndex(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

namespace internal {

// Returns kInvalidArgument unless each key has 1 to kMaxBlockKeyBytes bytes.
absl::Status CheckBlockKeys(BlockKeys keys);
// The SHA-256 digest that stands for an engine's key in a store's records.
PrefixKey DigestOfBlockKey(std::string_view key);

}  // namespace internal
}  // namespace kvcache
