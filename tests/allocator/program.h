#pragma once

// Random programs of every operation, against a model that keeps each sequence's whole past.
//
// A row's value is a hash of all the tokens up to it, and of the weights, so a page of another
// prefix, tenant or time never reads right. A back end has:
//   allocator()
//   Call(f)                returns f(a PageAllocator or a Cache), and starts its transfers
//   Reserve(batch, pasts)  also checks the old rows and writes the new, now or later. With no
//                          pasts, the step runs no kernel
//   Ended(step, aborted)
//   Export(entries), Import(entries), HasExported(entry), with a store of its own
//   Check(sequence, past)  between operations

#include <deque>
#include <map>
#include <random>
#include <set>

#include "allocator/support.h"

namespace kvcache::test {

// For each position, the hash of everything up to it.
using Past = std::vector<uint32_t>;

inline uint32_t Mix(uint32_t a, uint32_t b) {
  const uint64_t mixed = ((uint64_t{a} << 32) + b + 1) * 0x9E3779B97F4A7C15;
  return static_cast<uint32_t>(((mixed ^ (mixed >> 29)) * 0xBF58476D1CE4E5B9) >> 32);
}

// Never 0, and exact in a float.
inline uint32_t ValueOf(const Past& past, const PoolSpec& spec, int64_t row) {
  return past[(row + 1) * spec.ratio - 1] % 0xFFF000 + 1;
}

// A recurrent state after that many tokens.
inline uint32_t StateOf(const Past& past, int64_t length) {
  return length == 0 ? 0 : ValueOf(past, {}, length - 1);
}

inline int64_t FirstRowNeeded(const PoolSpec& spec, int64_t length) {
  if (!spec.window.has_value()) return 0;
  if (spec.window->chunked)
    return length == 0 ? 0 : length - 1 - (length - 1) % spec.window->tokens;
  return std::max<int64_t>(length - length % spec.window->stride - spec.window->tokens, 0);
}

// Whether a sequence of that length, or any longer one, may still read a row.
inline bool IsNeeded(const PoolSpec& spec, int64_t row, int64_t length) {
  return row >= FirstRowNeeded(spec, length) || row < spec.window.value_or(Window{}).keep_first;
}

inline std::vector<PoolSpec> Shaped(const std::string& shape, bool host) {
  std::vector<PoolSpec> pools{{28, 4}};
  if (shape == "v4") {
    pools = {{26, 4, 1, Window{6}},
             {14, 4, 2},
             {36, 2, 1, Window{2, 2, true}},
             {14, 1, 8},
             {36, 2, 1, Window{0, 8, true}}};
  } else if (shape == "odd") {
    pools = {{40, 3}, {22, 2, 3}, {50, 2, 1, Window{13}}, {30, 4, 1, Window{3, 3, true}}};
  } else if (shape == "window") {
    pools = {{24, 4, 1, Window{9}}};
  } else if (shape == "sinks") {
    pools = {{40, 4},
             {50, 2, 1, Window{.tokens = 5, .keep_first = 3}},
             {30, 4, 1, Window{.tokens = 1, .keep_first = 4}},
             {44, 2, 1, Window{.tokens = 3, .tail_only = true, .keep_first = 5}}};
  } else if (shape == "chunks") {
    pools = {{40, 2}, {40, 2, 1, Window{.tokens = 13, .chunked = true}}};
  } else if (shape == "hybrid") {
    pools = {{34, 4}, {.num_pages = 20, .recurrence = Recurrence{2}}};
  } else if (shape == "in place") {
    pools = {{36, 2, 1, Window{5}},
             {.num_pages = 22, .recurrence = Recurrence{4, true}},
             {.num_pages = 17, .recurrence = Recurrence{1, true}}};
  }
  for (PoolSpec& pool : pools) pool.host_pages = host ? pool.num_pages - 3 : 0;
  return pools;
}

using EntryName = std::pair<EntryKind, std::array<uint8_t, 32>>;
inline EntryName NameOf(const Entry& entry) { return {entry.kind, entry.key.bytes}; }

inline constexpr int64_t kLongest = 64;
inline constexpr int64_t kMostSequences = 6;

template <class BackEnd>
class Program {
 public:
  Program(BackEnd& back_end, std::vector<PoolSpec> pools, uint64_t seed)
      : back_end_(back_end), pools_(std::move(pools)), random_(seed) {}

