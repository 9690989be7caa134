#pragma once

/// @file
/// `PageAllocator`, the block manager: page tables, prefix sharing and eviction, with no bytes and
/// no CUDA. docs/allocator.md explains its terms and its design.

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kvcache/allocator/eviction.h"
#include "kvcache/allocator/metrics.h"
#include "kvcache/allocator/prefix.h"
#include "kvcache/allocator/step.h"

namespace kvcache {

/// A sliding window: which rows a group still needs as a sequence grows.
///
/// A sequence of length `n` needs its rows from position `n / stride * stride - tokens` on, and its
/// first `keep_first` rows. A commit gives back the pages that hold no needed row.
struct Window {
  /// The size of the window, from 0 to 2^24.
  int64_t tokens = 0;
  /// The window advances in jumps of this many tokens, from 1 to 2^24.
  int64_t stride = 1;
  /// Whether a step writes only the rows that are still needed after it, as the compressor does
  /// with its state. The step's other rows then take no pages.
  bool tail_only = false;
  /// How many rows at the start of a sequence are kept for good, as attention sinks, up to 2^24.
  /// Checkpoints include these rows. A value above 0 needs `tokens` of 1 or more.
  int64_t keep_first = 0;
  /// Selects chunked attention: `tokens` is the size of a chunk, 1 or more, and a sequence needs
  /// only the rows of the chunk that holds its last token. `stride`, `tail_only` and `keep_first`
  /// must keep their defaults.
  bool chunked = false;

  /// Compares every field.
  friend bool operator==(const Window&, const Window&) = default;
};

/// Describes a group of recurrent state, such as that of Mamba layers.
///
/// A page of such a group, also called a slot, holds a snapshot: one sequence's whole state at one
/// length. Slot 0 is never given out, because vLLM's kernels treat it as padding.
struct Recurrence {
  /// The block size, and so the length of every prefix hit, is a multiple of this many tokens. From
  /// 1 to 2^24.
  int64_t snapshot_tokens = 64;
  /// Whether a step reads and writes the same slot, for kernels that take a single index. If false,
  /// a step reads one slot and writes another.
  ///
  /// If true, the plan first copies any state that must outlive the step, and
  /// `PageAllocator::Abort` refuses a step that overwrites a live sequence's state. All recurrent
  /// groups must have the same value.
  bool in_place = false;

  /// Compares every field.
  friend bool operator==(const Recurrence&, const Recurrence&) = default;
};

/// What a group keeps of a sequence's past.
enum class Retention : uint8_t {
  kAll,     ///< Every row, as full attention needs.
  kWindow,  ///< Only the rows in a `Window`.
  kState    ///< Snapshots of a recurrent state; see `Recurrence`.
};

/// Returns the kind of prefix-cache entry that holds a group's pages: a block if the group keeps
/// all its rows, and otherwise a checkpoint.
constexpr EntryKind EntryKindOf(Retention retention) {
  return retention == Retention::kAll ? EntryKind::kBlock : EntryKind::kCheckpoint;
}

/// Describes the pool of pages of one group, which is a set of layers that share a page table.
struct PoolSpec {
  /// The pages on the device, from 1 to 2^28. A recurrent group needs at least 2.
  int64_t num_pages = 0;
  /// The rows in a page. `rows_per_page * ratio` must be from 1 to 2^24.
  int64_t rows_per_page = 64;
  /// The tokens that make one row: above 1 for a group that pools neighbouring tokens. A row exists
  /// once its last token does.
  int64_t ratio = 1;
  /// The group's sliding window, if it has one. It needs a `ratio` of 1.
  std::optional<Window> window{};
  /// The pages in the host tier, up to 2^28. Either every group has some, or none has.
  int64_t host_pages = 0;
  /// Set for a group of recurrent state, where `rows_per_page` has no effect. It needs a `ratio` of
  /// 1 and no `window`.
  std::optional<Recurrence> recurrence{};

