// The adaptive eviction policy. It sorts idle entries into kinds by their history, and keeps an LRU
// queue for each kind. A ReuseModel says which queue's oldest entry is worth least. Time is
// logical: it ticks once for each entry that becomes idle.

#include <algorithm>
#include <array>
#include <vector>

#include "eviction/queues.h"
#include "eviction/reuse_model.h"
#include "kvcache/allocator/eviction.h"

namespace kvcache {
namespace {

using internal::ReuseModel;

// The oldest entry is evicted unless another is worth less than this share of its worth. So with no
// clear evidence the policy is LRU.
constexpr double kClearlyLess = 0.6;
constexpr uint32_t kMostTurns = 63;
constexpr uint32_t kMostUses = 3;
// A request that adds more entries than this is taken to bring a document rather than a chat turn,
// and its entries get kinds of their own.
constexpr int64_t kLongAddition = 32;

// An entry's history of use. After an eviction it is kept for a while in `history_`, as a ghost.
struct Past {
  uint32_t idle_since = 0;
  // The top bits of the key's hash, to recognise a ghost.
  uint32_t tag : 23 = 0;
  // Saturates at kMostUses. 0 marks an empty place in `history_`.
  uint32_t uses : 2 = 0;
  // The entry's uses, plus the turns that its conversation had before the entry was added. All
  // blocks of a conversation are reused together, so they should have the same count.
  uint32_t turns : 6 = 0;
  uint32_t long_addition : 1 = 0;

  // One of seven bands of `turns`, with or without `long_addition`, or kind 7 if `turns` is full.
  int kind() const {
    if (turns == kMostTurns) return 7;
    const int level = turns <= 4 ? turns - 1 : 4 + (turns > 6 ? 1 : 0) + (turns > 10 ? 1 : 0);
    return 8 * long_addition + level;
  }
};

class Adaptive final : public EvictionPolicy {
 public:
  explicit Adaptive(int32_t capacity)
      : idle_(capacity, ReuseModel::kKinds),
        entries_(capacity),
        history_(kWays * std::clamp<size_t>(1 << 17, capacity, size_t{8} * capacity)),
        fit_period_(std::max(capacity / 8, 4096)) {}

  void Add(int32_t entry, uint64_t hash, int32_t parent) override {
    if (arrival_count_ == arrivals_.size()) Admit();
    const auto set = static_cast<uint32_t>(((hash & UINT32_MAX) * (history_.size() / kWays)) >> 32);
    arrivals_[arrival_count_++] = {entry, parent, set, static_cast<uint32_t>(hash >> 41)};
    __builtin_prefetch(&history_[kWays * set]);
    if (parent >= 0) __builtin_prefetch(&entries_[parent]);
  }

  void Idle(std::span<const int32_t> run) override {
    Admit();
    const bool long_addition = std::ranges::count_if(run, [&](int32_t entry) {
                                 return entries_[entry].past.uses == 1;
                               }) > kLongAddition;
    uint32_t turns = 1;
    for (const int32_t entry : run) {
      Past& past = entries_[entry].past;
      // `run` goes from child to parent. Give a parent at least its child's turns: its own ghost
      // may have been lost, and the child is useless without it.
      past.turns = turns = std::max<uint32_t>(turns, past.turns);
      past.long_addition = long_addition ? 1 : 0;
      past.idle_since = ++now_;
      entries_[entry].idle = true;
      idle_.Push(past.kind(), entry);
      SampleWaits();
    }
    if (now_ - last_fit_ >= fit_period_) {
      model_.Fit();
      last_fit_ = now_;
    }
  }

  void Reuse(int32_t entry) override {
    Remove(entry);
    CountReuse(entries_[entry].past);
  }

  void Remove(int32_t entry) override {
    Admit();
    idle_.Remove(entry);
    entries_[entry].idle = false;
  }

  int32_t Evict() override {
    Admit();
    const int32_t victim = Choose();
    const Resident& leaving = entries_[victim];
    // The victim's ghost takes an empty place in its set, or else the oldest ghost's.
    *std::ranges::max_element(SetOf(leaving), {}, [&](const Past& past) {
      return past.uses == 0 ? UINT32_MAX : AgeOf(past);
    }) = leaving.past;
    Remove(victim);
    if (const int32_t next = idle_.Oldest(leaving.past.kind()); next >= 0) {
      __builtin_prefetch(SetOf(entries_[next]).data());
    }
    return victim;
  }

