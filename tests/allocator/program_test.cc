// KVCACHE_OPERATIONS sets the length of each program, for a long run.

#include <cstdlib>
#include <new>

#include "allocator/lazy_device.h"
#include "support/failing_new.h"

namespace kvcache::test {
namespace {

// An allocator on a LazyDevice. With `failing`, each call is first tried with each of its
// allocations failing in turn, and a twin that sees no failure or lookup must stay its equal.
class Simulated {
 public:
  Simulated(const std::vector<PoolSpec>& pools, const AllocatorOptions& options, uint64_t seed,
            bool failing)
      : groups_(std::ssize(pools)),
        allocator_(Make(pools, options)),
        twin_(Make(pools, options)),
        device_(pools, seed),
        failing_(failing) {}

  const PageAllocator& allocator() const { return allocator_; }

  template <class Function>
  std::invoke_result_t<Function, PageAllocator&> Call(const Function& function,
                                                      std::span<const Entry> entries = {}) {
    const Ticket before = allocator_.transfers().ticket;
    auto result = failing_ ? CallFailing(function) : function(allocator_);
    if (allocator_.transfers().ticket != before)
      device_.Enqueue(allocator_.transfers(), allocator_, entries);
    if constexpr (std::is_same_v<decltype(result), absl::StatusOr<SequenceId>>) {
      if (result.ok() && failing_) sequences_.push_back(*result);
    }
    FollowEvents();
    return result;
  }

  absl::StatusOr<StepId> Reserve(const StepRequest& request) {
    const std::vector<int32_t> parents = request.ParentsOfDrafts();
    const absl::StatusOr<const StepPlan*> plan = Call([&](PageAllocator& pool) {
      return request.with_parents ? pool.ReserveTrees(request.batch, parents)
                                  : pool.Reserve(request.batch);
    });
    if (!plan.ok()) return plan.status();
    device_.Enqueue(**plan, request.pasts);
    return (*plan)->id;
  }

  absl::Status CommitNodes(StepId step, const std::vector<int32_t>& nodes, int64_t width) {
    const auto moves =
        Call([&](PageAllocator& pool) { return pool.CommitNodes(step, nodes, width); });
    if (moves.ok()) device_.Enqueue(step, **moves);
    return moves.status();
  }

  absl::Status Export(const std::vector<Entry>& entries) {
    for (const Entry& entry : entries) exported_.insert(NameOf(entry));
    return Call([&](PageAllocator& pool) { return pool.Export(entries); }, entries);
  }
  absl::Status Import(const std::vector<Entry>& entries) {
    return Call([&](PageAllocator& pool) { return pool.Import(entries); }, entries);
  }
  bool HasExported(const Entry& entry) const { return exported_.contains(NameOf(entry)); }
  void Ended(StepId step, bool aborted) { device_.Ended(step, aborted); }
  void Check(SequenceId sequence, const Past& past) {
    device_.CheckRows(allocator_, sequence, past);
  }

  int64_t failures = 0;

 private:
  template <class Function>
  std::invoke_result_t<Function, PageAllocator&> CallFailing(const Function& function) {
    std::erase_if(sequences_, [&](SequenceId id) { return !allocator_.Length(id).ok(); });
    for (int64_t allowed = 0;; ++allowed) {
      allocations_left = allowed;
      auto result = function(allocator_);
      const bool failed = std::exchange(allocations_left, -1) < 0;
      if (failed != absl::IsUnavailable(StatusOf(result)))
        FAIL("a failed allocation gave " << StatusOf(result));
      if (!failed && StatusOf(function(twin_)) != StatusOf(result))
        FAIL("the twin answered otherwise");
      if (Visible(allocator_) != Visible(twin_))
        FAIL("the twins differ after " << allowed << " allocations");
      if (!failed) return result;
      Must(allocator_.Audit());
      ++failures;
    }
  }

  std::vector<int64_t> Visible(const PageAllocator& allocator) const {
    std::vector<int64_t> all{static_cast<int64_t>(allocator.transfers().ticket)};
    for (const Metric& metric : allocator.Metrics()) all.push_back(metric.value);
    for (const SequenceId id : sequences_) {
      all.insert(all.end(),
                 {allocator.Length(id).value_or(-1), allocator.ReservedLength(id).value_or(-1)});
      for (int group = 0; group < groups_; ++group) {
        const auto pages = allocator.PageTable(id, group).value_or(std::span<const PageId>());
        all.insert(all.end(), pages.begin(), pages.end());
      }
    }
    return all;
  }