  /// Returns what the group keeps, which follows from `recurrence` and `window`.
  Retention retention() const {
    if (recurrence.has_value()) return Retention::kState;
    return window.has_value() ? Retention::kWindow : Retention::kAll;
  }
};

/// The settings of a `PageAllocator` that apply to all its groups.
struct AllocatorOptions {
  /// Makes the eviction policy for blocks on the device. Checkpoints and the host tier use LRU.
  EvictionFactory eviction = MakeAdaptive;
  /// A growing sequence leaves one checkpoint in each run of this many tokens, which is rounded
  /// down to whole blocks, but to at least one. It also leaves checkpoints near the ends of its
  /// prompt and its reply, and where it branched off a cached prefix.
  int64_t checkpoint_tokens = 8192;
  /// How many events may wait for `PageAllocator::TakeEvents`, up to 2^24. A full queue drops new
  /// events. With 0, none are recorded.
  int64_t max_events = 0;
  /// Whether events also carry a block's token ids and adapter, and report a cleared cache as one
  /// event. It needs `max_events` of 1 or more, and that many blocks must be at most 2^28 tokens.
  bool detailed_events = false;
};

/// Returns how many pages each group lacked, if `status` is an out-of-pages error
/// (`kResourceExhausted`) of this library. For any other status the result is empty.
///
/// Throws `std::bad_alloc` if host memory runs out.
KVCACHE_ALLOCATOR_API std::vector<int64_t> ShortfallOf(const absl::Status& status);

class PageAllocator;
namespace internal {
struct AllocatorState;
// Whether an entry on the device is a spare checkpoint (see checkpoint_rule.h) that has never been
// hit. The store tier does not save those.
bool IsSpare(const PageAllocator& allocator, const Entry& entry);
// PageAllocator::Export from either tier. From the host, each move's `device` is a host page.
absl::Status ExportFrom(PageAllocator& allocator, Tier tier, std::span<const Entry> entries);
}  // namespace internal

/// Gives each sequence a page table in each group, and shares pages between equal prefixes.
///
/// The allocator handles page ids and never touches a page's bytes: it returns plans, and the
/// caller does the clears and copies that they list. The same calls in the same order give the same
/// ids, so tensor-parallel ranks agree without communicating.
///
/// One thread at a time may use an allocator. A call that fails changes no sequence, page or entry.
/// `kResourceExhausted` means out of pages, and `ShortfallOf` says how many are missing. A sequence
/// id that was released or never given out is `kInvalidArgument`. Returned pointers, references and
/// spans belong to the allocator, and are valid until its next non-const call.
class KVCACHE_ALLOCATOR_API PageAllocator {
 public:
  /// The most tokens in a sequence. Lengths reach kernels as int32.
  static constexpr int64_t kMaxLength = (int64_t{1} << 31) - 1;
  /// The most groups in an allocator.
  static constexpr int kMaxGroups = 16;
  /// The most steps that can be open at once: reserved, and not yet committed or undone.
  static constexpr int kMaxOpenSteps = 8;
  /// The most drafts of one sequence in one step, if any group has recurrent state.
  static constexpr int kMaxStateDrafts = 63;
  /// The most new tokens of one sequence in one step, if its drafts branch.
  static constexpr int kMaxTreeTokens = 64;

  /// Creates an allocator with one pool for each of `groups`, which it copies. Other calls name a
  /// group by its index in `groups`.
  ///
  /// Returns `kInvalidArgument` unless there are 1 to `kMaxGroups` groups, every field is within
  /// its limits, `block_tokens()` comes to at most 2^24, and `options.eviction` makes a policy.
  static absl::StatusOr<PageAllocator> Create(std::span<const PoolSpec> groups,
                                              const AllocatorOptions& options = {});

  /// Takes another allocator's state. The source may then only be destroyed or assigned to.
  PageAllocator(PageAllocator&&) noexcept;
  /// Drops this allocator's state and takes another's. The source may then only be destroyed or
  /// assigned to.
  PageAllocator& operator=(PageAllocator&&) noexcept;
  /// Frees all bookkeeping. Sequences need not be released first.
  ~PageAllocator();

