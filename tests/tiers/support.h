#pragma once

#include <condition_variable>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>

#include "support/support.h"

namespace kvcache::test {

using Tokens = std::vector<Token>;

// Fails the test after a minute.
void Until(const std::function<bool()>& condition);

// A new temporary folder, which goes with it.
class Folder {
 public:
  Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  const std::string& path() const { return path_; }
  std::string url() const { return "file://" + path_; }

 private:
  std::string path_;
};

class MemoryStore final : public RecordStore {
 public:
  using Values = std::map<std::string, Bytes>;

  // While it lives, calls of one kind hang once `allowed` of them have passed.
  class Stall {
   public:
    Stall(MemoryStore& store, StoreOp op, int allowed = 0);
    Stall(const Stall&) = delete;
    Stall& operator=(const Stall&) = delete;
    ~Stall();

   private:
    MemoryStore& store_;
  };

  void Put(std::span<StoreItem> items) override { Call(StoreOp::kPut, items); }
  void Get(std::span<StoreItem> items) override { Call(StoreOp::kGet, items); }
  void Exists(std::span<StoreItem> items) override { Call(StoreOp::kExists, items); }
  std::string Name() const override { return "memory"; }

  void Edit(const std::function<void(Values&)>& edit);
  // The key of the value whose header has that entry.
  std::string KeyOf(const Entry& entry);
  int stalled();

  // Runs under the store's lock. It returns true if it has answered the item itself.
  std::function<bool(StoreOp, StoreItem&)> before_item;

 private:
  void Call(StoreOp op, std::span<StoreItem> items);

  std::mutex mutex_;
  std::condition_variable changed_;
  Values values_;
  std::optional<StoreOp> stalling_;
  int allowed_ = 0;
  int stalled_ = 0;
};

enum class Kind : uint8_t { kPlain, kV4, kWindowOnly };

// Room for about `tokens`. Blocks are of 64 tokens, or 256 in the V4-shaped one, which leaves a
// checkpoint every 512.
Cache CacheOf(Kind kind, Device device = {}, int64_t tokens = 4096, int64_t host_pages = 0);
Tokens TokensOf(int64_t count, int seed = 0);

// Adds a sequence, and writes its rows past the hit a block at a time. They depend on every token
// up to the end of their block, and on the salt.
SequenceId Prefill(Cache& cache, const Prompt& prompt);

// The length of a prompt's hit, and the bytes of all its pages.
struct HitBytes {
  int64_t tokens = 0;
  Bytes bytes;
};
HitBytes HitOf(Cache& cache, const Prompt& prompt);
// Checks that the hit is that long, and has the bytes that prefilling it gives.
void CheckHit(Cache& cache, Kind kind, Prompt prompt, int64_t tokens);

int64_t MetricOf(const StoreTier& tier, const std::string& name);
int64_t MetricOf(const OffloadPool& pool, const std::string& name);

}  // namespace kvcache::test
