#pragma once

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

// A sequence of length n needs only its rows from n / stride * stride - tokens, and its first
// `keep_first`.
struct Window {
  int64_t tokens = 0;
  int64_t stride = 1;
  // A step writes only the rows that are needed after it, as the compressor does with its state.
  bool tail_only = false;
  // For attention sinks. Checkpoints have these rows too. It needs `tokens` of 1 or more.
  int64_t keep_first = 0;
  // For chunked attention: `tokens` is the size of a chunk, and a sequence needs only the rows of
  // the chunk that has its last token. It takes none of the three fields above.
  bool chunked = false;

  friend bool operator==(const Window&, const Window&) = default;
};

// A group of recurrent state. Its page, or slot, is a sequence's whole state at one length. Slot 0
// is never given out, because vLLM's kernels take it for padding.
struct Recurrence {
  int64_t snapshot_tokens = 64;  // Blocks, and so hits, are multiples of this.
  // Without it, a step reads one slot and writes another. With it, the two are the same, for
  // kernels that take one index: a state that must outlive the step is then copied first, and a
  // step cannot be aborted. It is for every recurrent group, or for none.
  bool in_place = false;

  friend bool operator==(const Recurrence&, const Recurrence&) = default;
};

// What a group keeps of a sequence's past.
enum class Retention : uint8_t { kAll, kWindow, kState };

// The entries that have a group's pages.
constexpr EntryKind EntryKindOf(Retention retention) {
  return retention == Retention::kAll ? EntryKind::kBlock : EntryKind::kCheckpoint;
}

// One group's pages.
struct PoolSpec {
  int64_t num_pages = 0;
  int64_t rows_per_page = 64;
  int64_t ratio = 1;               // Tokens to a row. The row exists once its last token does.
  std::optional<Window> window{};  // Needs a ratio of 1.
  int64_t host_pages = 0;          // For the host tier: in every group, or in none.
  // Needs a ratio of 1 and no window. `rows_per_page` does not matter then.
  std::optional<Recurrence> recurrence{};

  Retention retention() const {
    if (recurrence.has_value()) return Retention::kState;
    return window.has_value() ? Retention::kWindow : Retention::kAll;
  }
};

struct AllocatorOptions {
  EvictionFactory eviction = MakeAdaptive;  // For blocks on the device. All else is LRU.
  // As it grows, a sequence leaves one checkpoint behind in each run of this many tokens, and also
  // those near the ends of its prompt and its reply, and where it branched off a cached prefix.
  int64_t checkpoint_tokens = 8192;
  int64_t max_events = 0;  // How many may wait for TakeEvents. With 0 there are none.
  // Events also carry token ids and the adapter, and say when all was cleared.
  bool detailed_events = false;
};

// The pages that each group lacked, if the status is a kResourceExhausted of ours. Else none.
KVCACHE_ALLOCATOR_API std::vector<int64_t> ShortfallOf(const absl::Status& status);

class PageAllocator;
namespace internal {
struct AllocatorState;
// For the store tier: see checkpoint_rule.h.
bool IsSpare(const PageAllocator& allocator, const Entry& entry);
// PageAllocator::Export from either tier. From the host, each move's `device` is a host page.
absl::Status ExportFrom(PageAllocator& allocator, Tier tier, std::span<const Entry> entries);
}  // namespace internal

// Gives each sequence a page table in each group, and shares pages between equal prefixes. It knows
// page ids and never bytes, and the same calls give the same ids.
//
// One thread at a time may use it. A failed call changes nothing, and kResourceExhausted means out
// of pages. References and spans that it returns are valid until the next non-const call.
class KVCACHE_ALLOCATOR_API PageAllocator {
 public:
  // Lengths reach kernels as int32.
  static constexpr int64_t kMaxLength = (int64_t{1} << 31) - 1;
  static constexpr int kMaxGroups = 16;
  static constexpr int kMaxOpenSteps = 8;
  static constexpr int kMaxStateDrafts = 63;  // For a sequence in a step, with recurrent state.
  static constexpr int kMaxTreeTokens = 64;   // For a sequence in a step, if its drafts branch.