  // Those of an event and of its ancestors hash to its key.
  void CheckTokens(const PrefixEvent& event) {
    if (event.parent.has_value() && !spelled_.contains(event.parent->bytes)) return;
    Tokens tokens = event.parent.has_value() ? spelled_[event.parent->bytes] : Tokens();
    tokens.insert(tokens.end(), event.tokens.begin(), event.tokens.end());
    const auto is_of = [&](std::string_view salt) {
      return Must(allocator_.KeysOf({.tokens = tokens, .salt = salt})).back() == event.entry.key;
    };
    if (!is_of("a") && !is_of("b")) FAIL("event " << event.number << " has the wrong tokens");
    spelled_[event.entry.key.bytes] = tokens;
  }

  // A router that sees only the events knows just what is cached.
  void FollowEvents() {
    for (const PrefixEvent& event : Must(allocator_.TakeEvents())) {
      const std::pair name{event.tier, NameOf(event.entry)};
      if (event.cleared) routed_.clear();
      const bool is_news =
          event.cleared || (event.stored ? routed_.insert(name).second : routed_.erase(name) == 1);
      if (event.number != next_event_++ || (!is_news && event.tokens.empty()))
        FAIL("event " << event.number << " makes no sense");
      if (!event.tokens.empty()) CheckTokens(event);
    }
    Must(twin_.TakeEvents());
    int64_t entries = 0;
    for (const Metric& metric : allocator_.Metrics()) {
      if (metric.name.ends_with("blocks") || metric.name.ends_with("checkpoints"))
        entries += metric.value;
    }
    if (entries != std::ssize(routed_)) FAIL("the events left something out");
  }

  int64_t groups_;
  PageAllocator allocator_;
  PageAllocator twin_;
  LazyDevice device_;
  bool failing_;
  std::vector<SequenceId> sequences_;
  std::set<EntryName> exported_;
  std::set<std::pair<Tier, EntryName>> routed_;
  std::map<std::array<uint8_t, 32>, Tokens> spelled_;
  uint64_t next_event_ = 0;
};

void RunProgram(bool failing, int64_t operations) {
  const std::string shape =
      GENERATE("plain", "v4", "odd", "window", "sinks", "chunks", "hybrid", "in place");
  const bool host = GENERATE(false, true);
  CAPTURE(shape, host);
  if (const char* asked = std::getenv("KVCACHE_OPERATIONS")) operations = std::stoll(asked);
  const std::vector<PoolSpec> pools = Shaped(shape, host);
  Simulated back_end(
      pools, {.checkpoint_tokens = 24, .max_events = 1000, .detailed_events = failing == host}, 1,
      failing);
  Program program(back_end, pools, failing ? 2 : 3);
  program.Run(operations);

  std::vector<std::string> expected{"hit",    "step",       "out of pages", "went back", "export",
                                    "import", "invalidate", "pending",      "caught up"};
  if (shape != "plain") expected.emplace_back("not retained");
  if (shape == "in place") expected.emplace_back("overwritten");
  if (host) expected.insert(expected.end(), {"suspend", "resume"});
  for (const std::string& what : expected) {
    CAPTURE(what);
    CHECK(program.seen[what] > 0);
  }
  const Counters& counters = back_end.allocator().counters();
  CHECK(counters.copied_pages > 0);
  CHECK(counters.evicted_entries > 0);
  CHECK(counters.expired_entries > 0);
  CHECK((counters.moved_tokens > 0) == (shape != "v4" && shape != "odd"));
  CHECK((counters.host_hit_tokens > 0) == host);
  CHECK((back_end.failures > 0) == failing);
}

TEST_CASE("Nothing changes the rows that a sequence reads", "[allocator][program]") {
  RunProgram(false, 8000);
}

TEST_CASE("Failed allocations and lookups change nothing, and equal calls give equal pages",
          "[allocator][program]") {
  RunProgram(true, 6000);
}

}  // namespace
}  // namespace kvcache::test