 private:
  static constexpr size_t kWays = 4;

  struct Resident {
    Past past;
    // The set of `history_` that the entry's hash maps to.
    uint32_t set : 31 = 0;
    uint32_t idle : 1 = 0;
  };

  // A deferred Add. Add only prefetches the entry's set of `history_`, and Admit reads the set at
  // the next call of another method, or when `arrivals_` is full.
  struct Arrival {
    int32_t entry;
    int32_t parent;
    uint32_t set;
    uint32_t tag;
  };

  void Admit() {
    for (const Arrival& arrival : std::span(arrivals_).first(arrival_count_)) Admit(arrival);
    arrival_count_ = 0;
  }

  void Admit(const Arrival& arrival) {
    Resident& added = entries_[arrival.entry];
    added.set = arrival.set;
    added.past = {.tag = arrival.tag, .uses = 1, .turns = 1};
    for (Past& past : SetOf(added)) {
      if (past.uses == 0 || past.tag != added.past.tag) continue;
      added.past = past;
      past.uses = 0;
      return CountReuse(added.past);
    }
    // A parent on its second use ends the conversation's previous turn, so inherit its turns. A
    // parent used more often than that is a shared prompt, which says nothing about this
    // conversation.
    if (arrival.parent >= 0 && entries_[arrival.parent].past.uses < kMostUses) {
      added.past.turns = entries_[arrival.parent].past.turns;
    }
  }

  uint32_t AgeOf(const Past& past) const { return now_ - past.idle_since; }
  std::span<Past> SetOf(const Resident& entry) { return {&history_[kWays * entry.set], kWays}; }

  void CountReuse(Past& past) {
    model_.AddReuse(past.kind(), AgeOf(past));
    past.uses = std::min<uint32_t>(past.uses + 1, kMostUses);
    past.turns = std::min<uint32_t>(past.turns + 1, kMostTurns);
  }

  // Estimates the time that all idle entries and ghosts wait in one tick, by sampling one resident
  // and one ghost and weighting each by the size of its array. The generator's seed is fixed.
  void SampleWaits() {
    const auto add = [&](const Past& past, size_t of) {
      model_.AddWait(past.kind(), AgeOf(past), static_cast<double>(of));
    };
    random_ = random_ * 6364136223846793005 + 1442695040888963407;
    const Resident& resident = entries_[((random_ >> 32) * entries_.size()) >> 32];
    if (resident.idle != 0) add(resident.past, entries_.size());
    if (++next_sample_ == history_.size()) next_sample_ = 0;
    if (history_[next_sample_].uses != 0) add(history_[next_sample_], history_.size());
  }

  int32_t Choose() const {
    struct Candidate {
      int32_t entry = -1;
      uint32_t age = 0;
      double worth = 0;
    };
    Candidate oldest;
    Candidate least;
    for (int kind = 0; kind < ReuseModel::kKinds; ++kind) {
      const int32_t entry = idle_.Oldest(kind);
      if (entry < 0) continue;
      const uint32_t age = AgeOf(entries_[entry].past);
      const Candidate candidate{entry, age, model_.Worth(kind, age)};
      if (oldest.entry < 0 || age > oldest.age) oldest = candidate;
      if (least.entry < 0 || candidate.worth < least.worth) least = candidate;
    }
    return least.worth < kClearlyLess * oldest.worth ? least.entry : oldest.entry;
  }

  internal::Queues idle_;
  std::vector<Resident> entries_;
  // The ghosts, in a set-associative table by hash: 4 places for each entry of a large cache, and
  // up to 32 for each entry of a small one.
  std::vector<Past> history_;
  std::array<Arrival, 16> arrivals_{};
  size_t arrival_count_ = 0;
  ReuseModel model_;
  uint32_t fit_period_;
  uint32_t now_ = 0;
  uint32_t last_fit_ = 0;
  size_t next_sample_ = 0;
  uint64_t random_ = 1;
};

}  // namespace

std::unique_ptr<EvictionPolicy> MakeAdaptive(int32_t capacity) {
  return std::make_unique<Adaptive>(capacity);
}

}  // namespace kvcache