  /// Moves all of `other`'s sequences, entries, counters and events into this allocator, in order
  /// to grow pools that have become too small.
  ///
  /// Sequence ids and page ids stay the same, and `other` is left empty but usable. Idle entries
  /// keep their eviction order, but the policy starts to learn afresh. Tickets start again, so all
  /// of `other`'s transfers must have ended.
  ///
  /// Returns `kInvalidArgument` if this allocator has ever had a sequence, a step or an entry, if
  /// `other` has an open step, or if the groups of `other` differ in anything but having fewer
  /// pages.
  absl::Status TakeOver(PageAllocator& other);

  // Sequences

  /// Adds a sequence that starts with the longest cached prefix of `prompt`. `Length` then gives
  /// the size of that hit. The prompt is copied, and the sequence lasts until `Release`.
  ///
  /// Entries of the hit that are in the host tier move to the device, and `transfers()` lists the
  /// copies. If they do not fit, the hit stops short of them, so this call never runs out of pages.
  /// Returns `kInvalidArgument` if a field of `prompt` is outside its limits.
  absl::StatusOr<SequenceId> AddSequence(const Prompt& prompt = {});

  /// Extends the hit of a sequence that has computed nothing yet, with the entries that have been
  /// published since it was added. A sequence that has started is left as it is.
  ///
  /// The result's `tokens` is the sequence's length after the call, and `transfers()` lists any
  /// copies. While `pending_tokens` is not 0, another sequence is due to compute more of the same
  /// prompt: leave this one out of the step, and call again. A sequence waits only for one that has
  /// started or was added before it, so no two wait for each other.
  ///
  /// Returns `kInvalidArgument` if the sequence is suspended.
  absl::StatusOr<Match> CatchUp(SequenceId sequence);

  /// Gives a sequence the ids of tokens that follow its prompt, before or after the step that
  /// computes them. A block is published for other sequences to hit only once its ids are known.
  ///
  /// `position` must be the number of ids that the sequence has so far. The positions of `media`
  /// count from the start of the sequence, and must be in order and among the new tokens. Otherwise
  /// the call returns `kInvalidArgument`.
  absl::Status AppendTokens(SequenceId sequence, int64_t position, std::span<const Token> tokens,
                            std::span<const Media> media = {});

  /// Does `AppendTokens` for every one of `sequences`, or for none if one is refused.
  ///
  /// `positions` has one value for each sequence. `tokens` is row-major `[sequences, width]`, and a
  /// negative id ends its row early. Returns `kInvalidArgument` if those sizes do not match, a
  /// position is not its sequence's number of ids, or a sequence is listed twice.
  absl::Status AppendBatch(std::span<const SequenceId> sequences,
                           std::span<const int64_t> positions, std::span<const Token> tokens);

  /// Adds a sequence that shares the first `length` tokens of `sequence`, by default all of them.
  /// The fork has no token ids past that length. It takes no new page: a later step copies a shared
  /// page before writing to it.
  ///
  /// Returns `kInvalidArgument` if `sequence` is suspended or in an open step, or if `length` is
  /// not from 0 to its length. Returns `kOutOfRange` if a window has dropped rows that `length`
  /// needs, or if recurrent state has no snapshot at `length`.
  absl::StatusOr<SequenceId> Fork(SequenceId sequence, std::optional<int64_t> length = {});

  /// Shortens a sequence to `length` tokens, and drops its pages and token ids past that length.
  ///
  /// Returns `kInvalidArgument` if the sequence is suspended or in an open step, or if `length` is
  /// not from 0 to its length. Returns `kOutOfRange` if a window has dropped rows that `length`
  /// needs, or if recurrent state has no snapshot at `length`.
  absl::Status Truncate(SequenceId sequence, int64_t length);

  /// Ends a sequence or a pin, whose id is invalid from then on. The entries that it published stay
  /// cached until they are evicted.
  ///
  /// If the sequence is in open steps, its pages are not given out again until those steps end.
  absl::Status Release(SequenceId sequence);

  // Steps

