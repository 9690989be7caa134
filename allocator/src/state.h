#pragma once

// All that a PageAllocator holds. Its methods are in the files that are named below.

#include <array>
#include <vector>

#include "capacity.h"
#include "errors.h"
#include "keys.h"
#include "kvcache/allocator/checkpoint_rule.h"
#include "prefix_cache.h"

namespace kvcache::internal {

// A sequence's pages in one group, each with a live reference: in the host pool while it is
// suspended. It has PagesFor(reserved) entries, or in a recurrent group one for each snapshot.
struct Table {
  std::vector<PageId> pages;
  int32_t first = 0;       // Entries before it are -1, but for the group's first pages.
  int32_t changed = 0;     // The least entry set since the last plan.
  int32_t valid_from = 0;  // Committed rows from this position on can be read.
  // Up to this length it grows within a last page that is its alone, so a step need not look.
  int32_t own_until = -1;
};

struct Sequence {
  uint32_t generation = 0;  // Odd while its id is valid. Open steps may outlast that.
  int32_t committed = 0;
  int32_t reserved = 0;
  uint8_t open_steps = 0;
  bool open_drafts = false;
  bool suspended = false;
  // It has rows from before an Invalidate. It holds no entry, and neither offers nor takes one.
  bool outdated = false;
  uint64_t last_batch = 0;  // Finds a sequence that one batch names twice.
  Ticket loads = 0;         // The last transfer that fills any of its pages.
  std::vector<Table> tables{};

  // The entry that it holds for each published block, or -1. Its capacity covers all the keys.
  std::vector<int32_t> blocks{};
  KeyChain ids{};
  int32_t checkpoint = -1;  // The one that it hit, held until it moves on.
  // In blocks: the first and last checkpoints at its prompt's end, where it left the cached blocks,
  // and its latest checkpoint.
  int32_t prompt_near = 0;
  int32_t prompt_end = 0;
  int32_t branch = 0;
  int32_t last_checkpoint = 0;
  // Bit i: later checkpoints may replace the one that it left i blocks before the latest.
  uint32_t passing = 0;
  std::vector<int32_t> snapshots{};  // The lengths at which it has recurrent state, in order.

  uint64_t arrival = 0;  // Orders sequences by when they were added or forked.
  int64_t arrival_time = 0;
  int32_t hit = 0;  // Its length when it was added, or last caught up.
  // kForked and kPinned are never counted among hits.
  enum class Kind : uint8_t { kRequest, kPreempted, kForked, kPinned } kind = Kind::kRequest;

  bool IsLive() const { return generation % 2 == 1; }
  bool HasStarted() const { return reserved != hit; }
  bool MayPublish() const { return ids.length() > 0 && !outdated; }
};
// A step visits every sequence, and at such a stride they would all share a few cache sets.
static_assert(sizeof(Sequence) % 128 != 0);

struct OpenStep {
  struct Member {
    uint32_t sequence;
    int32_t start;
    int32_t end;
    int32_t sure;             // The end of the tokens that are not drafts.
    int32_t settled;          // Tail-only groups get the rows that any length from here on needs.
    bool overwrites = false;  // Its recurrent state from before the step.
  };
  // A table entry that the step replaced. The step keeps the old page's reference.
  struct Replaced {
    uint32_t sequence;
    int group;
    int32_t entry;
    PageId page;
  };

  StepId id{};
  std::vector<Member> members;
  std::vector<Replaced> replaced;
  std::vector<int64_t> tree_mask;  // As in its plan.
};

struct AllocatorState {
  AllocatorState(std::span<const PoolSpec> specs, int64_t block, const AllocatorOptions& options)
      : specs(specs.begin(), specs.end()),
        options(options),
        block_tokens(block),
        checkpoint_blocks(std::max<int64_t>(options.checkpoint_tokens / block, 1)),
        end_checkpoints(EndCheckpoints(specs, block)),
        cache(specs, block, options) {
    plan.groups.resize(specs.size());
    for (int group = 0; const PoolSpec& spec : specs) {
      (spec.recurrence.has_value() ? state_groups : row_groups).push_back(group++);
      has_state |= spec.recurrence.has_value();
      in_place |= spec.recurrence.value_or(Recurrence{}).in_place;
      has_tails |= spec.window.value_or(Window{}).tail_only;
    }
  }

