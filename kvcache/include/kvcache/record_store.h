#pragma once

// Places that keep bytes by key. They know nothing of pages: StoreTier joins one to a Cache.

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

enum class StoreOp : uint8_t { kPut, kGet, kExists };
enum class KeyStatus : uint8_t { kOk, kMissing, kFull, kTimedOut, kFailed };

inline constexpr size_t kMaxStoreKeyBytes = 128;

struct StoreItem {
  std::string key;           // Letters, digits, '-' and '_'.
  std::span<uint8_t> bytes;  // The value of a put, or the room for that of a get.

  // The store sets the rest.
  KeyStatus status = KeyStatus::kFailed;
  int64_t size = 0;   // After a get, the whole value's. Only what fits in `bytes` is copied.
  std::string error;  // Why the key failed. It is logged, so it must hold no credential.
};

// A back end. Its calls block, come from several threads at once, and must return in the end. It
// may forget any key at any time. A put replaces the value, and a reader sees all of one or none.
//
// A store that evicts should lose what was used least recently. Every call is a use of its keys,
// and within a call later keys count as more recent. A tier relies on that to lose a prefix's end
// before its start.
class KVCACHE_API RecordStore {
 public:
  virtual ~RecordStore() = default;

  virtual void Put(std::span<StoreItem> items) = 0;
  virtual void Get(std::span<StoreItem> items) = 0;
  // A tier does not put again what exists, and renews keys with this. It must see finished puts.
  virtual void Exists(std::span<StoreItem> items) = 0;

  // For logs, and so with no credential.
  virtual std::string Name() const = 0;
};

// file:///PATH or valkey[s]://[USER:PASSWORD@]HOST[:PORT][/DB], with the options in docs/tiers.md.
// A server is not contacted until the first call. No error repeats the URL.
KVCACHE_API absl::StatusOr<std::shared_ptr<RecordStore>> OpenStore(std::string_view url);

// Whether this build can open valkey:// URLs.
KVCACHE_API bool HasValkey();

// One blocking call. Bad keys fail without reaching the store, and an exception fails the batch.
KVCACHE_API void CallStore(RecordStore& store, StoreOp op, std::span<StoreItem> items);

struct QueueOptions {
  int threads = 2;
  int max_waiting = 256;                      // Requests that no thread has started.
  std::chrono::milliseconds timeout{10'000};  // From a request's submission to its end.
};

namespace internal {
class StoreCall;
class WorkQueue;
}  // namespace internal

// A call in the background. Dropping it does not cancel the call.
class KVCACHE_API StoreRequest {
 public:
  // True once the call has ended or its time is up.
  bool Done() const;

  // Blocks until Done. If time ran out first, every item is kTimedOut and has no bytes, although a
  // put may still take effect. The items live as long as the request.
  std::span<const StoreItem> Wait() const;
  // Blocks until Done, or for `patience`. Returns Done.
  bool WaitFor(std::chrono::milliseconds patience) const;

 private:
  friend class StoreQueue;
  StoreRequest() = default;

  std::shared_ptr<internal::StoreCall> call_;
  std::vector<StoreItem> refused_;  // The results, if there was no memory for a call.
};

// Makes a store asynchronous. Any thread may submit. Destroying it fails the requests that have
// not started, and waits for the others.
class KVCACHE_API StoreQueue {
 public:
  static absl::StatusOr<StoreQueue> Create(std::shared_ptr<RecordStore> store,
                                           const QueueOptions& options = {});

  // Never blocks or throws: a full queue, or no memory, makes every item kFull. A call can outlast
  // its time-out, so it holds `owner`, which keeps the items' bytes alive.
  StoreRequest Submit(StoreOp op, std::vector<StoreItem> items,
                      std::shared_ptr<void> owner = nullptr) const;

 private:
  StoreQueue() = default;

  std::shared_ptr<RecordStore> store_;
  std::shared_ptr<internal::WorkQueue> work_;
};

}  // namespace kvcache
