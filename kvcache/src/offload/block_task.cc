#include "offload/block_task.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "errors.h"
#include "tiers/prefix_use.h"
#include "tiers/record_pool.h"

namespace kvcache::internal {
namespace {

std::vector<int64_t> Ascending(size_t count) {
  std::vector<int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

// A store forgets first what was used first, and a prefix is of no use without its start.
std::vector<int64_t> TailFirst(size_t count) {
  std::vector<int64_t> indices = Ascending(count);
  std::ranges::reverse(indices);
  return indices;
}

}  // namespace

BlockTask::BlockTask(std::shared_ptr<BlockStore> store, StoreOp op, int group, BlockKeys keys,
                     std::span<const int32_t> pages)
    : store_(std::move(store)),
      format_(store_->formats[group]),
      op_(op),
      pages_(pages.begin(), pages.end()),
      flags_(keys.size()) {
  keys_.reserve(keys.size());
  for (const std::string& key : keys) keys_.push_back(DigestOfBlockKey(key));
}

bool BlockTask::IsOver() {
  const State state = Poll();
  if (state == State::kPending) return false;
  if (!IsAtHome()) return true;
  const std::scoped_lock lock(mutex_);
  if (state == State::kTimedOut && !std::exchange(counted_, true)) {
    store_->link.Note(Trouble::kTimedOut, std::ranges::count(flags_, 0),
                      "a job passed its time-out");
    if (op_ == StoreOp::kExists) store_->answering = false;
  }
  return true;
}

void BlockTask::Cancel() {
  Drop();
  IsOver();
}

template <class Change>
bool BlockTask::WhilePending(const Change& change) {
  const std::scoped_lock lock(mutex_);
  if (store_->closing || Poll() != State::kPending) return false;
  change();
  return true;
}

template <class CopyPart>
void BlockTask::ForEachPage(int64_t index, uint8_t* record, const CopyPart& copy) const {
  const int32_t* page = &pages_[index * (pages_.size() / keys_.size())];
  for (int64_t at = kRecordHeaderBytes; at < record_bytes(); at += store_->page_bytes, ++page) {
    copy(store_->host + *page * store_->page_bytes, record + at,
         std::min(store_->page_bytes, record_bytes() - at));
  }
}

std::vector<StoreItem> BlockTask::Call(StoreOp op, std::span<const int64_t> indices,
                                       uint8_t* records) {
  if (indices.empty() || !WhilePending([] {})) return {};
  std::vector<StoreItem> items(indices.size());
  for (int64_t i = 0; i < std::ssize(items); ++i) {
    items[i].key = format_.KeyOf(EntryOf(indices[i]));
    if (records != nullptr)
      items[i].bytes = std::span(records + i * record_bytes(), record_bytes());
  }
  CallStore(*store_->link.store(), op, items);
  if (IsOver()) return {};
  store_->link.NoteFailures(items);
  if (op == StoreOp::kExists) {
    store_->answering = std::ranges::any_of(items, [](const StoreItem& item) {
      return item.status == KeyStatus::kOk || item.status == KeyStatus::kMissing;
    });
  }
  return items;
}

void BlockTask::Run() {
  switch (op_) {
    case StoreOp::kExists:
      return Find();
    case StoreOp::kGet:
      Fetch();
      // Those gets were uses, from first to last.
      if (!store_->closing) TouchPrefix(*store_->link.store(), format_, keys_);
      return;
    case StoreOp::kPut:
      return Save();
  }
}

void BlockTask::Find() {
  const std::vector<int64_t> order = TailFirst(keys_.size());
  const std::vector<StoreItem> items = Call(StoreOp::kExists, order);
  WhilePending([&] {
    for (size_t i = 0; i < items.size(); ++i) flags_[order[i]] = items[i].status == KeyStatus::kOk;
  });
}

void BlockTask::Fetch() {
  const std::vector<int64_t> order = Ascending(keys_.size());
  const int64_t most = std::min(RecordsInCall(record_bytes()), std::ssize(order));
  const auto records = std::make_unique_for_overwrite<uint8_t[]>(most * record_bytes());
  for (int64_t index = 0; index < std::ssize(order);) {
    const auto batch = std::span(order).subspan(index, std::min(most, std::ssize(order) - index));
    const std::vector<StoreItem> items = Call(StoreOp::kGet, batch, records.get());
    if (items.empty()) return;
    for (const StoreItem& item : items) {
      if (!store_->link.Accept(format_, EntryOf(index), item)) {
        // The blocks after a bad one go unread. They are about to be computed again, so all are
        // put.
        if (item.status != KeyStatus::kOk && item.status != KeyStatus::kFailed) return;
        for (; index < std::ssize(order); ++index) {
          store_->link.Distrust(format_.KeyOf(EntryOf(index)));
        }
        return;
      }
      const bool kept = WhilePending([&] {
        ForEachPage(index, item.bytes.data(), std::memcpy);
        flags_[index++] = 1;
      });
      if (!kept) return;
      store_->link.NoteFetched(item);
    }
  }
}

void BlockTask::Save() {
  const std::vector<int64_t> order = TailFirst(keys_.size());
  const std::vector<StoreItem> found = Call(StoreOp::kExists, order);
  std::vector<int64_t> missing;
  std::vector<bool> stored(order.size());
  WhilePending([&] {
    for (size_t i = 0; i < found.size(); ++i) {
      if (store_->link.NeedsPut(found[i])) {
        missing.push_back(order[i]);
      } else if (found[i].status == KeyStatus::kOk) {
        stored[order[i]] = true;
        flags_[order[i]] = 1;
      }
    }
  });
  std::ranges::reverse(missing);

  GrowingPrefix prefix(keys_, std::move(stored), std::ssize(missing));
  const int64_t most = std::min(RecordsInCall(record_bytes()), std::ssize(missing));
  const auto records = std::make_unique_for_overwrite<uint8_t[]>(most * record_bytes());
  for (std::span<const int64_t> rest = missing; !rest.empty();) {
    const std::span<const int64_t> batch = rest.first(std::min(most, std::ssize(rest)));
    if (prefix.IsPastGap({EntryKind::kBlock, batch.front()})) {
      return store_->link.Note(Trouble::kDropped, std::ssize(rest),
                               "it did not keep the start of their prefix");
    }
    rest = rest.subspan(batch.size());
    std::vector<GrowingPrefix::Record> put;
    uint8_t* record = records.get();
    for (const int64_t index : batch) {
      const auto read = [](const uint8_t* page, uint8_t* part, int64_t bytes) {
        std::memcpy(part, page, bytes);
      };
      if (!WhilePending([&] { ForEachPage(index, record, read); })) return;
      Seal(format_.HeaderOf(EntryOf(index)), std::span(record, record_bytes()));
      record += record_bytes();
      put.push_back({EntryKind::kBlock, index});
    }
    const std::vector<StoreItem> items = Call(StoreOp::kPut, batch, records.get());
    WhilePending([&] {
      for (size_t i = 0; i < items.size(); ++i) {
        flags_[batch[i]] = items[i].status == KeyStatus::kOk;
        if (flags_[batch[i]] != 0) store_->link.NoteSaved(items[i]);
      }
    });
    if (!store_->closing) prefix.AfterPut(*store_->link.store(), format_, put);
  }
}

}  // namespace kvcache::internal