  /// Opens a step: lengthens every sequence of `batch` in every group, or none, and evicts cached
  /// prefixes as needed. End the step with `Commit`, `CommitNodes`, `Abort` or `Cancel`.
  ///
  /// The plan lists the page tables, and the pages to clear and copy before the step runs. It is
  /// valid until the next non-const call. `transfers()` lists the copies of evicted entries to the
  /// host tier. A sequence may be in several open steps, but none may follow one in which it has
  /// drafts.
  ///
  /// Returns `kResourceExhausted` if a group has too few pages. Returns `kInvalidArgument` if
  /// `kMaxOpenSteps` steps are open, if a `Growth` is outside its limits, or if a sequence is
  /// listed twice, is suspended, has drafts in an open step or would exceed `max_sequence_tokens`.
  absl::StatusOr<const StepPlan*> Reserve(std::span<const Growth> batch,
                                          int64_t max_sequence_tokens = kMaxLength);

  /// Does `Reserve` for a batch whose drafts may form trees, and fills in `StepPlan::tree_mask`.
  ///
  /// A node is a token's index among the new tokens of its sequence. `parents` has the parent node
  /// of each draft of the batch, in order. A parent is an earlier draft, or the last new token that
  /// is not a draft, which is -1 if all new tokens are drafts.
  ///
  /// Besides the errors of `Reserve`, it returns `kInvalidArgument` for any other `parents`. It
  /// does so too if a sequence's drafts branch and the sequence has more than `kMaxTreeTokens` new
  /// tokens, or a group's `ratio` is not 1, or the drafts start within a window's `keep_first` rows
  /// and outnumber that window's `tokens`.
  absl::StatusOr<const StepPlan*> ReserveTrees(std::span<const Growth> batch,
                                               std::span<const int32_t> parents,
                                               int64_t max_sequence_tokens = kMaxLength);

  /// Returns, for each group, how many pages `Reserve` would take for `batch` and how many of them
  /// are lacking. It opens no step, evicts nothing and changes no counter, but it does invalidate
  /// the latest `StepPlan`.
  ///
  /// Returns `kInvalidArgument` wherever `Reserve` would. A lack of pages is not an error.
  absl::StatusOr<std::vector<PageNeed>> DryRun(std::span<const Growth> batch,
                                               int64_t max_sequence_tokens = kMaxLength);

  /// Ends the oldest open step, whose rows have been written. It publishes the step's whole blocks
  /// and checkpoints, and gives back the pages that windows have left.
  ///
  /// `accepted` says, for each sequence of the batch, how many of its new tokens to keep: from
  /// `tokens - drafts` to `tokens`. If it is empty, all are kept. A sequence with rejected drafts
  /// loses its token ids past its new length.
  ///
  /// Returns `kInvalidArgument` if `step` is not the oldest open step, if `accepted` has the wrong
  /// size or a count out of range, or if the kept tokens branch, which needs `CommitNodes`.
  absl::Status Commit(StepId step, std::span<const int64_t> accepted = {});

  /// Does `Commit`, keeping one branch of each sequence's tree of drafts. Returns the row moves
  /// that close the gaps in those branches, which the caller must carry out. They are valid until
  /// the next non-const call.
  ///
  /// `nodes` is row-major `[sequences, width]`. A row lists the accepted drafts from the root down.
  /// Negative values are ignored, and so are nodes that are not drafts, which are always kept.
  /// Token ids that were given for the accepted drafts move with them.
  ///
  /// Returns `kInvalidArgument` if `step` is not the oldest open step, if `nodes` has the wrong
  /// size, or if a row is not one path down from the root.
  absl::StatusOr<const RowMoves*> CommitNodes(StepId step, std::span<const int32_t> nodes,
                                              int64_t width);

  /// Undoes the newest open step, whose kernels must not be running. Its sequences return to their
  /// earlier lengths and pages, but the entries that it evicted stay evicted.
  ///
  /// Returns `kInvalidArgument` if `step` is not the newest open step. Returns `kOutOfRange` if the
  /// step overwrites a live sequence's recurrent state in place: then commit it, release those
  /// sequences first, or call `Cancel` if it never ran.
  absl::Status Abort(StepId step);

  /// Does `Abort` for a step whose kernels never started. No recurrent state has been overwritten
  /// then, so it also undoes a step that `Abort` refuses with `kOutOfRange`.
  ///
  /// Returns `kInvalidArgument` if `step` is not the newest open step.
  absl::Status Cancel(StepId step);