  static absl::StatusOr<PageAllocator> Create(std::span<const PoolSpec> groups,
                                              const AllocatorOptions& options = {});

  PageAllocator(PageAllocator&&) noexcept;
  PageAllocator& operator=(PageAllocator&&) noexcept;
  ~PageAllocator();

  // For pools that have become too small. This allocator, which has never had a sequence or an
  // entry, takes all those of `other` under the same ids and page ids, and its counters and events.
  // `other` is left empty. It must have no open step, and the same groups with no more pages. Its
  // transfers must have ended. Idle entries keep their order, but a policy learns anew.
  absl::Status TakeOver(PageAllocator& other);

  // Sequences

  // Starts with the longest cached prefix, which Length then gives. If the part in the host tier
  // does not fit, it is left out.
  absl::StatusOr<SequenceId> AddSequence(const Prompt& prompt = {});

  // A sequence that has computed nothing yet takes what has been published since it was added. The
  // result's `tokens` is its length now. While `pending_tokens` is not 0 it can wait, and call this
  // again: they are due from a sequence that has started or was added before it, so no two wait for
  // each other. Any other sequence on the device stays as it is.
  absl::StatusOr<Match> CatchUp(SequenceId sequence);

  // Gives the ids of later tokens, before or after their step. Without ids, pages are not shared.
  // `position` must be the count of ids so far.
  absl::Status AppendTokens(SequenceId sequence, int64_t position, std::span<const Token> tokens,
                            std::span<const Media> media = {});

  // AppendTokens for every sequence, or for none. They share `tokens` equally, and a negative id
  // ends a sequence's share.
  absl::Status AppendBatch(std::span<const SequenceId> sequences,
                           std::span<const int64_t> positions, std::span<const Token> tokens);

  // These two need a sequence that is in no open step, and a length that every window still
  // covers and that has a snapshot of any recurrent state, or give kOutOfRange. Ids past that
  // length are forgotten.
  absl::StatusOr<SequenceId> Fork(SequenceId sequence, std::optional<int64_t> length = {});
  absl::Status Truncate(SequenceId sequence, int64_t length);

  // The pages of a sequence in an open step stay out of use until that step ends.
  absl::Status Release(SequenceId sequence);

  // Steps

  // Lengthens every sequence of the batch in every group, or none. A sequence may be in several
  // open steps, but none may follow one in which it has drafts.
  absl::StatusOr<const StepPlan*> Reserve(std::span<const Growth> batch,
                                          int64_t max_sequence_tokens = kMaxLength);

  // Reserve, where drafts may branch. A node is a token's index among its sequence's new ones.
  // `parents` has, for each draft of the batch in order, the node that it follows: an earlier
  // draft, or the last token that is none, which is -1 if all are. Branches need a ratio of 1 in
  // every group.
  absl::StatusOr<const StepPlan*> ReserveTrees(std::span<const Growth> batch,
                                               std::span<const int32_t> parents,
                                               int64_t max_sequence_tokens = kMaxLength);

  // What Reserve would take and lack now, by group. It refuses a batch that Reserve would call
  // invalid. It evicts and counts nothing, but the latest plan does not outlast it.
  absl::StatusOr<std::vector<PageNeed>> DryRun(std::span<const Growth> batch,
                                               int64_t max_sequence_tokens = kMaxLength);

  // Ends the oldest open step, whose rows have been written, and publishes its whole blocks.
  // `accepted` has a count of tokens for each of the batch; with none, all are. If drafts are
  // rejected, the ids past the new length are forgotten. Accepted tokens must not branch.
  absl::Status Commit(StepId step, std::span<const int64_t> accepted = {});

  // Commit, keeping one branch of each sequence's drafts. `nodes` is [sequences, width]. A
  // row has the accepted drafts from the root down, and any other node in it must be no draft or
  // negative. Ids that were given for those drafts stay with them.
  absl::StatusOr<const RowMoves*> CommitNodes(StepId step, std::span<const int32_t> nodes,
                                              int64_t width);