  void Run(int64_t operations) {
    using Operation = void (Program::*)();
    static constexpr std::array<std::pair<Operation, int>, 13> kMenu{
        {{&Program::Add, 10},
         {&Program::Reserve, 30},
         {&Program::Commit, 32},
         {&Program::Abort, 3},
         {&Program::ReserveAndCancel, 2},
         {&Program::GiveIds, 8},
         {&Program::Fork, 4},
         {&Program::Truncate, 4},
         {&Program::Release, 6},
         {&Program::SuspendOrResume, 4},
         {&Program::ExportOrImport, 3},
         {&Program::Drop, 1},
         {&Program::Invalidate, 1}}};
    std::vector<Operation> choices;
    for (const auto& [operation, weight] : kMenu) choices.insert(choices.end(), weight, operation);
    for (int64_t done = 0; done < operations; ++done) {
      (this->*choices[Below(std::ssize(choices))])();
      Must(back_end_.allocator().Audit());
      for (const auto& [id, sequence] : live_) {
        if (Must(back_end_.allocator().Length(id)) != sequence.committed) FAIL("a length is wrong");
        if (!sequence.suspended) back_end_.Check(id, sequence.past);
      }
    }
    while (!open_.empty()) Commit();
    while (!live_.empty()) Release();
    for (int group = 0; group < std::ssize(pools_); ++group) {
      const int64_t padding = pools_[group].recurrence.has_value() ? 1 : 0;
      CHECK(Must(back_end_.allocator().FreePages(group)) == pools_[group].num_pages - padding);
      CHECK(Gauge(back_end_.allocator(), "free_host_pages", group) == pools_[group].host_pages);
    }
  }

  // How often each kind of thing has happened.
  std::map<std::string, int64_t> seen;

 private:
  struct Sequence {
    uint32_t tenant = 0;
    uint32_t weights = 0;
    Tokens tokens{};  // Those that it has or will have. `past` is as long.
    Past past{};
    int64_t known = 0;  // How many the allocator has been given.
    int64_t committed = 0;
    int64_t reserved = 0;
    int64_t open = 0;
    bool drafting = false;
    bool suspended = false;
    int64_t surely_retained = 0;

    void Push(Token token) {
      past.push_back(Mix(past.empty() ? Mix(tenant, weights) : past.back(), token));
      tokens.push_back(token);
    }
    void CutTo(int64_t length) {
      tokens.resize(length);
      past.resize(length);
      known = std::min(known, length);
      committed = reserved = length;
      surely_retained = std::min(surely_retained, length);
    }
    Prompt AsPrompt() const { return {.tokens = tokens, .salt = tenant == 0 ? "a" : "b"}; }
  };

  int64_t Below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }
  // Mostly one token, so that different sequences often agree.
  Token AnyToken() { return Below(12) == 0 ? 1 : 0; }

  template <class Wanted>
  Sequence* Pick(SequenceId& id, const Wanted& wanted) {
    if (live_.empty()) return nullptr;
    const auto chosen = std::next(live_.begin(), Below(std::ssize(live_)));
    id = chosen->first;
    return wanted(chosen->second) ? &chosen->second : nullptr;
  }
  static bool AtRest(const Sequence& sequence) { return sequence.open == 0 && !sequence.suspended; }

  bool Granted(const absl::Status& status, const std::string& what) {
    if (!absl::IsResourceExhausted(status)) Must(status);
    ++seen[status.ok() ? what : "out of pages"];
    return status.ok();
  }

  Sequence AnyRequest() {
    Sequence request{.tenant = Below(8) == 0 ? 1U : 0U, .weights = weights_};
    const Tokens earlier = finished_.empty() ? Tokens() : finished_[Below(std::ssize(finished_))];
    const int64_t shared = Below(2) == 0 ? std::ssize(earlier) : Below(std::ssize(earlier) + 1);
    const int64_t length = std::min(shared + Below(16), kLongest - 8);
    for (int64_t i = 0; i < length; ++i) request.Push(i < shared ? earlier[i] : AnyToken());
    return request;
  }

  void Add() {
    if (std::ssize(live_) == kMostSequences) return;
    Sequence added = AnyRequest();
    const bool pin = Below(10) == 0;
    Prompt prompt = added.AsPrompt();
    if (pin) prompt.max_hit = kLongest;
    const Match match = Must(back_end_.allocator().Lookup(prompt));
    const SequenceId id = Must(back_end_.Call(
        [&](auto& pool) { return pin ? pool.Pin(prompt) : pool.AddSequence(prompt); }));
    added.known = std::ssize(added.tokens);
    added.committed = added.reserved = added.surely_retained =
        Must(back_end_.allocator().Length(id));
    if (added.committed != match.tokens && added.committed != match.tokens - match.host_tokens) {
      FAIL("the lookup said " << match.tokens << ", and the hit was " << added.committed);
    }
    if (added.committed > 0) ++seen["hit"];
    live_[id] = added;
  }

