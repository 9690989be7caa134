#include "eviction/queues.h"
#include "kvcache/allocator/eviction.h"

namespace kvcache {
namespace {

class Lru final : public EvictionPolicy {
 public:
  explicit Lru(int32_t capacity) : idle_(capacity, 1) {}

  void Add(int32_t, uint64_t, int32_t) override {}
  void Idle(std::span<const int32_t> run) override {
    for (const int32_t entry : run) idle_.Push(0, entry);
  }
  void Reuse(int32_t entry) override { idle_.Remove(entry); }
  void Remove(int32_t entry) override { idle_.Remove(entry); }

  int32_t Evict() override {
    const int32_t victim = idle_.Oldest(0);
    idle_.Remove(victim);
    return victim;
  }

 private:
  internal::Queues idle_;
};

}  // namespace

std::unique_ptr<EvictionPolicy> MakeLru(int32_t capacity) {
  return std::make_unique<Lru>(capacity);
}

}  // namespace kvcache
