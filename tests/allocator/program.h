#pragma once

// Random programs of every operation, against a model that keeps each sequence's whole past.
//
// A row's value is a hash of all the tokens up to it, and of the weights, so a page of another
// prefix, tenant or time never reads right. A back end has:
//   allocator()
//   Call(f)                returns f(a PageAllocator or a Cache), and starts its transfers
//   Reserve(request)       also checks the old rows and writes the new, now or later
//   CommitNodes(step, nodes, width)
//   Ended(step, aborted)
//   Export(entries), Import(entries), HasExported(entry), with a store of its own
//   Check(sequence, past)  between operations

#include <deque>
#include <map>
#include <random>
#include <set>

#include "allocator/program_model.h"

namespace kvcache::test {

template <class BackEnd>
class Program {
 public:
  Program(BackEnd& back_end, std::vector<PoolSpec> pools, uint64_t seed)
      : back_end_(back_end), pools_(std::move(pools)), random_(seed) {}

  void Run(int64_t operations) {
    using Operation = void (Program::*)();
    static constexpr std::array<std::pair<Operation, int>, 17> kMenu{
        {{&Program::Add, 10},
         {&Program::Reserve, 30},
         {&Program::Commit, 32},
         {&Program::Abort, 3},
         {&Program::ReserveAndCancel, 2},
         {&Program::GiveIds, 6},
         {&Program::GiveAllIds, 2},
         {&Program::CatchUp, 12},
         {&Program::PassTime, 3},
         {&Program::DropTenant, 1},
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
    bool waits = false;  // For a twin, before it starts.
    int64_t surely_retained = 0;

    void Push(Token token) {
      past.push_back(Mix(past.empty() ? Mix(tenant, weights) : past.back(), token));
      tokens.push_back(token);
    }
    // Makes `past` that of a chain again.
    void Rehash() {
      past.clear();
      for (const Token token : std::exchange(tokens, {})) Push(token);
    }
    // The tokens from `committed` on become those of these nodes.
    void Keep(const std::vector<int32_t>& path) {
      int64_t still_known = std::min(known, committed);
      for (int64_t to = committed; const int32_t node : path) {
        tokens[to++] = tokens[committed + node];
        if (committed + node < known) ++still_known;
      }
      known = still_known;
      Rehash();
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
    const uint32_t tenant = Below(8) == 0 ? 1U : 0U;
    Sequence request{.tenant = tenant, .weights = weights_[tenant]};
    Tokens earlier = finished_.empty() ? Tokens() : finished_[Below(std::ssize(finished_))];
    if (!live_.empty() && Below(3) == 0) earlier = live_.rbegin()->second.tokens;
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
    prompt.preempted = Below(8) == 0;
    if (Below(4) == 0) prompt.priority = static_cast<int>(Below(5)) - 2;
    if (prompt.priority > 0 && Below(2) == 0) prompt.priority_seconds = 1 + Below(4);
    if (Below(3) == 0) prompt.lifetime_seconds = 1 + Below(4);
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
    added.waits = match.pending_tokens > 0;
    live_[id] = added;
  }

  void CatchUp() {
    SequenceId id{};
    Sequence* sequence = Pick(id, [](const Sequence& one) { return !one.suspended; });
    if (sequence == nullptr) return;
    const Match match = Must(back_end_.Call([&](auto& pool) { return pool.CatchUp(id); }));
    sequence->waits = match.pending_tokens > 0 && Below(8) != 0;
    if (sequence->waits) ++seen["pending"];
    if (match.tokens == sequence->committed) return;
    if (match.tokens < sequence->committed || match.tokens > sequence->known || sequence->open > 0)
      FAIL("a sequence of " << sequence->committed << " caught up to " << match.tokens);
    sequence->committed = sequence->reserved = sequence->surely_retained = match.tokens;
    ++seen["caught up"];
  }

  void PassTime() {
    Must(back_end_.Call([&, now = ++seconds_](auto& pool) { return pool.SetTime(now); }));
  }

  bool Has(Retention retention) const {
    return std::ranges::count(pools_, retention, &PoolSpec::retention) > 0;
  }

  bool MayBranch(int64_t first_draft) const {
    return std::ranges::all_of(pools_, [&](const PoolSpec& pool) {
      return pool.ratio == 1 && first_draft >= pool.window.value_or(Window{}).keep_first;
    });
  }

  // Returns the parents of the growth's tokens, and gives `past` what a tree's rows hold.
  std::vector<int32_t> GrowTree(const Sequence& sequence, const Growth& growth, bool branch,
                                Past& past) {
    std::vector<int32_t> parents(growth.tokens);
    std::iota(parents.begin(), parents.end(), -1);
    const int64_t first = growth.tokens - growth.drafts;
    branch = branch && MayBranch(sequence.reserved + first);
    for (int64_t node = first; branch && node < growth.tokens; ++node) {
      parents[node] -= static_cast<int32_t>(Below(std::min<int64_t>(node - first, 3) + 1));
      const int64_t parent = sequence.reserved + parents[node];
      past[sequence.reserved + node] =
          Mix(parent < 0 ? Mix(sequence.tenant, sequence.weights) : past[parent],
              sequence.tokens[sequence.reserved + node]);
    }
    return parents;
  }

  // A dry run must say what the step then does.
  absl::StatusOr<StepId> ReserveAsForetold(const StepRequest& request) {
    const std::vector<PageNeed> needs =
        Must(back_end_.Call([&](auto& pool) { return pool.DryRun(request.batch); }));
    absl::StatusOr<StepId> step = back_end_.Reserve(request);
    std::vector<int64_t> lacking = ShortfallOf(step.status());
    lacking.resize(pools_.size());
    if (!std::ranges::equal(needs, lacking, {}, &PageNeed::shortfall))
      FAIL("the dry run was wrong");
    return step;
  }

  void Reserve() { Open(true); }
  void ReserveAndCancel() {
    if (Open(false) && !Undo([](auto& pool, StepId step) { return pool.Cancel(step); }))
      FAIL("a step that never ran cannot be cancelled");
  }

  bool Open(bool runs) {
    if (open_.size() == 3) return false;
    StepRequest request{.with_parents = Below(2) == 0};
    std::vector<Growth>& batch = request.batch;
    for (auto& [id, sequence] : live_) {
      if (sequence.suspended || sequence.drafting || sequence.waits || Below(3) == 0) continue;
      int64_t tokens = std::min(Below(3) == 0 ? Below(24) : Below(3), kLongest - sequence.reserved);
      if (Has(Retention::kState) && Below(2) == 0)
        tokens = Must(back_end_.allocator().NextChunk(id, tokens));
      while (std::ssize(sequence.tokens) < sequence.reserved + tokens) sequence.Push(AnyToken());
      const auto place = Below(std::ssize(batch) + 1);
      batch.insert(batch.begin() + place, {id, tokens, Below(4) == 0 ? Below(tokens + 1) : 0});
      Past& past = *request.pasts.insert(request.pasts.begin() + place, sequence.past);
      request.parents.insert(request.parents.begin() + place,
                             GrowTree(sequence, batch[place], request.with_parents, past));
    }
    if (!runs) request.pasts.clear();
    const absl::StatusOr<StepId> step = ReserveAsForetold(request);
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
    open_.emplace_back(*step, request);
    return true;
  }

  void Commit() {
    if (open_.empty()) return;
    const StepId step = open_.front().first;
    const StepRequest request = open_.front().second;
    std::vector<int64_t> accepted;
    std::vector<int32_t> nodes;
    for (const Growth& growth : request.batch) {
      const size_t i = accepted.size();
      const std::vector<int32_t> path =
          request.PathTo(i, static_cast<int32_t>(growth.tokens - 1 - Below(growth.drafts + 1)));
      accepted.push_back(std::ssize(path));
      nodes.insert(nodes.end(), path.begin(), path.end());
      nodes.resize(accepted.size() * kLongest, -1);
      if (!live_.contains(growth.sequence)) continue;
      Sequence& sequence = live_[growth.sequence];
      if (request.Branches(i)) sequence.Keep(path);
      if (growth.tokens > 0)
        sequence.surely_retained = sequence.committed + growth.tokens - growth.drafts;
      sequence.committed += accepted.back();
      if (accepted.back() < growth.tokens) sequence.CutTo(sequence.committed);
      if (growth.drafts > 0) sequence.drafting = false;
      --sequence.open;
    }
    open_.pop_front();
    Must(request.with_parents
             ? back_end_.CommitNodes(step, nodes, kLongest)
             : back_end_.Call([&](auto& pool) { return pool.Commit(step, accepted); }));
    back_end_.Ended(step, false);
  }

  void Abort() {
    if (open_.empty()) return;
    const auto abort = [](auto& pool, StepId step) { return pool.Abort(step); };
    if (Undo(abort) || Below(2) == 0) return;
    for (const Growth& growth : open_.back().second.batch) {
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
    for (const Growth& growth : open_.back().second.batch) {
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

  void GiveAllIds() {
    const int64_t width = 1 + Below(4);
    std::vector<SequenceId> ids;
    std::vector<int64_t> positions;
    Tokens tokens;
    for (auto& [id, sequence] : live_) {
      ids.push_back(id);
      positions.push_back(sequence.known);
      for (int64_t i = 0; i < width; ++i)
        tokens.push_back(
            sequence.known < std::ssize(sequence.tokens) ? sequence.tokens[sequence.known++] : -1);
    }
    Must(back_end_.Call([&](auto& pool) { return pool.AppendBatch(ids, positions, tokens); }));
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

  void Invalidate() {
    if (Below(4) != 0) return;
    Must(back_end_.Call([](auto& pool) {
      pool.Invalidate();
      return absl::OkStatus();
    }));
    ++seen["invalidate"];
    for (const uint32_t tenant : {0, 1}) ChangeWeights(tenant);
  }

  void DropTenant() {
    const uint32_t tenant = Below(4) == 0 ? 0 : 1;
    const PrefixOwner owner{.salt = Sequence{tenant}.AsPrompt().salt};
    Must(back_end_.Call([&](auto& pool) { return pool.DropPrefixes(owner); }));
    ChangeWeights(tenant);
  }

  // Only a sequence with no rows yet goes on with the new ones.
  void ChangeWeights(uint32_t tenant) {
    ++weights_[tenant];
    exported_.clear();
    for (auto& [id, sequence] : live_) {
      if (sequence.reserved > 0 || sequence.tenant != tenant) continue;
      sequence.weights = weights_[tenant];
      sequence.Rehash();
    }
  }

  BackEnd& back_end_;
  std::array<uint32_t, 2> weights_{};  // By tenant.
  double seconds_ = 0;
  std::set<EntryName> exported_;  // Under these weights.
  std::vector<PoolSpec> pools_;
  std::mt19937_64 random_;
  std::map<SequenceId, Sequence> live_;
  std::deque<std::pair<StepId, StepRequest>> open_;
  std::deque<Tokens> finished_;
};

}  // namespace kvcache::test