  bool Has(Retention retention) const {
    return std::ranges::count(pools_, retention, &PoolSpec::retention) > 0;
  }

  void Reserve() { Open(true); }
  void ReserveAndCancel() {
    if (Open(false) && !Undo([](auto& pool, StepId step) { return pool.Cancel(step); }))
      FAIL("a step that never ran cannot be cancelled");
  }

  bool Open(bool runs) {
    if (open_.size() == 3) return false;
    std::vector<Growth> batch;
    std::vector<Past> pasts;
    for (auto& [id, sequence] : live_) {
      if (sequence.suspended || sequence.drafting || Below(3) == 0) continue;
      int64_t tokens = std::min(Below(3) == 0 ? Below(24) : Below(3), kLongest - sequence.reserved);
      if (Has(Retention::kState) && Below(2) == 0)
        tokens = Must(back_end_.allocator().NextChunk(id, tokens));
      while (std::ssize(sequence.tokens) < sequence.reserved + tokens) sequence.Push(AnyToken());
      const auto place = Below(std::ssize(batch) + 1);
      batch.insert(batch.begin() + place, {id, tokens, Below(4) == 0 ? Below(tokens + 1) : 0});
      pasts.insert(pasts.begin() + place, sequence.past);
    }
    const absl::StatusOr<StepId> step =
        back_end_.Reserve(batch, runs ? pasts : std::vector<Past>());
    if (!Granted(step.status(), "step")) {
      Release();
      return false;
    }
    for (const Growth& growth : batch) {
      Sequence& sequence = live_[growth.sequence];
      sequence.reserved += growth.tokens;
      sequence.drafting = growth.drafts > 0;
      if (Has(Retention::kState) && growth.tokens > 0)
        sequence.surely_retained = sequence.committed;
      ++sequence.open;
    }
    open_.emplace_back(*step, batch);
    return true;
  }

  void Commit() {
    if (open_.empty()) return;
    const StepId step = open_.front().first;
    std::vector<int64_t> accepted;
    for (const Growth& growth : open_.front().second) {
      accepted.push_back(growth.tokens - Below(growth.drafts + 1));
      if (!live_.contains(growth.sequence)) continue;
      Sequence& sequence = live_[growth.sequence];
      if (growth.tokens > 0)
        sequence.surely_retained = sequence.committed + growth.tokens - growth.drafts;
      sequence.committed += accepted.back();
      if (accepted.back() < growth.tokens) sequence.CutTo(sequence.committed);
      if (growth.drafts > 0) sequence.drafting = false;
      --sequence.open;
    }
    open_.pop_front();
    Must(back_end_.Call([&](auto& pool) { return pool.Commit(step, accepted); }));
    back_end_.Ended(step, false);
  }

  void Abort() {
    if (open_.empty()) return;
    const auto abort = [](auto& pool, StepId step) { return pool.Abort(step); };
    if (Undo(abort) || Below(2) == 0) return;
    for (const Growth& growth : open_.back().second) {
      if (live_.contains(growth.sequence)) ReleaseOne(growth.sequence);
    }
    if (!Undo(abort)) FAIL("a step of released sequences cannot be aborted");
  }

  template <class Call>
  bool Undo(const Call& call) {
    const StepId step = open_.back().first;
    const absl::Status status = back_end_.Call([&](auto& pool) { return call(pool, step); });
    if (absl::IsOutOfRange(status) && pools_.back().recurrence.value_or(Recurrence{}).in_place) {
      ++seen["overwritten"];
      return false;
    }
    Must(status);
    for (const Growth& growth : open_.back().second) {
      if (!live_.contains(growth.sequence)) continue;
      Sequence& sequence = live_[growth.sequence];
      sequence.reserved -= growth.tokens;
      sequence.drafting = false;
      --sequence.open;
    }
    open_.pop_back();
    back_end_.Ended(step, true);
    return true;
  }

  void GiveIds() {
    SequenceId id{};
    Sequence* sequence = Pick(id, [](const Sequence&) { return true; });
    if (sequence == nullptr) return;
    const auto more = std::span(sequence->tokens).subspan(sequence->known);
    Must(back_end_.Call([&](auto& pool) { return pool.AppendTokens(id, sequence->known, more); }));
    sequence->known = std::ssize(sequence->tokens);
  }

