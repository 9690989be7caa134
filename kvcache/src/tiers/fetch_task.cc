#include "tiers/fetch_task.h"

#include <algorithm>

#include "tiers/prefix_use.h"

namespace kvcache::internal {
namespace {

using enum EntryKind;

// The indices from `first` to before `end` that are not held.
std::vector<int64_t> Lacking(const std::vector<bool>& held, int64_t first, int64_t end) {
  std::vector<int64_t> indices;
  for (int64_t i = first; i < std::min(end, std::ssize(held)); ++i) {
    if (!held[i]) indices.push_back(i);
  }
  return indices;
}

}  // namespace

Holdings Holdings::Of(const PageAllocator& allocator, const RecordFormat& format,
                      std::span<const PrefixKey> keys) {
  const auto held = [&](EntryKind kind) {
    std::vector<bool> found(format.Has(kind) ? keys.size() : 0);
    for (size_t i = 0; i < found.size(); ++i)
      found[i] = allocator.Find({kind, keys[i]}).has_value();
    return found;
  };
  return {std::ssize(keys), held(kBlock), held(kCheckpoint)};
}

Reach Holdings::reach() const {
  return ReachOf(count, [&](EntryKind kind, int64_t block) {
    const std::vector<bool>& held = kind == kBlock ? blocks : checkpoints;
    return !held.empty() && !held[block];
  });
}

FetchTask::FetchTask(std::shared_ptr<StoreLink> link, std::shared_ptr<FetchMemory> memory,
                     Plan plan)
    : link_(std::move(link)),
      memory_(std::move(memory)),
      plan_(std::move(plan)),
      at_hand_(plan_.cached),
      awaited_(plan_.cached.count - plan_.cached.reach().hit) {}

StoreFetch::Progress FetchTask::Progress() {
  if (!IsAtHome()) return {.done = true};
  const bool done = Poll() != State::kPending;
  const std::scoped_lock lock(mutex_);
  if (!IsCurrent()) return {.done = true};
  return {done, at_hand_.reach().hit * plan_.block_tokens, more_};
}

int64_t FetchTask::Awaited() {
  const std::scoped_lock lock(mutex_);
  return awaited_;
}

std::optional<Arrivals> FetchTask::End() {
  if (!IsAtHome()) return std::nullopt;
  Drop();
  const std::scoped_lock lock(mutex_);
  return std::exchange(arrivals_, std::nullopt);
}

void FetchTask::Run() {
  const int64_t hit = plan_.cached.reach().hit;
  Holdings offered = plan_.cached;
  const std::vector<int64_t> blocks = Stored(kBlock, Lacking(offered.blocks, hit, offered.count));
  for (const int64_t i : blocks) offered.blocks[i] = true;
  std::vector<int64_t> checkpoints =
      Stored(kCheckpoint, Lacking(offered.checkpoints, hit, offered.reach().unbroken));
  for (const int64_t i : checkpoints) offered.checkpoints[i] = true;
  if (blocks.empty() && checkpoints.empty()) return;
  const int64_t end = 1 + std::max(blocks.empty() ? 0 : blocks.back(),
                                   checkpoints.empty() ? 0 : checkpoints.back());
  GetRecords(std::move(offered), std::move(checkpoints));

  // Those calls were uses, from first to last. This undoes that, even if the fetch was given up.
  {
    const std::scoped_lock lock(mutex_);
    if (Poll() == State::kPending) awaited_ = 0;
  }
  if (IsCurrent()) TouchPrefix(*link_->store(), plan_.space->format, keys().first(end));
}

void FetchTask::GetRecords(Holdings offered, std::vector<int64_t> checkpoints) {
  const int64_t hit = plan_.cached.reach().hit;
  const int64_t whole = offered.reach().hit;
  offered.count = std::min(offered.count, std::max(hit, plan_.longest_hit));
  link_->Note(Trouble::kDropped, whole - offered.reach().hit,
              "the cache cannot hold so long a hit");
  std::erase_if(checkpoints, [&](int64_t i) { return i >= offered.count; });

  // Blocks are of no use without a checkpoint, so its memory is taken first.
  std::shared_ptr<RecordRows> checkpoint_rows;
  if (!checkpoints.empty()) {
    checkpoint_rows = memory_->Take(plan_.space->format.RecordBytes(kCheckpoint),
                                    std::min(plan_.checkpoints, std::ssize(checkpoints)));
    if (checkpoint_rows == nullptr) return RanOutOfMemory(offered.reach().hit - hit);
  }
  GetBlocks(Lacking(plan_.cached.blocks, hit, offered.reach().hit));
  if (checkpoint_rows != nullptr) GetCheckpoints(checkpoints, checkpoint_rows);
}

void FetchTask::GetBlocks(std::span<const int64_t> indices) {
  if (indices.empty()) return;
  const int64_t bytes = plan_.space->format.RecordBytes(kBlock);
  const std::shared_ptr<RecordRows> rows = memory_->Take(bytes, std::ssize(indices));
  const int64_t count = rows != nullptr ? rows->count() : 0;
  for (int64_t row = 0; row < count; row += RecordsInCall(bytes)) {
    const int64_t asked = std::min(RecordsInCall(bytes), count - row);
    if (Get(kBlock, indices.subspan(row, asked), rows, row) < asked) return;
  }
  if (count == std::ssize(indices)) return;
  RanOutOfMemory(std::ssize(indices) - count);
  // After one that got nothing, the next would fare no better.
  const std::scoped_lock lock(mutex_);
  more_ = count > 0 && plan_.may_ask_for_more;
}

void FetchTask::GetCheckpoints(std::span<const int64_t> indices,
                               const std::shared_ptr<RecordRows>& rows) {
  const auto [unbroken, hit] = at_hand_.reach();
  int64_t row = 0;
  for (int64_t i = std::ssize(indices) - 1; i >= 0 && row < rows->count() && indices[i] >= hit;
       --i) {
    if (indices[i] < unbroken) row += Get(kCheckpoint, indices.subspan(i, 1), rows, row);
  }
}

void FetchTask::RanOutOfMemory(int64_t records) {
  link_->Note(Trouble::kDropped, records, "fetches that wait to be imported hold too much memory");
}

std::vector<StoreItem> FetchTask::Call(StoreOp op, EntryKind kind, std::span<const int64_t> indices,
                                       const RecordRows* rows, int64_t first_row) {
  if (indices.empty() || Poll() != State::kPending || !IsCurrent()) return {};
  std::vector<StoreItem> items(indices.size());
  for (int64_t i = 0; i < std::ssize(items); ++i) {
    items[i].key = plan_.space->format.KeyOf({kind, plan_.keys[indices[i]]});
    if (rows != nullptr) items[i].bytes = (*rows)[first_row + i];
  }
  {
    const std::scoped_lock lock(mutex_);
    awaited_ = std::ssize(items);
  }
  CallStore(*link_->store(), op, items);
  if (Poll() != State::kPending) return {};
  link_->NoteFailures(items);
  return items;
}

std::vector<int64_t> FetchTask::Stored(EntryKind kind, std::span<const int64_t> indices) {
  const std::vector<StoreItem> items = Call(StoreOp::kExists, kind, indices);
  std::vector<int64_t> stored;
  for (size_t i = 0; i < items.size(); ++i) {
    if (items[i].status == KeyStatus::kOk) stored.push_back(indices[i]);
  }
  return stored;
}

int64_t FetchTask::Get(EntryKind kind, std::span<const int64_t> indices,
                       const std::shared_ptr<RecordRows>& rows, int64_t first_row) {
  const std::vector<StoreItem> items = Call(StoreOp::kGet, kind, indices, rows.get(), first_row);
  size_t good = 0;
  while (good < items.size() &&
         link_->Accept(plan_.space->format, {kind, plan_.keys[indices[good]]}, items[good])) {
    link_->NoteFetched(items[good++]);
  }
  if (good < items.size() &&
      (items[good].status == KeyStatus::kOk || items[good].status == KeyStatus::kFailed)) {
    // The blocks after a bad one go unread. They are about to be computed again, so all are put.
    const int64_t end = kind == kBlock ? std::ssize(plan_.keys) : indices[good] + 1;
    for (int64_t i = indices[good]; i < end; ++i) {
      link_->Distrust(plan_.space->format.KeyOf({kind, plan_.keys[i]}));
    }
  }

  const std::scoped_lock lock(mutex_);
  if (!arrivals_.has_value() || good == 0) return 0;
  Arrived& arrived = kind == kBlock ? arrivals_->blocks : arrivals_->checkpoints;
  arrived.rows = rows;
  for (const int64_t index : indices.first(good)) {
    arrived.indices.push_back(index);
    (kind == kBlock ? at_hand_.blocks : at_hand_.checkpoints)[index] = true;
  }
  return static_cast<int64_t>(good);
}

}  // namespace kvcache::internal