  /// Returns how many of a sequence's next `tokens` tokens to reserve in one step, so that the step
  /// skips no checkpoint.
  ///
  /// Recurrent state and tail-only windows cannot leave checkpoints all along a step, so a chunked
  /// prefill should ask before each chunk. With neither kind of group, the result is `tokens`.
  /// Returns `kInvalidArgument` unless `tokens` is from 0 to `kMaxLength`.
  absl::StatusOr<int64_t> NextChunk(SequenceId sequence, int64_t tokens) const;

  // The prefix cache

  /// Returns how much of `prompt` is cached. It holds nothing, and does not count as a use or as a
  /// hit, so the entries may be evicted before the sequence is added.
  ///
  /// Returns `kInvalidArgument` if a field of `prompt` is outside its limits.
  absl::StatusOr<Match> Lookup(const Prompt& prompt) const;

  /// Keeps the cached prefix of `prompt` on the device until the returned id is passed to
  /// `Release`. `Length` of that id says how many tokens are pinned.
  ///
  /// Unlike `AddSequence`, it may cover the prompt's last token, and does not count towards the hit
  /// rate. `transfers()` lists any copies from the host tier. Returns `kInvalidArgument` if a field
  /// of `prompt` is outside its limits.
  absl::StatusOr<SequenceId> Pin(const Prompt& prompt);

  /// Removes every idle entry from both tiers. Entries that a sequence or a pin holds stay and can
  /// still be hit, so call `Invalidate` instead when the weights change.
  void DropCached();

  /// Removes every entry from both tiers, for when the model's weights change. No row that was
  /// reserved before this call is ever hit or exported after it.
  ///
  /// Sequences, pins and open steps keep their pages and can go on. But a sequence that already has
  /// rows publishes nothing more, and neither do its forks. The call cannot fail.
  void Invalidate();

  /// Does `Invalidate` for one tenant's salt, one adapter, or one pair of the two. That owner's
  /// sequences can go on, but those that already have rows publish nothing more.
  ///
  /// Imported entries that no sequence has used are removed too, since their owner is not known.
  /// Records in a store are not touched. Returns `kInvalidArgument` if `owner` sets neither field.
  absl::Status DropPrefixes(const PrefixOwner& owner);

  /// Advances the allocator's clock, and ends the priorities and lifetimes that have run out.
  ///
  /// The allocator reads no clock of its own, so ranks that pass the same times agree. Time starts
  /// at the first call's value, and is kept in milliseconds. Returns `kInvalidArgument` if
  /// `seconds` is less than in the last call, is NaN, or exceeds 1e12 in magnitude.
  absl::Status SetTime(double seconds);

  /// Returns the waiting events, oldest first, and empties their queue. There are none unless
  /// `AllocatorOptions::max_events` is set.
  absl::StatusOr<std::vector<PrefixEvent>> TakeEvents();

  /// Returns the tokens in a block; every prefix hit is a whole number of blocks. It is the least
  /// common multiple of all groups' tokens per page, `Window::stride` and
  /// `Recurrence::snapshot_tokens`.
  int64_t block_tokens() const;

  /// Returns the key of each whole block of `prompt`, cached or not. Returns `kInvalidArgument` if
  /// a field of `prompt` is outside its limits.
  absl::StatusOr<std::vector<PrefixKey>> KeysOf(const Prompt& prompt) const;

  /// Returns the keys of a sequence's committed whole blocks, as far as their token ids are known.
  /// The result is empty while the sequence is suspended, and once `Invalidate` or `DropPrefixes`
  /// has stopped it from publishing.
  absl::StatusOr<std::span<const PrefixKey>> PublishedKeys(SequenceId sequence) const;

  /// Returns the tier that has `entry`, or nothing if neither has. It does not count as a use.
  std::optional<Tier> Find(const Entry& entry) const;

  // The host tier, export and import

