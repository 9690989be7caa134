#pragma once

#include "cache/memory_map.h"
#include "cache/staging.h"

namespace kvcache::internal {

// Carries out an allocator's Transfers, in order, on a stream of its own. It owns the host pool.
class Mover {
 public:
  // `map` must outlive it. `host` is the map of the pool that it allocates.
  static absl::StatusOr<std::unique_ptr<Mover>> Create(const CacheConfig& config,
                                                       const MemoryMap& map, MemoryMap host,
                                                       const PageAllocator& allocator);
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  ~Mover();

  // The caller's side of an export or an import.
  struct Payloads {
    TensorView rows;
    Stream stream;
    Tier source = Tier::kDevice;  // Of an export.
    int64_t first_entry = 0;      // Which of the allocator's entries has the first row.
  };
  absl::Status CheckPayloads(std::span<const Entry> entries, const TensorView& rows) const;
  int64_t PayloadBytes(EntryKind kind) const { return payload_bytes_[static_cast<size_t>(kind)]; }

  // Allocates what Run needs to export or import these, so call it before the allocator plans that.
  absl::Status MakeRoomFor(std::span<const Entry> entries);

  // Enqueues the copies, to start once `after` has passed. Only a CUDA error makes it fail.
  absl::Status Run(const Transfers& transfers, const Event& after,
                   const Payloads* payloads = nullptr);

  // Makes `stream` wait for a ticket's transfers, unless they are known to have ended.
  absl::Status MakeWait(Ticket ticket, Stream stream);
  // Whether waiting layer by layer will do for this ticket, and is needed.
  bool CanWaitByLayer(Ticket ticket) const { return ticket > ended_ && ticket <= staged_ticket_; }
  absl::Status MakeWaitForLayer(Site site, Stream stream) const;

  // The host waits until all transfers have ended.
  absl::Status Finish() const { return Synchronize(device_, stream_); }

  const MemoryMap& host() const { return host_; }

 private:
  struct Group {
    EntryKind kind;
    int64_t entry_pages;
    int64_t payload_offset;
    std::array<TensorView, 4> moves{};  // Of the running call: its share of the ids, for each list.
  };

  explicit Mover(const MemoryMap& map) : device_(map.memory.device), map_(map) {}

  absl::Status Start();
  // Of int32 [moves, 2]: the device's page and the far one.
  absl::StatusOr<TensorView> Upload(const Transfers& transfers, int64_t first_entry);
  absl::Status CopyHostPages(size_t group, const TensorView& moves, bool inward, int64_t stage,
                             int64_t stages);
  absl::Status CopyPayloads(size_t group, const TensorView& moves, bool inward,
                            const Payloads& payloads);

  Device device_;
  const MemoryMap& map_;
  MemoryMap host_;
  Tensor host_memory_;
  std::vector<Group> groups_;
  std::array<int64_t, 2> payload_bytes_{};

  Stream stream_ = nullptr;
  Staging staging_;          // A turn for each ticket.
  std::vector<Tensor> ids_;  // The last is the largest. Freeing the rest would wait for the device.
  // Pageable ids, for when the staging cannot grow. A copy from it has read it by the time it
  // returns.
  Tensor spare_;
  int64_t most_host_moves_ = 0;  // Offloads and onloads in one call.
  Event caller_;
  // Loads go in stages, each a share of every group's layers. These are of the latest.
  std::vector<Event> stages_;
  Ticket staged_ticket_ = 0;
  Ticket ended_ = 0;
};

}  // namespace kvcache::internal