  // sequences.cc

  // An id is the sequence's generation above its index.
  static uint32_t IndexOf(SequenceId id) { return static_cast<uint32_t>(id); }
  SequenceId IdAt(uint32_t index) const {
    return SequenceId{(uint64_t{sequences[index].generation} << 32) | index};
  }
  bool IsValid(SequenceId id) const {
    const auto generation = static_cast<uint32_t>(static_cast<uint64_t>(id) >> 32);
    return IndexOf(id) < sequences.size() && generation % 2 == 1 &&
           sequences[IndexOf(id)].generation == generation;
  }
  Sequence& operator[](SequenceId id) { return sequences[IndexOf(id)]; }
  absl::Status Check(SequenceId id) const;
  absl::Status CheckOnDevice(SequenceId id) const;
  absl::Status CheckAtRest(SequenceId id) const;  // On the device, and in no open step.
  absl::Status CheckGroup(int group) const;
  bool Retains(const Sequence& sequence, int64_t length) const;
  // Allocates the place for one more sequence. It may throw, so call it before any change.
  void PrepareToAdopt();
  // Moves a sequence into that place, and cannot fail.
  SequenceId Adopt(Sequence&& sequence);
  // Cuts the tables and gives up the blocks past `length`.
  void Shorten(Sequence& sequence, int64_t length);
  void Destroy(uint32_t index);

  // steps.cc

  absl::Status CheckStep(StepId id, bool oldest);
  // Commits the oldest step, with counts that are right. It cannot fail.
  void Finish(std::span<const int64_t> accepted);

  // hits.cc

  // Points a table's entries before position `end` at an entry's pages, in place of -1.
  void Attach(Sequence& sequence, EntryKind kind, int32_t entry, int64_t end);

  // publishing.cc

  // Out of line, so that AppendTokens' usual case saves no registers for it.
  [[gnu::noinline]] absl::Status Append(SequenceId id, int64_t position,
                                        std::span<const Token> tokens,
                                        std::span<const Media> media);
  void Publish(Sequence& sequence);
  // Returns the entry for the sequence's first `blocks` blocks, with a new hold, or -1.
  int32_t Offer(const Sequence& sequence, EntryKind kind, int64_t blocks);
  void UnholdCheckpoint(Sequence& sequence);

  // checkpoints.cc

  void PlanCheckpoints(Sequence& sequence, int64_t prompt_tokens, int64_t shared_tokens) const;
  // Leaves one after `blocks` if it should. The sequence is publishing up to `ready` blocks.
  void OfferCheckpoint(Sequence& sequence, int64_t blocks, int64_t ready);

  OpenStep& StepAt(uint64_t number) { return steps[number % steps.size()]; }

  std::vector<PoolSpec> specs;
  AllocatorOptions options;
  Divisor block_tokens;
  int64_t checkpoint_blocks;
  int64_t end_checkpoints;
  std::vector<int> row_groups;
  std::vector<int> state_groups;
  bool has_state = false;
  bool in_place = false;
  bool has_tails = false;  // Some window is tail-only.
  PrefixCache cache;
  std::vector<Sequence> sequences;
  std::vector<uint32_t> unused;  // Its capacity covers all the sequences.
  int64_t live_sequences = 0;
  int64_t suspended_sequences = 0;

  // A ring, open from `oldest_step` up to `next_step`.
  std::array<OpenStep, PageAllocator::kMaxOpenSteps> steps;
  uint64_t oldest_step = 0;
  uint64_t next_step = 0;
  uint64_t last_step_id = 0;
  uint64_t batches = 0;
  StepPlan plan;
  RowMoves row_moves;

  uint64_t arrivals = 0;
  // The first and the latest time that the caller gave, in seconds.
  struct Clock {
    double origin;
    double latest;
  };
  std::optional<Clock> clock;
};

}  // namespace kvcache::internal
