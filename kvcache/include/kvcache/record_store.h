#pragma once

/// @file
/// Key-value stores for records, such as a directory or a Valkey server, and a queue that calls one
/// in the background. A store knows nothing of pages: a `StoreTier` or an `OffloadPool` joins it to
/// them. See docs/tiers.md.

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kvcache/quant/macros.h"

namespace kvcache {

/// Which method of a `RecordStore` to call.
enum class StoreOp : uint8_t {
  kPut,    ///< `RecordStore::Put`: write values.
  kGet,    ///< `RecordStore::Get`: read values.
  kExists  ///< `RecordStore::Exists`: ask which keys are present.
};

/// The outcome of a store's call for one key.
enum class KeyStatus : uint8_t {
  kOk,        ///< The value was written, was read, or exists.
  kMissing,   ///< The store does not have the key.
  kFull,      ///< There was no room, in the store or in the queue before it.
  kTimedOut,  ///< No answer came in time. A put may still take effect.
  kFailed     ///< Any other failure. `StoreItem::error` may say why.
};

/// The longest `StoreItem::key`.
inline constexpr size_t kMaxStoreKeyBytes = 128;

/// One key of a call to a `RecordStore`. The caller sets `key` and `bytes`, and the store sets the
/// other fields.
struct StoreItem {
  std::string key;  ///< 1 to `kMaxStoreKeyBytes` ASCII letters, digits, '-' and '_'.
  /// The caller's memory: the value for a put, or the buffer for a get. `Exists` does not use it.
  std::span<uint8_t> bytes;

  KeyStatus status = KeyStatus::kFailed;  ///< The outcome, which the store sets.
  /// After a get, the size of the whole value. Only as much as fits in `bytes` is copied.
  int64_t size = 0;
  /// Why the key failed. It is logged, so the store must put no credential in it.
  std::string error;
};

/// The interface of a key-value store. `OpenStore` opens the built-in ones; derive from this class
/// to add your own.
///
/// Calls block, come from several threads at once, and must return eventually. Each sets
/// `StoreItem::status` for every item. A store may forget any key at any time.
///
/// A store that evicts should drop the least recently used key. Every call counts as a use of its
/// keys, and within a call later keys count as more recent. A tier relies on that order to lose the
/// end of a prefix before its start.
class KVCACHE_API RecordStore {
 public:
  /// Destroys the store. Tiers, pools and queues share its ownership while they use it.
  virtual ~RecordStore() = default;

  /// Stores each item's `bytes` under its `key`, replacing any earlier value, and sets its
  /// `status`. A concurrent reader must see a whole value or none.
  virtual void Put(std::span<StoreItem> items) = 0;

  /// Reads the value of each item's `key`. For a key that is present, it copies as much as fits in
  /// `bytes`, sets `size` to the whole value's size, and sets `KeyStatus::kOk`. For an absent key
  /// it sets `KeyStatus::kMissing`.
  virtual void Get(std::span<StoreItem> items) = 0;

  /// Sets each item's `status` to `KeyStatus::kOk` if its key is present, and to
  /// `KeyStatus::kMissing` if not. It must see every put that has finished.
  ///
  /// A tier calls it to avoid putting a record again, and to mark keys as recently used.
  virtual void Exists(std::span<StoreItem> items) = 0;

  /// Returns a name for log messages, which must contain no credential.
  virtual std::string Name() const = 0;
};

/// Opens a built-in store: `file:///PATH` for a directory, or
/// `valkey://[USER:PASSWORD@]HOST[:PORT][/DB]` for a server. `valkeys://` uses TLS, and `redis://`
/// and `rediss://` are synonyms. docs/tiers.md lists the URL's options. A server is not contacted
/// until the first call.
///
/// Fails with `kInvalidArgument` for a bad URL or an unusable directory, and with
/// `kFailedPrecondition` for a server's URL unless `HasValkey()`. No error repeats the URL, which
/// may hold a password.
KVCACHE_API absl::StatusOr<std::shared_ptr<RecordStore>> OpenStore(std::string_view url);

/// Returns whether this build has the Valkey client, which `OpenStore` needs for Valkey and Redis.
KVCACHE_API bool HasValkey();

/// Calls the method `op` of `store` on this thread, and blocks until it returns. The outcomes are
/// in `items`.
///
/// An item with an invalid key gets `KeyStatus::kFailed` without reaching the store. If the store
/// throws, the exception is caught, and every item of that call gets `KeyStatus::kFailed`.
KVCACHE_API void CallStore(RecordStore& store, StoreOp op, std::span<StoreItem> items);

/// The threads and limits of a queue that calls a store in the background.
struct QueueOptions {
  int threads = 2;  ///< The worker threads, from 1 to 64.
  /// The most requests that may wait for a thread, 1 or more. Further ones are dropped at once.
  int max_waiting = 256;
  /// The time allowed from a request's submission to its end, from 1 ms to a day.
  std::chrono::milliseconds timeout{10'000};
};

namespace internal {
class StoreCall;
class WorkQueue;
}  // namespace internal

/// A handle to a call that `StoreQueue::Submit` runs in the background. Destroying the handle does
/// not cancel the call.
class KVCACHE_API StoreRequest {
 public:
  /// Returns whether the call has ended or timed out, without blocking.
  bool Done() const;

  /// Blocks until the call has ended or timed out, and returns its items, which live as long as the
  /// request. After a time-out every item is `KeyStatus::kTimedOut` and has no bytes, although a
  /// put may still take effect.
  std::span<const StoreItem> Wait() const;

  /// Blocks until the call has ended or timed out, but for at most `patience`. Returns `Done()`.
  bool WaitFor(std::chrono::milliseconds patience) const;

 private:
  friend class StoreQueue;
  StoreRequest() = default;

  std::shared_ptr<internal::StoreCall> call_;
  std::vector<StoreItem> refused_;  // The results, if there was no memory for a call.
};

/// Makes a `RecordStore` asynchronous, by calling it from worker threads. Any thread may submit.
///
/// Copies of a queue share its threads. Destroying the last copy fails the requests that have not
/// started, and waits for the others.
class KVCACHE_API StoreQueue {
 public:
  /// Starts the worker threads, and shares ownership of `store`. Fails with `kInvalidArgument` for
  /// a null store or an option out of range, and with `kUnavailable` if a thread cannot be started.
  static absl::StatusOr<StoreQueue> Create(std::shared_ptr<RecordStore> store,
                                           const QueueOptions& options = {});

  /// Queues a `CallStore` of `op` on `items`. It never blocks or throws: if the queue is full or
  /// memory runs out, every item ends as `KeyStatus::kFull`.
  ///
  /// The store may go on using the items' `bytes` after the request has timed out. So pass whatever
  /// keeps those bytes alive as `owner`, which is held at least until the store returns.
  StoreRequest Submit(StoreOp op, std::vector<StoreItem> items,
                      std::shared_ptr<void> owner = nullptr) const;

 private:
  StoreQueue() = default;

  std::shared_ptr<RecordStore> store_;
  std::shared_ptr<internal::WorkQueue> work_;
};

}  // namespace kvcache
