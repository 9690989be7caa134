#include "cache/mover.h"

#include "errors.h"
#include "operands.h"
#include "paged/pages.h"
#include "rounding.h"
#include "tensor_checks.h"

namespace kvcache::internal {
namespace {

// The host waits only if it gets this many calls ahead of the copies.
constexpr int64_t kTransferTurns = 64;
constexpr int64_t kFirstWords = 4096;
constexpr int64_t kMostStages = 32;

using Moves = std::vector<Transfers::Move>;

std::array<const Moves*, 4> ListsOf(const Transfers::Group& group) {
  return {&group.offloads, &group.exports, &group.onloads, &group.imports};
}

absl::Status CopyEitherWay(const Region& region, const TensorView& near, const TensorView& far,
                           const TensorView& moves, bool inward, Stream stream) {
  if (moves.shape[0] == 0 || near.shape[0] == 0) return absl::OkStatus();
  const TensorView near_ids = moves.Select(1, 0);
  const TensorView far_ids = moves.Select(1, 1);
  return inward ? CopyPages(region.layout, near, near_ids, far, far_ids, {stream})
                : CopyPages(region.layout, far, far_ids, near, near_ids, {stream});
}

}  // namespace

absl::StatusOr<std::unique_ptr<Mover>> Mover::Create(const CacheConfig& config,
                                                     const MemoryMap& map, MemoryMap host,
                                                     const PageAllocator& allocator) {
  std::unique_ptr<Mover> mover(new Mover(map));
  mover->host_ = std::move(host);
  for (int index = 0; index < std::ssize(config.groups); ++index) {
    const CacheGroup& group = config.groups[index];
    const EntryKind kind = EntryKindOf(group.pool().retention());
    mover->most_host_moves_ += group.host_pages + std::min(group.host_pages, group.num_pages);
    KVCACHE_ASSIGN_OR_RETURN(const int64_t pages, allocator.PagesInEntry(index));
    int64_t& bytes = mover->payload_bytes_[static_cast<size_t>(kind)];
    mover->groups_.push_back({kind, pages, bytes});
    bytes += pages * map.PageBytes(index);
  }
  if (mover->host_.bytes > 0) {
    KVCACHE_ASSIGN_OR_RETURN(mover->host_memory_,
                             Tensor::Pinned(DType::kUint8, {mover->host_.bytes}, config.device));
  }
  KVCACHE_RETURN_IF_ERROR(mover->Start());
  mover->host_.PlaceIn(mover->host_memory_);
  return mover;
}

Mover::~Mover() {
  if (stream_ == nullptr) return;
  Synchronize(device_, stream_).IgnoreError();
  cuda::OnDevice(device_, [&] { return cuda::DestroyStream(stream_); }).IgnoreError();
}

absl::Status Mover::Start() {
  KVCACHE_ASSIGN_OR_RETURN(staging_, Staging::Create(device_, kTransferTurns, kFirstWords));
  KVCACHE_ASSIGN_OR_RETURN(caller_, Event::Create(device_));
  if (device_.is_cuda()) {
    KVCACHE_ASSIGN_OR_RETURN(stream_, cuda::OnDevice(device_, cuda::CreateStream));
  }
  KVCACHE_RETURN_IF_ERROR(MakeRoomFor({}));
  int64_t layers = 1;
  for (const std::vector<Region>& group : map_.groups)
    layers = std::max(layers, group[0].pages.shape[0]);
  stages_.resize(std::min(layers, kMostStages));
  for (Event& stage : stages_) {
    KVCACHE_ASSIGN_OR_RETURN(stage, Event::Create(device_));
  }
  return absl::OkStatus();
}

absl::Status Mover::CheckPayloads(std::span<const Entry> entries, const TensorView& rows) const {
  int64_t bytes = 0;
  for (const Entry& entry : entries) {
    if (entry.kind <= EntryKind::kCheckpoint) bytes = std::max(bytes, PayloadBytes(entry.kind));
  }
  KVCACHE_RETURN_IF_ERROR(
      CheckTensor("payloads", rows, rows.device.is_cuda() ? device_ : rows.device));
  if (rows.rank != 2 || rows.shape[0] != std::ssize(entries) || rows.shape[1] < bytes) {
    return Invalid("payloads: got ", rows, ", needs uint8[", entries.size(), ", at least ", bytes,
                   "]");
  }
  KVCACHE_RETURN_IF_ERROR(CheckPageBytes("payloads", rows, rows.shape[1], 2));
  KVCACHE_RETURN_IF_ERROR(Operands()
                              .Output("payloads", rows)
                              .Input("the cache's pages", map_.memory)
                              .Input("the cache's host pages", host_.memory)
                              .CheckDisjoint());
  return CheckReachable("payloads", rows, device_);
}

absl::Status Mover::MakeRoomFor(std::span<const Entry> entries) {
  int64_t moves = most_host_moves_;
  for (const Group& group : groups_) {
    moves += group.entry_pages * std::ranges::count(entries, group.kind, &Entry::kind);
  }
  if (2 * moves <= spare_.view().shape[0]) return absl::OkStatus();
  const int64_t words = 2 * moves + std::max(2 * (moves - most_host_moves_), 16 * kFirstWords);
  if (device_.is_cuda()) {
    KVCACHE_ASSIGN_OR_RETURN(Tensor larger, Tensor::Empty(DType::kInt32, {words}, device_));
    ids_.push_back(std::move(larger));
  }
  KVCACHE_ASSIGN_OR_RETURN(spare_, Tensor::Empty(DType::kInt32, {words}));
  return absl::OkStatus();
}

absl::StatusOr<TensorView> Mover::Upload(const Transfers& transfers, int64_t first_entry) {
  int64_t count = 0;
  for (const Transfers::Group& group : transfers.groups) {
    for (const Moves* list : ListsOf(group)) count += std::ssize(*list);
  }
  const absl::StatusOr<int32_t*> staged = staging_.Begin(transfers.ticket, 2 * count);
  if (!absl::IsUnavailable(staged.status())) KVCACHE_RETURN_IF_ERROR(staged.status());
  int32_t* const words = staged.value_or(spare_.data<int32_t>());
  if (transfers.ticket > staging_.turns())
    ended_ = std::max(ended_, transfers.ticket - staging_.turns());
  int32_t* next = words;
  for (size_t index = 0; index < groups_.size(); ++index) {
    const Transfers::Group& group = transfers.groups[index];
    for (const Moves* list : ListsOf(group)) {
      const bool payload = list == &group.exports || list == &group.imports;
      for (const Transfers::Move& move : *list) {
        *next++ = move.device;
        *next++ = payload
                      ? static_cast<int32_t>(move.far / groups_[index].entry_pages - first_entry)
                      : move.far;
      }
    }
  }
  if (!device_.is_cuda()) return TensorView(words, DType::kInt32, {count, 2});
  const TensorView ids(ids_.back().view().data, DType::kInt32, {count, 2}, device_);
  KVCACHE_RETURN_IF_ERROR(Copy(ids, TensorView(words, DType::kInt32, {count, 2}), stream_));
  return ids;
}

absl::Status Mover::CopyHostPages(size_t group, const TensorView& moves, bool inward, int64_t stage,
                                  int64_t stages) {
  for (size_t part = 0; part < map_.groups[group].size(); ++part) {
    const Region& region = map_.groups[group][part];
    // Layer l is in stage l * stages / layers.
    const int64_t layers = region.pages.shape[0];
    const int64_t first = CeilDiv(stage * layers, stages);
    const int64_t count = CeilDiv((stage + 1) * layers, stages) - first;
    KVCACHE_RETURN_IF_ERROR(CopyEitherWay(region, region.pages.Slice(0, first, count),
                                          host_.groups[group][part].pages.Slice(0, first, count),
                                          moves, inward, stream_));
  }
  return absl::OkStatus();
}

// Each entry has its pages in a row of `moves`, so every k-th move goes to the same part of a row.
absl::Status Mover::CopyPayloads(size_t group, const TensorView& moves, bool inward,
                                 const Payloads& payloads) {
  if (moves.shape[0] == 0) return absl::OkStatus();
  const TensorView& rows = payloads.rows;
  const int64_t pages = groups_[group].entry_pages;
  char* place = static_cast<char*>(rows.data) + groups_[group].payload_offset;
  for (const Region& region : (payloads.source == Tier::kHost ? host_ : map_).groups[group]) {
    // The device reaches host pages too. A copy by the host would have to wait for their offload.
    TensorView near = region.pages;
    near.device = device_;
    const int64_t layers = region.pages.shape[0];
    const int64_t page_bytes = region.layout.page_bytes();
    for (int64_t k = 0; k < pages; ++k, place += layers * page_bytes) {
      TensorView far(place, DType::kUint8, {layers, rows.shape[0], page_bytes}, rows.device);
      far.strides = {page_bytes, rows.strides[0], 1};
      TensorView every_kth = moves.Slice(0, k, moves.shape[0] / pages);
      every_kth.strides[0] *= pages;
      KVCACHE_RETURN_IF_ERROR(CopyEitherWay(region, near, far, every_kth, inward, stream_));
    }
  }
  return absl::OkStatus();
}

absl::Status Mover::Run(const Transfers& transfers, const Event& after, const Payloads* payloads) {
  if (transfers.ticket == 0) return absl::OkStatus();
  KVCACHE_RETURN_IF_ERROR(after.MakeWait(stream_));
  KVCACHE_ASSIGN_OR_RETURN(const TensorView ids,
                           Upload(transfers, payloads != nullptr ? payloads->first_entry : 0));
  enum : uint8_t { kOffloads, kExports, kOnloads, kImports };
  int64_t used = 0;
  bool loads = false;
  for (size_t group = 0; group < groups_.size(); ++group) {
    for (int list = 0; const Moves* listed : ListsOf(transfers.groups[group])) {
      groups_[group].moves[list++] = ids.Slice(0, used, std::ssize(*listed));
      used += std::ssize(*listed);
    }
    loads = loads || !transfers.groups[group].onloads.empty();
    KVCACHE_RETURN_IF_ERROR(CopyHostPages(group, groups_[group].moves[kOffloads], false, 0, 1));
  }
  for (int64_t stage = 0; loads && stage < std::ssize(stages_); ++stage) {
    for (size_t group = 0; group < groups_.size(); ++group) {
      KVCACHE_RETURN_IF_ERROR(
          CopyHostPages(group, groups_[group].moves[kOnloads], true, stage, std::ssize(stages_)));
    }
    KVCACHE_RETURN_IF_ERROR(stages_[stage].Record(stream_));
    staged_ticket_ = transfers.ticket;
  }
  const Event& end = staging_.EndOf(transfers.ticket);
  if (payloads == nullptr) return end.Record(stream_);

  KVCACHE_RETURN_IF_ERROR(caller_.Record(payloads->stream));
  KVCACHE_RETURN_IF_ERROR(caller_.MakeWait(stream_));
  for (size_t group = 0; group < groups_.size(); ++group) {
    KVCACHE_RETURN_IF_ERROR(CopyPayloads(group, groups_[group].moves[kExports], false, *payloads));
    KVCACHE_RETURN_IF_ERROR(CopyPayloads(group, groups_[group].moves[kImports], true, *payloads));
  }
  KVCACHE_RETURN_IF_ERROR(end.Record(stream_));
  return end.MakeWait(payloads->stream);
}

absl::Status Mover::MakeWait(Ticket ticket, Stream stream) {
  if (ticket <= ended_) return absl::OkStatus();
  const Event& end = staging_.EndOf(ticket);
  KVCACHE_ASSIGN_OR_RETURN(const bool done, end.IsDone());
  if (!done) return end.MakeWait(stream);
  ended_ = ticket;
  return absl::OkStatus();
}

absl::Status Mover::MakeWaitForLayer(Site site, Stream stream) const {
  const int64_t layers = map_.groups[site.group][0].pages.shape[0];
  return stages_[site.layer * std::ssize(stages_) / layers].MakeWait(stream);
}

}  // namespace kvcache::internal
