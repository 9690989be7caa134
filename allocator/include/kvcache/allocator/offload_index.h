#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kvcache/allocator/eviction.h"
#include "kvcache/allocator/metrics.h"
#include "kvcache/allocator/prefix.h"

namespace kvcache {

// The engine's own names for blocks, in the order of their prefix. Each is any 1 to
// kMaxBlockKeyBytes bytes, and must cover all that a block's contents depend on: the tokens up to
// its end, the adapter, the salt, the media and the group.
using BlockKeys = std::span<const std::string>;
inline constexpr int64_t kMaxBlockKeyBytes = 1024;

enum class BlockState : uint8_t {
  kAbsent,
  kPending,  // It has pages, and its writer has yet to Commit or Abort.
  kReady,
};

struct OffloadIndexOptions {
  // These two are an OffloadPool's.
  int64_t num_pages = 0;
  std::vector<int32_t> pages_per_block{1};  // For each group.
  EvictionFactory eviction = MakeAdaptive;
};

struct Reservation {
  int64_t held = 0;            // How many of the keys, from the first.
  std::vector<int64_t> fresh;  // Which of those the caller must write, and then Commit or Abort.
};

// Says which host pages hold an engine's blocks, and chooses which to evict. It knows ids and no
// bytes, so a scheduler's one index serves the OffloadPool of every rank.
//
// A block that is held keeps its pages. Hold a request's blocks until it has ended and its copies
// have too, and release them in one call: the eviction policy then sees whole prefixes.
//
// One thread uses it at a time. A call that fails changes nothing.
class KVCACHE_ALLOCATOR_API OffloadIndex {
 public:
  static absl::StatusOr<OffloadIndex> Create(const OffloadIndexOptions& options);

  OffloadIndex(OffloadIndex&&) noexcept;
  OffloadIndex& operator=(OffloadIndex&&) noexcept;
  ~OffloadIndex();

  // It does not count as a use.
  BlockState Find(std::string_view key) const;

  // Holds each key up to the first that is not ready, and returns how many that is.
  int64_t Hold(BlockKeys keys);

  // Holds each key up to the first for which there is no room. Those that are absent get pages,
  // from blocks that nothing holds if need be, and become pending. `parent` is the key before the
  // first, if there is one.
  absl::StatusOr<Reservation> Reserve(int group, BlockKeys keys, std::string_view parent = {});

  // Each key's pages in turn. The keys must be held.
  absl::StatusOr<std::vector<int32_t>> PagesOf(BlockKeys keys) const;

  // Pending blocks become ready, or absent. Either way they stay held.
  absl::Status Commit(BlockKeys keys);
  absl::Status Abort(BlockKeys keys);

  // Ends one hold of each key. Of those that nothing then holds, the last are evicted first, and
  // any that is not ready is forgotten.
  absl::Status Release(BlockKeys keys);

  // Forgets every block that nothing holds.
  void DropCached();

  // For ToPrometheus. Each name starts with "offload_".
  std::vector<Metric> Metrics() const;

 private:
  struct State;
  explicit OffloadIndex(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

namespace internal {

// The library shares these with the allocator; they are not API.
absl::Status CheckBlockKeys(BlockKeys keys);
// What a record has for an engine's key.
PrefixKey DigestOfBlockKey(std::string_view key);

}  // namespace internal
}  // namespace kvcache