  int64_t AnyLength(const Sequence& sequence) {
    return sequence.committed -
           Below(std::min<int64_t>(sequence.committed, Below(2) == 0 ? 3 : kLongest) + 1);
  }

  bool WentBack(const absl::Status& status, const Sequence& sequence, int64_t length) {
    const bool forgets = Has(Retention::kWindow) || Has(Retention::kState);
    if (!absl::IsOutOfRange(status) || !forgets || length == 0 ||
        length >= sequence.surely_retained)
      Must(status);
    ++seen[status.ok() ? "went back" : "not retained"];
    return status.ok();
  }

  void Fork() {
    SequenceId id{};
    const Sequence* parent = Pick(id, AtRest);
    if (parent == nullptr || std::ssize(live_) == kMostSequences) return;
    const int64_t length = AnyLength(*parent);
    const absl::StatusOr<SequenceId> child =
        back_end_.Call([&](auto& pool) { return pool.Fork(id, length); });
    if (WentBack(child.status(), *parent, length)) (live_[*child] = *parent).CutTo(length);
  }

  void Truncate() {
    SequenceId id{};
    Sequence* sequence = Pick(id, AtRest);
    if (sequence == nullptr) return;
    const int64_t length = AnyLength(*sequence);
    if (WentBack(back_end_.Call([&](auto& pool) { return pool.Truncate(id, length); }), *sequence,
                 length)) {
      sequence->CutTo(length);
    }
  }

  void Release() {
    SequenceId id{};
    if (Pick(id, [](const Sequence&) { return true; }) != nullptr) ReleaseOne(id);
  }

  void ReleaseOne(SequenceId id) {
    finished_.push_back(live_[id].tokens);
    if (finished_.size() > 12) finished_.pop_front();
    Must(back_end_.Call([&](auto& pool) { return pool.Release(id); }));
    live_.erase(id);
  }

  void SuspendOrResume() {
    SequenceId id{};
    Sequence* sequence = Pick(id, [](const Sequence& one) { return one.open == 0; });
    if (sequence == nullptr || pools_[0].host_pages == 0) return;
    const bool resume = sequence->suspended;
    if (Granted(
            back_end_.Call([&](auto& pool) { return resume ? pool.Resume(id) : pool.Suspend(id); }),
            resume ? "resume" : "suspend")) {
      sequence->suspended = !resume;
    }
  }

  void ExportOrImport() {
    const bool inward = Below(2) == 0;
    const Sequence request = AnyRequest();
    std::vector<Entry> entries;
    for (const PrefixKey& key : Must(back_end_.allocator().KeysOf(request.AsPrompt()))) {
      for (const Entry entry : {Entry{EntryKind::kBlock, key}, {EntryKind::kCheckpoint, key}}) {
        if (inward ? back_end_.HasExported(entry) && exported_.contains(NameOf(entry))
                   : back_end_.allocator().Find(entry) == Tier::kDevice) {
          entries.push_back(entry);
        }
      }
    }
    if (entries.empty()) return;
    for (const Entry& entry : entries) exported_.insert(NameOf(entry));
    Granted(inward ? back_end_.Import(entries) : back_end_.Export(entries),
            inward ? "import" : "export");
  }

  void Drop() {
    if (Below(4) != 0) return;
    Must(back_end_.Call([](auto& pool) {
      pool.DropCached();
      return absl::OkStatus();
    }));
  }

  // Only a sequence with no rows yet goes on with the new weights.
  void Invalidate() {
    if (Below(4) != 0) return;
    Must(back_end_.Call([](auto& pool) {
      pool.Invalidate();
      return absl::OkStatus();
    }));
    ++weights_;
    ++seen["invalidate"];
    exported_.clear();
    for (auto& [id, sequence] : live_) {
      if (sequence.reserved > 0) continue;
      sequence.weights = weights_;
      sequence.past.clear();
      for (const Token token : std::exchange(sequence.tokens, {})) sequence.Push(token);
    }
  }

  BackEnd& back_end_;
  uint32_t weights_ = 0;
  std::set<EntryName> exported_;  // Under these weights.
  std::vector<PoolSpec> pools_;
  std::mt19937_64 random_;
  std::map<SequenceId, Sequence> live_;
  std::deque<std::pair<StepId, std::vector<Growth>>> open_;
  std::deque<Tokens> finished_;
};

}  // namespace kvcache::test