  // Undoes the newest open step, which must not be running. What it evicted stays evicted. If the
  // step overwrites a live sequence's state in place, it gives kOutOfRange.
  absl::Status Abort(StepId step);
  // Abort, for a step whose kernels never started. So no state is lost, and it undoes any.
  absl::Status Cancel(StepId step);

  // How many of a sequence's next `tokens` to reserve so that no checkpoint is skipped. Recurrent
  // state has snapshots only where steps end, so a prefill should ask before each chunk.
  absl::StatusOr<int64_t> NextChunk(SequenceId sequence, int64_t tokens) const;

  // The prefix cache

  absl::StatusOr<Match> Lookup(const Prompt& prompt) const;

  // Keeps the cached part of a prompt, its last token included, on the device until the result is
  // released. Length says how much that is.
  absl::StatusOr<SequenceId> Pin(const Prompt& prompt);

  // Forgets every entry that nothing uses, in both tiers. Those in use stay and can be hit, so for
  // new weights call Invalidate.
  void DropCached();

  // For new weights: no row reserved before this call is ever hit or exported after it. It forgets
  // every entry in both tiers. Sequences, pins and open steps keep their pages and can go on, but
  // one that has rows by now publishes nothing more, and neither do its forks. It cannot fail.
  void Invalidate();

  // Invalidate for one tenant or adapter, whose sequences likewise publish nothing more. Imported
  // entries that no sequence has used go too, since their owner is not known. Stores keep theirs.
  absl::Status DropPrefixes(const PrefixOwner& owner);

  // Moves the clock, and ends the priorities and lifetimes that are over. The allocator reads no
  // clock of its own, so ranks that give the same times agree. Time starts with the first call, is
  // kept in milliseconds, and must not go back.
  absl::Status SetTime(double seconds);

  absl::StatusOr<std::vector<PrefixEvent>> TakeEvents();

  // Tokens from one place where a hit can end to the next: a whole number of pages in every group.
  int64_t block_tokens() const;
  // One for each whole block.
  absl::StatusOr<std::vector<PrefixKey>> KeysOf(const Prompt& prompt) const;
  // Those of a sequence's committed blocks, or none if Invalidate has outdated it.
  absl::StatusOr<std::span<const PrefixKey>> PublishedKeys(SequenceId sequence) const;
  std::optional<Tier> Find(const Entry& entry) const;

  // Beyond the device

  // Moves a sequence that is in no open step to the host pool, and back. In between it can only be
  // released or given ids.
  absl::Status Suspend(SequenceId sequence);
  absl::Status Resume(SequenceId sequence);

  // Plans copying entries out, or gives kNotFound unless all are on the device.
  absl::Status Export(std::span<const Entry> entries);
  // Adds the entries that the device lacks, or none, and plans filling them. Prefixes go first.
  absl::Status Import(std::span<const Entry> entries);
  // How many of a group's pages are in an entry of its kind.
  absl::StatusOr<int64_t> PagesInEntry(int group) const;

  // What the latest successful AddSequence, CatchUp, Pin, Reserve, Suspend, Resume, Export or
  // Import needs.
  const Transfers& transfers() const;

  // Looking in

  // In committed tokens, and with those of open steps too.
  absl::StatusOr<int64_t> Length(SequenceId sequence) const;
  absl::StatusOr<int64_t> ReservedLength(SequenceId sequence) const;
  // That of a recurrent group has the sequence's snapshots, the latest last.
  absl::StatusOr<std::span<const PageId>> PageTable(SequenceId sequence, int group = 0) const;
  // What a step can have: it counts pages that only hold cached prefixes.
  absl::StatusOr<int64_t> FreePages(int group = 0) const;

  // Every sequence and pin that is not released, the oldest first.
  absl::StatusOr<std::vector<SequenceInfo>> Sequences() const;

  const Counters& counters() const;
  // The counters, and gauges of pages, entries, sequences and steps.
  std::vector<Metric> Metrics() const;

  // Recounts everything, and gives kInternal if any invariant is broken.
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
