#pragma once

// The whole state of a PageAllocator. AllocatorState's methods are defined in the files named
// below. docs/allocator.md explains the terms.

#include <array>
#include <vector>

#include "capacity.h"
#include "errors.h"
#include "keys.h"
#include "kvcache/allocator/checkpoint_rule.h"
#include "prefix_cache.h"

namespace kvcache::internal {

// A sequence's page table in one group. The table owns a live reference to each page, and its pages
// are host pages while the sequence is suspended. It has PagesFor(reserved) elements, or in a
// recurrent group one for each snapshot.
struct Table {
  std::vector<PageId> pages;
  // The window has left the elements before this one. They are -1, except the `keep_first` pages.
  int32_t first = 0;
  // The lowest element that has changed since the sequence's last plan.
  int32_t changed = 0;
  // The first position from which all committed rows can be read, `keep_first` rows aside.
  int32_t valid_from = 0;
  // Up to this length the sequence grows within an unshared last page, so Reserve skips the table.
  // Whatever shares or replaces that page must reset this to -1.
  int32_t own_until = -1;
};

struct Sequence {
  // Odd while the sequence's id is valid. A released sequence lasts until its open steps end.
  uint32_t generation = 0;
  // The length in committed tokens.
  int32_t committed = 0;
  // The length with the tokens of open steps.
  int32_t reserved = 0;
  uint8_t open_steps = 0;
  // An open step has drafts of this sequence, so no further step may include it.
  bool open_drafts = false;
  bool suspended = false;
  // The sequence has rows from before an Invalidate or a DropPrefixes. It holds no entry, publishes
  // none and hits none.
  bool outdated = false;
  // The number of the last batch that listed the sequence, to detect one that lists it twice.
  uint64_t last_batch = 0;
  // The ticket of the last transfer that fills any of the sequence's pages.
  Ticket loads = 0;
  std::vector<Table> tables{};

  // The entry that the sequence holds for each published block, or -1. The capacity covers every
  // key in `ids`, so that Commit can publish without allocating.
  std::vector<int32_t> blocks{};
  KeyChain ids{};
  // The checkpoint entry that the sequence hit, or -1. It is held until the length changes.
  int32_t checkpoint = -1;
  // The next four are lengths in blocks. Checkpoints for the prompt's end go from `prompt_near` to
  // `prompt_end`.
  int32_t prompt_near = 0;
  int32_t prompt_end = 0;
  // Where the prompt diverges from a cached prefix or a waiting sequence. A checkpoint goes there.
  int32_t branch = 0;
  // Where the sequence left its latest checkpoint.
  int32_t last_checkpoint = 0;
  // Bit i is set if the checkpoint at `last_checkpoint - i` is a passing one; see checkpoints.cc.
  uint32_t passing = 0;
  // The lengths at which the sequence has a snapshot of its recurrent state, ascending.
  std::vector<int32_t> snapshots{};

  // A serial number that orders sequences by when they were added or forked.
  uint64_t arrival = 0;
  int64_t arrival_time = 0;
  // The length of the prefix hit: set when the sequence is added, and raised by CatchUp.
  int32_t hit = 0;
  // Decides which hit counters the sequence adds to. Forks and pins add to none.
  enum class Kind : uint8_t { kRequest, kPreempted, kForked, kPinned } kind = Kind::kRequest;

  bool IsLive() const { return generation % 2 == 1; }
  bool HasStarted() const { return reserved != hit; }
  bool MayPublish() const { return ids.length() > 0 && !outdated; }
};
// A step walks the array of sequences. At a stride that is a multiple of 128 bytes, each field
// would map to only a few of the CPU's cache sets.
static_assert(sizeof(Sequence) % 128 != 0);

// A step between its Reserve and its commit or abort.
struct OpenStep {
  // One sequence of the step's batch, which grows from length `start` to `end`.
  struct Member {
    // An index in AllocatorState::sequences.
    uint32_t sequence;
    int32_t start;
    int32_t end;
    // The length without the drafts, which a commit keeps in any case.
    int32_t sure;
    // The least length that the sequence or a checkpoint may continue from. Tail-only groups write
    // the rows that this length and all greater ones need.
    int32_t settled;
    // The step writes over the sequence's previous recurrent state, in place.
    bool overwrites = false;
  };
  // A page-table element that the step replaced, as for copy-on-write. The step owns the old page's
  // live reference: a commit drops it, and an abort puts the page back. `page` may be -1.
  struct Replaced {
    uint32_t sequence;
    int group;
    int32_t entry;
    PageId page;
  };

  StepId id{};
  std::vector<Member> members;
  std::vector<Replaced> replaced;
  // A copy of StepPlan::tree_mask, since the commit may come after the next plan.
  std::vector<int64_t> tree_mask;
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

