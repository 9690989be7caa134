#include "tiers/store_call.h"

#include <cxxabi.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "errors.h"

namespace kvcache {
namespace internal {

bool IsStoreKey(std::string_view key) {
  return !key.empty() && key.size() <= kMaxStoreKeyBytes && std::ranges::all_of(key, [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_';
  });
}

void Fail(StoreItem& item, KeyStatus status, std::string_view error) {
  item.status = status;
  try {
    item.error = error;
  } catch (const std::bad_alloc&) {
    item.error = "out of memory";  // Short enough to need none.
  }
}

void Deliver(StoreItem& item, std::span<const uint8_t> value) {
  std::copy_n(value.begin(), std::min(value.size(), item.bytes.size()), item.bytes.begin());
  item.size = std::ssize(value);
  item.status = KeyStatus::kOk;
}

StoreCall::StoreCall(std::shared_ptr<RecordStore> store, StoreOp op, std::vector<StoreItem>&& items,
                     std::shared_ptr<void> owner)
    : store_(std::move(store)), op_(op), owner_(std::move(owner)) {
  unanswered_.reserve(items.size());
  for (const StoreItem& item : items) unanswered_.push_back({.key = item.key});
  items_ = std::move(items);
}

std::span<const StoreItem> StoreCall::Results() {
  const State state = Wait();
  if (state == State::kFinished) return items_;
  std::call_once(made_unanswered_, [&] {
    for (StoreItem& item : unanswered_) {
      if (state == State::kTimedOut) {
        Fail(item, KeyStatus::kTimedOut, "no answer within the time-out");
      } else if (!IsAtHome()) {
        Fail(item, KeyStatus::kFailed, kNotAtHome);
      } else {
        Fail(item, KeyStatus::kFull, "the queue is full or closed");
      }
    }
  });
  return unanswered_;
}

}  // namespace internal

namespace {

void CallWithGoodKeys(RecordStore& store, StoreOp op, std::span<StoreItem> items) {
  const auto fail_all = [&](const char* error) {
    for (StoreItem& item : items) internal::Fail(item, KeyStatus::kFailed, error);
  };
  try {
    switch (op) {
      case StoreOp::kPut:
        return store.Put(items);
      case StoreOp::kGet:
        return store.Get(items);
      case StoreOp::kExists:
        return store.Exists(items);
    }
    fail_all("op: needs put, get or exists");
  } catch (const abi::__forced_unwind&) {
    throw;  // The thread is being ended, as an interpreter does at its exit.
  } catch (const std::bad_alloc&) {
    fail_all("out of memory");
  } catch (...) {
    // Its message is not ours, and might quote a URL.
    fail_all("the store threw an exception");
  }
}

}  // namespace

void CallStore(RecordStore& store, StoreOp op, std::span<StoreItem> items) {
  for (StoreItem& item : items) {
    item.size = 0;
    internal::Fail(item, KeyStatus::kFailed, "");
  }
  while (!items.empty()) {
    const auto bad = std::ranges::find_if_not(items, internal::IsStoreKey, &StoreItem::key);
    if (bad != items.begin()) CallWithGoodKeys(store, op, {items.begin(), bad});
    if (bad == items.end()) return;
    static_assert(kMaxStoreKeyBytes == 128);
    internal::Fail(*bad, KeyStatus::kFailed, "key: needs 1 to 128 letters, digits, - and _");
    items = {bad + 1, items.end()};
  }
}

bool StoreRequest::Done() const {
  return call_ == nullptr || call_->Poll() != internal::Task::State::kPending;
}

std::span<const StoreItem> StoreRequest::Wait() const {
  return call_ != nullptr ? call_->Results() : refused_;
}

bool StoreRequest::WaitFor(std::chrono::milliseconds patience) const {
  return call_ == nullptr || call_->WaitFor(patience) != internal::Task::State::kPending;
}

absl::StatusOr<StoreQueue> StoreQueue::Create(std::shared_ptr<RecordStore> store,
                                              const QueueOptions& options) try {
  if (store == nullptr) return internal::Invalid("store: got a null pointer");
  StoreQueue queue;
  queue.store_ = std::move(store);
  KVCACHE_ASSIGN_OR_RETURN(queue.work_, internal::WorkQueue::Create(options));
  return queue;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

StoreRequest StoreQueue::Submit(StoreOp op, std::vector<StoreItem> items,
                                std::shared_ptr<void> owner) const {
  StoreRequest request;
  try {
    request.call_ =
        std::make_shared<internal::StoreCall>(store_, op, std::move(items), std::move(owner));
    work_->Submit(request.call_);
  } catch (const std::bad_alloc&) {
    if (request.call_ != nullptr) {
      request.call_->Drop();
    } else {
      request.refused_ = std::move(items);  // NOLINT(bugprone-use-after-move): see StoreCall.
      for (StoreItem& item : request.refused_) {
        item.bytes = {};
        internal::Fail(item, KeyStatus::kFull, "out of memory");
      }
    }
  }
  return request;
}

}  // namespace kvcache