  /// Swaps a sequence out to the host pool, and drops its references to device pages. `transfers()`
  /// lists the copies. Until `Resume`, the sequence can be released or given token ids, but cannot
  /// be reserved, forked or truncated.
  ///
  /// Returns `kResourceExhausted` if the host pool has too few pages. Returns `kInvalidArgument` if
  /// there is no host pool, or if the sequence is already suspended or is in an open step.
  absl::Status Suspend(SequenceId sequence);

  /// Swaps a suspended sequence back to the device, where its page ids may differ from before.
  /// Leading blocks that are still cached on the device are shared, and `transfers()` lists the
  /// copies of the rest.
  ///
  /// Returns `kResourceExhausted` if the device has too few pages, and `kInvalidArgument` if the
  /// sequence is not suspended.
  absl::Status Resume(SequenceId sequence);

  /// Plans copying the pages of `entries` from the device to a buffer of the caller's.
  /// `transfers()` lists the copies, and the entries stay cached.
  ///
  /// Returns `kNotFound` unless every entry is on the device. Returns `kInvalidArgument` for more
  /// than 2^20 entries, or for a kind of entry that no group makes.
  absl::Status Export(std::span<const Entry> entries);

  /// Adds those of `entries` that the device lacks, all or none, and plans filling their pages from
  /// a buffer of the caller's. `transfers()` lists the copies.
  ///
  /// List a prefix's entries from its start to its end. Nothing holds the new entries, so they can
  /// be evicted like any others. Returns `kResourceExhausted` if they do not fit. Returns
  /// `kInvalidArgument` for more than 2^20 entries, or for a kind of entry that no group makes.
  absl::Status Import(std::span<const Entry> entries);

  /// Returns how many of a group's pages are in one entry: in a block if the group keeps all its
  /// rows, and otherwise in a checkpoint. Returns `kInvalidArgument` if there is no such group.
  absl::StatusOr<int64_t> PagesInEntry(int group) const;

  /// Returns the page copies that the caller must carry out for the latest successful
  /// `AddSequence`, `CatchUp`, `Pin`, `Reserve`, `ReserveTrees`, `Suspend`, `Resume`, `Export` or
  /// `Import`. Each of those calls replaces the list, so read it after every one.
  const Transfers& transfers() const;

  // Inspection

  /// Returns a sequence's length in committed tokens, its prefix hit included.
  absl::StatusOr<int64_t> Length(SequenceId sequence) const;

  /// Returns a sequence's length including the tokens of its open steps.
  absl::StatusOr<int64_t> ReservedLength(SequenceId sequence) const;

  /// Returns a sequence's page table in one group, the pages of open steps included. An element is
  /// -1 where a window keeps no page. A recurrent group's table has one page for each of the
  /// sequence's snapshots, the latest last.
  ///
  /// Returns `kInvalidArgument` if the sequence is suspended, or if there is no such group.
  absl::StatusOr<std::span<const PageId>> PageTable(SequenceId sequence, int group = 0) const;

  /// Returns how many of a group's device pages a step could take: the free ones, and those that
  /// only hold an idle cached prefix. Returns `kInvalidArgument` if there is no such group.
  absl::StatusOr<int64_t> FreePages(int group = 0) const;

  /// Describes every sequence and pin that has not been released, the oldest first.
  absl::StatusOr<std::vector<SequenceInfo>> Sequences() const;

  /// Returns the running totals of hits, steps, evictions and copies.
  const Counters& counters() const;

  /// Returns the counters, and gauges of pages, entries, sequences and steps, in an order that
  /// `ToPrometheus` accepts. Throws `std::bad_alloc` if host memory runs out.
  std::vector<Metric> Metrics() const;

  /// Recounts every reference to every page and entry, and returns `kInternal` if an invariant is
  /// broken. Its time grows with the size of the pools.
  absl::Status Audit() const;

 private:
  friend bool internal::IsSpare(const PageAllocator& allocator, const Entry& entry);
  friend absl::Status internal::ExportFrom(PageAllocator& allocator, Tier tier,
                                           std::span<const Entry> entries);
  [[gnu::visibility("hidden")]] explicit PageAllocator(
      std::unique_ptr<internal::AllocatorState> state);

  std::unique_ptr<internal::AllocatorState> state_;
};

}  // namespace kvcache