  // A SequenceId has the generation in its high 32 bits, and the index in its low 32.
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
  // Refuses an id that is not live.
  absl::Status Check(SequenceId id) const;
  // Like Check, and also refuses a suspended sequence.
  absl::Status CheckOnDevice(SequenceId id) const;
  // Like CheckOnDevice, and also refuses a sequence that is in an open step.
  absl::Status CheckAtRest(SequenceId id) const;
  absl::Status CheckGroup(int group) const;
  // Whether the sequence still has the window rows and the snapshot to continue from `length`.
  bool Retains(const Sequence& sequence, int64_t length) const;
  // Makes sure that `sequences` has an unused element. It may throw, so call it before any change.
  void PrepareToAdopt();
  // Moves a new sequence into the element that PrepareToAdopt provided. It cannot fail.
  SequenceId Adopt(Sequence&& sequence);
  // Drops the sequence's pages, snapshots and block holds past `length`. Token ids stay.
  void Shorten(Sequence& sequence, int64_t length);
  // Drops all that a released sequence owns, once it is in no open step, and recycles its index.
  void Destroy(uint32_t index);

  // steps.cc

  // Refuses a step unless it is the oldest open one or, with `oldest` false, the newest.
  absl::Status CheckStep(StepId id, bool oldest);
  // Commits the oldest open step. The caller has checked `accepted`, and this cannot fail.
  void Finish(std::span<const int64_t> accepted);

  // hits.cc

  // Puts the pages of a device entry that ends at position `end` into the sequence's tables, with a
  // live reference to each. Those table elements must exist and be -1.
  void Attach(Sequence& sequence, EntryKind kind, int32_t entry, int64_t end);

  // publishing.cc

  // AppendTokens' general case. It is not inlined, so that the one-token case saves no registers.
  [[gnu::noinline]] absl::Status Append(SequenceId id, int64_t position,
                                        std::span<const Token> tokens,
                                        std::span<const Media> media);
  // Offers the prefix cache each new block that is committed and has token ids, with its checkpoint
  // if one is due. It cannot fail.
  void Publish(Sequence& sequence);
  // Finds or inserts the entry at the end of the sequence's first `blocks` blocks. Returns it with
  // a hold that the caller owns, or -1 if the entry cannot be inserted.
  int32_t Offer(const Sequence& sequence, EntryKind kind, int64_t blocks);
  // Drops the hold on the checkpoint that the sequence hit, if it still has one.
  void UnholdCheckpoint(Sequence& sequence);

  // checkpoints.cc

  // Sets where a new sequence is to leave checkpoints: at its prompt's end, and at its branch.
  void PlanCheckpoints(Sequence& sequence, int64_t prompt_tokens, int64_t shared_tokens) const;
  // Publishes a checkpoint after `blocks` blocks if one is due there. `ready` is the number of
  // blocks at which the current Publish will stop.
  void OfferCheckpoint(Sequence& sequence, int64_t blocks, int64_t ready);

  OpenStep& StepAt(uint64_t number) { return steps[number % steps.size()]; }

  std::vector<PoolSpec> specs;
  AllocatorOptions options;
  Divisor block_tokens;
  // AllocatorOptions::checkpoint_tokens, in blocks.
  int64_t checkpoint_blocks;
  int64_t end_checkpoints;
  // The indices of the groups that store rows, which are all but the recurrent ones.
  std::vector<int> row_groups;
  // The indices of the recurrent groups.
  std::vector<int> state_groups;
  bool has_state = false;
  bool in_place = false;
  // Some group's window is tail-only.
  bool has_tails = false;
  PrefixCache cache;
  std::vector<Sequence> sequences;
  // The free indices in `sequences`. The capacity covers all of them, so Destroy never allocates.
  std::vector<uint32_t> unused;
  int64_t live_sequences = 0;
  int64_t suspended_sequences = 0;

  // A ring buffer. The steps numbered from `oldest_step` to `next_step - 1` are open.
  std::array<OpenStep, PageAllocator::kMaxOpenSteps> steps;
  uint64_t oldest_step = 0;
  uint64_t next_step = 0;
  uint64_t last_step_id = 0;
  // Numbers the batches, for Sequence::last_batch.
  uint64_t batches = 0;
  // The latest results, which callers get by pointer. Their buffers are reused from step to step.
  StepPlan plan;
  RowMoves row_moves;

  uint64_t arrivals = 0;
  // The first and the latest time given to SetTime, in seconds.
  struct Clock {
    double origin;
    double latest;
  };
  std::optional<Clock> clock;
};

}  // namespace kvcache::internal
