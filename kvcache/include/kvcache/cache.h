#pragma once

/// @file
/// `Cache`, which owns the pages of all of a model's layers and the allocator that hands them out.
/// docs/integrating.md walks through a server's use of it.

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kvcache/allocator/page_allocator.h"
#include "kvcache/attention.h"
#include "kvcache/compress.h"
#include "kvcache/log.h"
#include "kvcache/paged.h"
#include "kvcache/quant/fault_record.h"

namespace kvcache {

/// The coding of a layer's keys or values: the static scale, rotation and channel tables that every
/// store applies and every read undoes.
using LayerCoding = DecodeOptions;

/// One tensor of a layer's recurrent state for one sequence, such as Mamba's SSM state or its
/// convolution state.
struct StateTensor {
  DType dtype = DType::kFp32;    ///< The type of the elements.
  std::vector<int64_t> shape{};  ///< At most 7 sizes, each 1 or more, with no axis for sequences.

  /// Two state tensors are equal if their dtypes and shapes are.
  friend bool operator==(const StateTensor&, const StateTensor&) = default;
};

/// Returns the layout of a page that holds one sequence's `state` tensors in a single row. Each
/// tensor starts at a multiple of 128 bytes.
///
/// Fails with `kInvalidArgument` unless there are 1 to 16 valid tensors, of at most 1 GiB together.
KVCACHE_API absl::StatusOr<LayoutSpec> StatePageOf(std::span<const StateTensor> state);

/// Layers that share a layout, a pool of pages and a page table. One page id names a page in each
/// of the layers. A model whose layers differ, such as in their windows, has several groups.
struct CacheGroup {
  LayoutSpec keys{};  ///< The layout of the key pages. A recurrent group may leave it out.
  /// The layout of the value pages, with the keys' `rows_per_page`. Leave it empty for layers with
  /// one row per token that serves as both key and value, as in MLA.
  std::optional<LayoutSpec> values{};
  int layers = 1;         ///< The number of layers, from 1 to 4096.
  int64_t num_pages = 0;  ///< The pages on the device, in each layer. `Fit` can work it out.
  /// Tokens per row: 1, or a compressor's ratio. A row exists once its last token does.
  int64_t ratio = 1;
  /// Which rows a sequence keeps, such as a sliding window. With none, it keeps all. A window needs
  /// a `ratio` of 1.
  std::optional<Window> window{};
  /// The pages of the host tier, which holds evicted prefixes and suspended sequences. Give some to
  /// every group, or to none.
  int64_t host_pages = 0;
  /// The keys' codings: none, one for all layers, or one for each layer. `Cache::Create` copies
  /// their tensors from any device, on the default stream. A call on a layer with a coding applies
  /// it, and refuses a scale, rotation or channels in its own options.
  std::vector<LayerCoding> key_coding{};
  /// The values' codings: none, one for all layers, or one for each layer. They are copied and
  /// applied as `key_coding` is.
  std::vector<LayerCoding> value_coding{};
  /// How many of a sequence's first tokens have exact rows, up to 2^24. Exact rows are a second
  /// copy in `keep_format`, with no coding, which attention reads in place of the quantized rows.
  ///
  /// The copy is a window group of its own: see `WithExactGroups`. A group with exact rows needs
  /// `values` and a `ratio` of 1, and cannot be chunked.
  int64_t keep_first = 0;
  /// How many of a sequence's latest tokens have exact rows, up to 2^24. The query at position `p`
  /// reads the rows in `(p - keep_recent, p]` from the copy that `keep_first` describes.
  int64_t keep_recent = 0;
  /// The format of the exact rows: any that takes the rows' width and has no static scale.
  Format keep_format = Format::kBf16;
  /// The device pages of the group that holds the exact rows. With 0 it gets what `Fit` would give
  /// it for a default `Budget`, but room for no more tokens than this group has.
  int64_t keep_pages = 0;
  /// The host pages of the group that holds the exact rows. With 0 it gets what `Fit` would give it
  /// for a default `Budget`, but room for no more tokens than `host_pages` has.
  int64_t keep_host_pages = 0;
  /// If not empty, the group is recurrent: each layer has these tensors instead of rows, and a page
  /// is one sequence's whole state. Leave `keys` out, or set it to `StatePageOf(state)`. A
  /// recurrent group has no values, codings or exact rows.
  std::vector<StateTensor> state{};
  /// How recurrent state is snapshotted and updated. It is ignored if `state` is empty.
  Recurrence recurrence{};

  /// Returns the group as a `PageAllocator` sees it, for a scheduler that runs the allocator apart
  /// from the pages. Apply `WithExactGroups` first, to get the pools of exact rows too.
  PoolSpec pool() const {
    PoolSpec spec{num_pages, keys.rows_per_page, ratio, window, host_pages};
    if (!state.empty()) spec.recurrence = recurrence;
    return spec;
  }
};

/// Returns all the groups that a `Cache` makes of `groups`, in the order that it numbers them. The
/// given groups come first. Then, for each that keeps exact rows, comes the group that holds those
/// rows. Batches, sites, metrics and pools all use this numbering.
///
/// It also fills in the `keys` of recurrent groups. Fails with `kInvalidArgument` if a group's
/// exact rows or recurrent state are invalid.
KVCACHE_API absl::StatusOr<std::vector<CacheGroup>> WithExactGroups(
    std::span<const CacheGroup> groups);

/// Everything that `Cache::Create` needs.
struct CacheConfig {
  /// The groups of layers: 1 to `PageAllocator::kMaxGroups`, counting those added for exact rows.
  std::vector<CacheGroup> groups;
  Device device{};  ///< Where the pages and batch tensors live. The default is the CPU.
  /// The caller's memory for the pages: contiguous uint8 on `device`, of at least
  /// `Cache::BytesNeeded`, and aligned to 16 bytes. It must outlive the cache. With none, the cache
  /// allocates its own.
  std::optional<TensorView> memory{};
  /// The most sequences in a step, from 1 to 65,536. It sizes the tensors of a `Batch`.
  int64_t max_batch_sequences = 256;
  /// The most new tokens in a step, from 1 to 2^26. It sizes the tensors of a `Batch`.
  int64_t max_batch_tokens = 65536;
  /// The most tokens in a sequence. It sets the width of a batch's page tables, each of which may
  /// have at most 2^26 entries in all.
  int64_t max_sequence_tokens = 131072;
  LogCallback log{};  ///< Receives the cache's log messages. With none, nothing is logged.
  AllocatorOptions allocator{};  ///< The eviction policy, checkpoint spacing and events.
};

/// Chooses between a layer's two arrays of pages.
enum class Part : uint8_t {
  kKeys,   ///< The keys, or the only pages of a group without values.
  kValues  ///< The values.
};

/// Names the keys or the values of one layer of a cache.
struct Site {
  int layer = 0;  ///< The layer's index within its group. `Model::SiteOf` maps a model's layer.
  Part part = Part::kKeys;  ///< Keys or values. Calls that use both ignore it.
  int group = 0;            ///< The group's index, as `WithExactGroups` numbers them.
};

/// One layer as a source of `Cache::AttendSources`.
struct CacheSource {
  Site site;  ///< The layer and its group. `part` is ignored.
  /// For sparse attention, int32 or int64 `[tokens, k]`: each query sees only the rows at its own
  /// slots, such as those from `TopSlots`. A negative slot is padding. The source then takes no
  /// `window`, and reads no exact rows.
  std::optional<TensorView> slots{};
  /// A sliding window in tokens. If the group has a window, that is the default and the maximum.
  std::optional<int64_t> window{};
  /// For a group without values: how many of a key's first channels are its value. 0 means all, and
  /// MLA has 512.
  int64_t value_dim = 0;
};

/// The tensors that kernels need for one step, from `Cache::Reserve`. `sequences` is the size of
/// the batch, and `tokens` is the sum of its new tokens.
///
/// The tensors are on the cache's device, and belong to the cache. They keep their addresses for
/// its life, and the next `Cache::Reserve` overwrites them in stream order.
struct Batch {
  /// A step's tensors for one cache group.
  struct Group {
    /// int64 `[tokens]`: the slot of the row that each new token completes, or -1 if the token has
    /// no row to write. In a recurrent group: the state slot that gets the state after that token,
    /// or -1 if that state is not kept.
    TensorView slots;
    /// int32 `[sequences, pages]`: each sequence's page ids, with -1 past its end and behind a
    /// window. In a recurrent group: the sequence's write slot, and then one state slot for each
    /// draft.
    TensorView page_table;
    /// int32 `[sequences]`: each sequence's rows, which is its length over the group's ratio. In a
    /// recurrent group: its number of state slots in `page_table`.
    TensorView rows;
    /// int32 `[sequences + 1]`: where each sequence's pages start in `csr_pages`. FlashInfer calls
    /// it `indptr`.
    TensorView csr_offsets;
    /// int32: the page ids of all sequences end to end, defined up to the last of `csr_offsets`.
    /// With a window, a sequence's list starts at the first page of its latest rows. FlashInfer
    /// calls it `indices`.
    TensorView csr_pages;
    /// int32 `[sequences]`: the rows in each sequence's last page. FlashInfer calls it
    /// `last_page_len`.
    TensorView last_page_rows;
    /// int32 `[sequences]` in a recurrent group, and otherwise empty: the state slot that holds
    /// each sequence's state before the step. Padding is slot 0.
    TensorView read_slots{};
    /// int32 `[sequences]` in a recurrent group, and otherwise empty: the state slot that gets each
    /// sequence's state after its new tokens that are not drafts. Padding is slot 0.
    TensorView write_slots{};
    /// int32 `[sequences + 1]`: the running sum of `rows`, from 0. It is all 0 in a recurrent
    /// group.
    TensorView row_offsets{};
    /// The sum of `rows`, on the host. From `Cache::PaddedBatch` it is the most that the sum can
    /// be. It is 0 in a recurrent group.
    int64_t total_rows = 0;
  };

  /// The open step, to pass to `Cache::Commit`, `CommitNodes`, `Abort` or `Cancel`. A batch from
  /// `Cache::PaddedBatch` has none.
  StepId step{};
  /// The greatest of `lengths`, on the host. From `Cache::PaddedBatch` it is
  /// `CacheConfig::max_sequence_tokens`.
  int64_t max_length = 0;
  TensorView lengths;  ///< int32 `[sequences]`: each sequence's tokens, the new ones included.
  /// int32 `[sequences + 1]`: sequence `i` has the batch's tokens `[offsets[i], offsets[i + 1])`.
  TensorView offsets;
  TensorView starts;  ///< int32 `[sequences]`: the position of each sequence's first new token.
  /// int32 `[sequences]`: how many of each sequence's last tokens a later step may go back over,
  /// such as drafts. It is the `CompressBatch::unsettled` of `CompressStore`.
  TensorView unsettled;
  /// int64 `[tokens]`: each new token's position in its sequence, for RoPE. A draft's position is
  /// its parent's plus one.
  TensorView positions;
  std::vector<Group> groups;  ///< Each group's tensors, as `WithExactGroups` numbers them.
  /// int64 `[tokens]`, for `AttentionOptions::tree_mask`. It is -1, which hides nothing, except in
  /// a sequence whose drafts branch.
  TensorView tree_mask{};
  /// Whether any sequence's drafts branch. If so, `Cache::Attend` applies `tree_mask`.
  bool has_trees = false;

  /// Returns a group's slots, int64 `[tokens]`, for `Cache::StoreKv`. `group` is not checked.
  const TensorView& slots(int group = 0) const { return groups[group].slots; }
  /// Returns a group's page table, int32 `[sequences, pages]`. `group` is not checked.
  const TensorView& page_table(int group = 0) const { return groups[group].page_table; }
  /// Returns a selection of all the rows of the batch's sequences in a group, end to end, for
  /// `Gather` and `Dequantize`. `group` is not checked.
  PackedSequences packed(int group = 0) const {
    return {groups[group].page_table, groups[group].row_offsets, groups[group].total_rows};
  }
  /// Returns the batch as `CompressStore` takes it.
  CompressBatch compress() const { return {offsets, starts, unsettled}; }
};

/// When a step waits for pages that are still being copied from the host tier.
enum class Loads : uint8_t {
  kBeforeStep,  ///< The step's stream waits for all of them before any of its work.
  /// The copies overlap the step. The caller must call `Cache::AwaitLayer` before each use of a
  /// layer.
  kByLayer,
};

namespace internal {
class TierAccess;
class WeightsVersion;
}  // namespace internal

/// A paged KV cache with prefix reuse. It owns the pages of many layers and a `PageAllocator`, and
/// does the clearing and copying that the allocator plans.
///
/// A request is a sequence, from `AddSequence` to `Release`. A forward pass is a step: `Reserve`,
/// then `StoreKv` and `Attend` for each layer, then `Commit`.
///
/// One thread at a time may call the non-const methods. The const methods that launch kernels may
/// run on any thread. Before a step ends, all work on its pages and tensors must be on the stream
/// given to `Reserve`, or be joined into that stream. The cache orders everything else on the
/// device, so a step may be committed, and the next reserved, while its kernels still run.
///
/// A method that takes a `SequenceId` fails with `kInvalidArgument` if there is no such sequence.
/// After `kResourceExhausted`, `ShortfallOf` tells how many pages each group lacked. If CUDA
/// refuses work that the allocator has already planned, that call fails with `kInternal`, and so
/// does every later call that opens or ends a step or moves pages.
class KVCACHE_API Cache {
 public:
  /// Creates an empty cache. It allocates the pages, unless `config.memory` gives them, and also
  /// any pinned host tier and the batch tensors. It may wait for the device.
  ///
  /// Fails with `kInvalidArgument` for a field outside its limits, with `kUnavailable` if device or
  /// host memory runs out, and with `kFailedPrecondition` for a GPU that does not exist.
  static absl::StatusOr<Cache> Create(const CacheConfig& config);

  /// Returns the device bytes that the pages of `groups` take, which is what `CacheConfig::memory`
  /// needs. It is exactly `layers * num_pages * page_bytes`, summed over keys, values and groups,
  /// those of exact rows included. The batch tensors and the attention workspace are extra.
  ///
  /// Fails with `kInvalidArgument` for an invalid layout, or a number of layers or pages out of
  /// range.
  static absl::StatusOr<int64_t> BytesNeeded(std::span<const CacheGroup> groups);

  /// Takes another cache's state, and its pages keep their addresses. The source may then only be
  /// destroyed or assigned to. Do not move a cache that has a `StoreTier`.
  Cache(Cache&&) noexcept;
  /// Frees this cache as the destructor does, and takes another's state.
  Cache& operator=(Cache&&) noexcept;
  /// Waits for the cache's own copies, and frees its memory. Sequences need not be released first.
  ~Cache();

  /// Moves the sequences, cached prefixes and page contents of `other` into this unused cache, in
  /// order to grow its pools. Sequence ids and page ids stay the same. It blocks until all of
  /// `other`'s work and the copy have finished.
  ///
  /// `other` serves no step afterwards, and each cache keeps its own fault record. Fails with
  /// `kInvalidArgument` if this cache has been used, or if `other` has an open step, another device
  /// or `Fingerprint`, or more pages in any pool.
  absl::Status TakeOver(Cache& other);

  /// Adds a sequence that starts with the longest cached prefix of `prompt`. `Length` then gives
  /// the size of that hit. The prompt is copied, and the sequence lasts until `Release`.
  ///
  /// It starts copying any of the hit that is in the host tier, and `Reserve` orders the step after
  /// those copies. It never runs out of pages: the hit just stops short. Fails with
  /// `kInvalidArgument` if a field of `prompt` is outside its limits.
  absl::StatusOr<SequenceId> AddSequence(const Prompt& prompt = {});

  /// Extends the prefix hit of a sequence that has computed nothing yet, with what other sequences
  /// have published since it was added. A sequence that has started is left as it is.
  ///
  /// The result's `tokens` is the sequence's new length. While its `pending_tokens` is not 0,
  /// another sequence is due to compute more of the same prompt, so leave this one out of the step
  /// and call again. Fails with `kInvalidArgument` if the sequence is suspended.
  absl::StatusOr<Match> CatchUp(SequenceId sequence);

  /// Gives a sequence the ids of tokens that follow its prompt, such as sampled ones, before or
  /// after the step that computes them. Other sequences can hit a block only once its ids are
  /// known.
  ///
  /// Fails with `kInvalidArgument` unless `position` is the number of ids that the sequence has so
  /// far, and the positions of `media` are in order and among the new tokens.
  absl::Status AppendTokens(SequenceId sequence, int64_t position, std::span<const Token> tokens,
                            std::span<const Media> media = {});

  /// Does `AppendTokens` for every one of `sequences`, or for none if one is refused.
  ///
  /// `positions` has one value for each sequence. `tokens` is row-major `[sequences, width]`, and a
  /// negative id ends its row early. Fails with `kInvalidArgument` if those sizes do not match, a
  /// position is wrong, or a sequence is listed twice.
  absl::Status AppendBatch(std::span<const SequenceId> sequences,
                           std::span<const int64_t> positions, std::span<const Token> tokens);

  /// Adds a sequence that shares the first `length` tokens of `sequence`, by default all of them.
  /// Pages are copy-on-write, so the call itself takes and copies none.
  ///
  /// Fails with `kInvalidArgument` if `sequence` is suspended, is in an open step or is shorter
  /// than `length`. Fails with `kOutOfRange` if a window has dropped rows that `length` needs, or
  /// recurrent state has no snapshot there.
  absl::StatusOr<SequenceId> Fork(SequenceId sequence, std::optional<int64_t> length = {});

  /// Shortens a sequence to `length` tokens, and drops its pages and token ids past that length.
  ///
  /// Fails with `kInvalidArgument` if the sequence is suspended, is in an open step or is shorter
  /// than `length`. Fails with `kOutOfRange` if a window has dropped rows that `length` needs, or
  /// recurrent state has no snapshot there.
  absl::Status Truncate(SequenceId sequence, int64_t length);

  /// Ends a sequence or a pin, whose id is invalid from then on. Its published prefix stays cached
  /// until it is evicted. If the sequence is in open steps, its pages are not reused until they
  /// end.
  absl::Status Release(SequenceId sequence);

  /// Keeps the cached prefix of `prompt`, its last token included, on the device until the returned
  /// id is passed to `Release`. `Length` of that id says how many tokens are pinned.
  ///
  /// It starts copying any of the prefix that is in the host tier. Fails with `kInvalidArgument` if
  /// a field of `prompt` is outside its limits.
  absl::StatusOr<SequenceId> Pin(const Prompt& prompt);

  /// Removes every cached prefix that nothing uses, from the device and the host tier. Prefixes in
  /// use stay and can still be hit, so call `Invalidate` instead when the weights change.
  void DropCached();

  /// Removes every cached prefix, for when the model's weights change. No row reserved before this
  /// call is ever hit or exported after it. It cannot fail.
  ///
  /// Sequences, pins and open steps keep their pages and can go on, but a sequence that already has
  /// rows publishes nothing more. Each `StoreTier` of this cache drops its saves and fetches, and
  /// stops using its origin's records.
  void Invalidate();

  /// Removes the cached prefixes of one tenant's salt or one adapter. That owner's sequences can go
  /// on, but those that already have rows publish nothing more.
  ///
  /// Imported entries that no sequence has used are removed too, since their owner is not known.
  /// Records in a store are not touched. Fails with `kInvalidArgument` if `owner` sets neither
  /// field.
  absl::Status DropPrefixes(const PrefixOwner& owner);

  /// Advances the cache's clock to `seconds`, and ends the priorities and lifetimes that have run
  /// out. The cache reads no clock of its own, so ranks that pass the same times agree.
  ///
  /// Fails with `kInvalidArgument` if `seconds` goes back, is NaN, or exceeds 1e12 in magnitude.
  absl::Status SetTime(double seconds);

  /// Returns the waiting prefix events, oldest first, and empties their queue. There are none
  /// unless `AllocatorOptions::max_events` is set. `EventPublisher` can send them to routers.
  absl::StatusOr<std::vector<PrefixEvent>> TakeEvents();

  /// Swaps a sequence out to the host tier, and gives up its device pages. It starts the copies
  /// without waiting for them. Until `Resume`, the sequence can only be released or given token
  /// ids.
  ///
  /// Fails with `kResourceExhausted` if the host tier has too few pages. Fails with
  /// `kInvalidArgument` if there is no host tier, or if the sequence is already suspended or is in
  /// an open step.
  absl::Status Suspend(SequenceId sequence);

  /// Swaps a suspended sequence back to the device, where its page ids may differ from before. It
  /// starts the copies without waiting for them, and `Reserve` orders the step after them.
  ///
  /// Fails with `kResourceExhausted` if the device has too few pages, and with `kInvalidArgument`
  /// if the sequence is not suspended.
  absl::Status Resume(SequenceId sequence);

  /// Opens a step: lengthens every sequence of `batch` in every group, or none, and evicts cached
  /// prefixes as needed. Returns the step's slots, page tables and lengths. End the step with
  /// `Commit`, `CommitNodes`, `Abort` or `Cancel`.
  ///
  /// On `stream` it enqueues filling the batch tensors, clearing new pages, and copying shared
  /// pages that the step will write. `loads` says when the stream waits for pages from the host
  /// tier. The call itself waits only if the device is twice `PageAllocator::kMaxOpenSteps` steps
  /// behind. It plans on the host, so call it outside graph capture.
  ///
  /// Fails with `kResourceExhausted` if a group has too few pages, and with `kFailedPrecondition`
  /// if `stream` is capturing. Fails with `kInvalidArgument` if the batch exceeds a limit of
  /// `CacheConfig`, if too many steps are open, or if a sequence is listed twice, is suspended or
  /// has drafts in an open step. If host memory runs out after the plan is made, the step is
  /// undone.
  absl::StatusOr<Batch> Reserve(std::span<const Growth> batch, Stream stream = nullptr,
                                Loads loads = Loads::kBeforeStep);

  /// Opens a step for a braced list, as in `Reserve({{sequence, tokens}})`. It has the contract of
  /// the `Reserve` that takes a span.
  absl::StatusOr<Batch> Reserve(std::initializer_list<Growth> batch, Stream stream = nullptr,
                                Loads loads = Loads::kBeforeStep) {
    return Reserve(std::span(batch.begin(), batch.size()), stream, loads);
  }

  /// Does `Reserve` for a batch whose speculative drafts may form trees. It also fills
  /// `Batch::tree_mask`, and gives each draft the position after its parent's. Keep one branch of
  /// each tree with `CommitNodes`.
  ///
  /// A node is a token's index among its sequence's new tokens. `parents` has the parent node of
  /// each draft of the batch, in order: an earlier draft, or the last new token that is not a
  /// draft, which is -1 if all are drafts.
  ///
  /// Besides the errors of `Reserve`, it fails with `kInvalidArgument` for any other `parents`, or
  /// for a tree beyond the limits of `PageAllocator::ReserveTrees`.
  absl::StatusOr<Batch> ReserveTrees(std::span<const Growth> batch,
                                     std::span<const int32_t> parents, Stream stream = nullptr,
                                     Loads loads = Loads::kBeforeStep);

  /// Returns, for each group, how many pages `Reserve` would take for `batch` and how many of them
  /// are lacking. It opens no step, evicts nothing, and leaves the latest `Batch` as it is.
  ///
  /// Fails with `kInvalidArgument` wherever `Reserve` would. A lack of pages is not an error.
  absl::StatusOr<std::vector<PageNeed>> DryRun(std::span<const Growth> batch);

  /// Makes `stream` wait until the layer at `site` has the pages that the newest open step needs
  /// from the host tier. The host does not block. Call it before each layer of a step reserved with
  /// `Loads::kByLayer`; for any other step it does nothing.
  ///
  /// Fails with `kInvalidArgument` for a bad site, and with `kFailedPrecondition` if there are
  /// copies to wait for while `stream` is capturing.
  absl::Status AwaitLayer(Site site, Stream stream) const;

  /// Ends the oldest open step, once all of its work is enqueued. It publishes the step's whole
  /// blocks and checkpoints for other sequences to hit, and does not wait for the device.
  ///
  /// `accepted` says, for each sequence of the batch, how many of its new tokens to keep: from
  /// `tokens - drafts` to `tokens`. If it is empty, all are kept.
  ///
  /// Fails with `kInvalidArgument` if `step` is not the oldest open step, if `accepted` has the
  /// wrong size or a count out of range, or if the kept tokens branch. Fails with
  /// `kFailedPrecondition` if the step's stream is capturing.
  absl::Status Commit(StepId step, std::span<const int64_t> accepted = {});

  /// Does `Commit`, keeping one branch of each sequence's tree of drafts. One launch on the step's
  /// stream moves the accepted rows together, in all layers.
  ///
  /// `nodes` is row-major `[sequences, width]`. A row lists a sequence's accepted drafts from the
  /// root down, each by its index among the new tokens. Negative values, and nodes that are not
  /// drafts, are ignored.
  ///
  /// Fails with `kInvalidArgument` if `step` is not the oldest open step, `nodes` has the wrong
  /// size, or a row is not one path from the root. Fails with `kFailedPrecondition` if the step's
  /// stream is capturing.
  absl::Status CommitNodes(StepId step, std::span<const int32_t> nodes, int64_t width);

  /// Undoes the newest open step, and returns its sequences to their earlier lengths. Prefixes that
  /// the step evicted stay evicted. It does not wait for the device.
  ///
  /// Fails with `kInvalidArgument` if `step` is not the newest open step, and with
  /// `kFailedPrecondition` if its stream is capturing. Fails with `kOutOfRange` if the step
  /// overwrites a live sequence's recurrent state in place; see `Cancel`.
  absl::Status Abort(StepId step);

  /// Does `Abort` for a step whose kernels were never launched. No recurrent state has been
  /// overwritten then, so it also undoes a step that `Abort` refuses with `kOutOfRange`.
  ///
  /// Fails with `kInvalidArgument` if `step` is not the newest open step, and with
  /// `kFailedPrecondition` if its stream is capturing.
  absl::Status Cancel(StepId step);

  /// Returns the size of the payload of a block or a checkpoint, or 0 if the model has no entries
  /// of that kind. A payload is the entry's pages as stored, ordered by group, then keys before
  /// values, then page, then layer.
  int64_t PayloadBytes(EntryKind kind) const;

  /// Returns a hash of what gives the pages' bytes their meaning: every group's layouts, layers,
  /// ratio, window, state, codings and exact rows. Pool sizes do not count. Equal configurations
  /// have equal fingerprints on every machine and in every release.
  uint64_t Fingerprint() const;

  /// Copies the payload of each of `entries` into its row of `payloads`. The entries stay cached.
  /// The copy is ordered as if it ran on `stream`, and the call does not wait for it.
  ///
  /// `payloads` is uint8 `[entries, at least PayloadBytes]`, with a pointer and a row stride that
  /// are multiples of 16. It is on the cache's device, or is host memory pinned for it.
  ///
  /// Fails with `kNotFound` unless every entry is on the device, with `kFailedPrecondition` if
  /// `stream` is capturing, and with `kInvalidArgument` for bad `payloads` or a kind of entry that
  /// the model lacks.
  absl::Status Export(std::span<const Entry> entries, const TensorView& payloads,
                      Stream stream = nullptr);

  /// Adds those of `entries` that the device lacks to the prefix cache, all or none, and fills
  /// their pages from the rows of `payloads`. The copy is ordered as if it ran on `stream`, and the
  /// call does not wait for it.
  ///
  /// List a prefix's entries from its start. `payloads` has the form that `Export` takes, and its
  /// contents are not verified: `ImportRecords` does that.
  ///
  /// Fails with `kResourceExhausted` if the entries do not fit, with `kFailedPrecondition` if
  /// `stream` is capturing, and with `kInvalidArgument` for bad `payloads` or a kind of entry that
  /// the model lacks.
  absl::Status Import(std::span<const Entry> entries, const TensorView& payloads,
                      Stream stream = nullptr);

  /// Returns the batch tensors at a fixed size, to capture in a CUDA graph that is replayed after
  /// each `Reserve`. It opens no step. Whatever lies past the latest batch is padding.
  ///
  /// `trees` sets `Batch::has_trees`, which a graph needs in order to serve trees of drafts as well
  /// as chains. Fails with `kInvalidArgument` unless `sequences` and `tokens` are within the limits
  /// of `CacheConfig`.
  absl::StatusOr<Batch> PaddedBatch(int64_t sequences, int64_t tokens, bool trees = false) const;

  /// Quantizes `rows` into the keys or values at `site`, by `kvcache::Store` with the layer's
  /// coding. It enqueues on `launch.stream`, and counts faults in `faults()` unless `launch` has a
  /// record.
  ///
  /// `slots` is usually `batch.slots(site.group)`, and `rows` is bf16, fp16 or fp32
  /// `[tokens, heads, dim]`. If the group keeps exact rows, they are stored too, and `slots` must
  /// be that tensor or a view of it.
  ///
  /// Besides the errors of `kvcache::Store`, it fails with `kInvalidArgument` for a bad site, a
  /// recurrent group, or a scale, rotation or channels in `options` when the layer has a coding.
  absl::Status Store(Site site, const TensorView& slots, const TensorView& rows,
                     const Launch& launch = {}, const EncodeOptions& options = {}) const;

  /// Quantizes `keys` and `values` into the layer at `site`, by `kvcache::StoreKv` with the layer's
  /// codings. `site.part` is ignored. It enqueues on `launch.stream`, and counts faults in
  /// `faults()` unless `launch` has a record.
  ///
  /// `slots` is usually `batch.slots(site.group)`. `keys` and `values` are bf16, fp16 or fp32
  /// `[tokens, heads, dim]`. If the group keeps exact rows, they are stored too, and `slots` must
  /// be that tensor or a view of it.
  ///
  /// It has the errors of `Cache::Store`, and fails with `kInvalidArgument` for a group without
  /// values.
  absl::Status StoreKv(Site site, const TensorView& slots, const TensorView& keys,
                       const TensorView& values, const Launch& launch = {},
                       const EncodeOptions& key_options = {},
                       const EncodeOptions& value_options = {}) const;

  /// Copies the selected rows at `site` into `out`, still quantized, by `kvcache::Gather`. It reads
  /// only the site's own group, never its exact rows. It enqueues on `launch.stream`, and counts
  /// faults in `faults()` unless `launch` has a record.
  ///
  /// Besides the errors of `kvcache::Gather`, it fails with `kInvalidArgument` for a bad site or a
  /// recurrent group.
  absl::Status Gather(Site site, const Selection& selection, const Planes& out,
                      const Launch& launch = {}, const GatherOptions& options = {}) const;

  /// Decodes the selected rows at `site` into `out`, by `kvcache::Dequantize` with the layer's
  /// coding. It reads only the site's own group, never its exact rows. It enqueues on
  /// `launch.stream`, and counts faults in `faults()` unless `launch` has a record.
  ///
  /// Besides the errors of `kvcache::Dequantize`, it fails with `kInvalidArgument` for a bad site,
  /// a recurrent group, or any `options` when the layer has a coding.
  absl::Status Dequantize(Site site, const Selection& selection, const TensorView& out,
                          const Launch& launch = {}, const DecodeOptions& options = {}) const;

  /// Computes causal attention for the batch's new tokens over the layer at `site`, by
  /// `kvcache::Attend`. The layer must already have stored those tokens, and `site.part` is
  /// ignored. It enqueues on `launch.stream`, and counts faults in `faults()` unless `launch` has a
  /// record.
  ///
  /// `query` is `[tokens, query_heads, key width]` and `out` is
  /// `[tokens, query_heads, value width]`, each bf16, fp16 or fp32. The batch gives the offsets,
  /// and a tree's mask unless `options` has one. If the group has a window, that is the default and
  /// the maximum of `window`. The workspace is `AttentionWorkspace()` unless `options` has one;
  /// exact rows count as a second source for its size.
  ///
  /// Besides the errors of `kvcache::Attend`, it fails with `kInvalidArgument` for:
  /// - a bad site, or a group of recurrent state or of a compressor's state;
  /// - `options.offsets`, or a `window` larger than the group's;
  /// - a format with a static scale, if the layer has no coding;
  /// - a chunked group, once `batch.max_length` is past its first chunk.
  absl::Status Attend(Site site, const Batch& batch, const TensorView& query, const TensorView& out,
                      const Launch& launch = {}, const AttentionOptions& options = {},
                      std::optional<int64_t> window = {}) const;

  /// Does `Cache::Attend` with one softmax over several layers' rows, such as DeepSeek-V4's window
  /// and its compressed entries. Each group supplies its own ratio. In a group without values, the
  /// keys are also the values.
  ///
  /// It has the shapes, stream rule and errors of `Cache::Attend`. There may be 1 to
  /// `kMaxAttentionSources` sources, and a group's exact rows count as one more. For more than two,
  /// pass a workspace of your own.
  absl::Status AttendSources(std::span<const CacheSource> sources, const Batch& batch,
                             const TensorView& query, const TensorView& out,
                             const Launch& launch = {}, const AttentionOptions& options = {}) const;

  /// Returns the cache's own workspace, which `Attend` and `AttendSources` use unless they are
  /// given one. Calls that share it must be ordered, as on one stream.
  ///
  /// It is allocated at its first use, even during a graph capture, and never moves. It serves two
  /// sources if the cache has several groups, those of exact rows included, and otherwise one.
  /// Fails with `kUnavailable` if memory runs out.
  absl::StatusOr<TensorView> AttentionWorkspace() const;

  /// Returns the index of the group that holds the exact rows of `group`, or nothing if `group`
  /// keeps none or does not exist.
  std::optional<int> ExactGroupOf(int group) const;

  /// Returns the slots in `ExactGroupOf(group)` of the same tokens as `slots`, as a view of the
  /// batch tensors. Fails with `kInvalidArgument` unless `group` keeps exact rows, and `slots` is
  /// its `Batch::slots` or a view of that tensor.
  absl::StatusOr<TensorView> ExactSlotsOf(int group, const TensorView& slots) const;

  /// The pages of one site, with what a kernel needs to read them. The cache owns all three fields'
  /// memory, which stays valid for its life.
  struct Layer {
    const PageLayout* layout;  ///< The pages' layout. Never null.
    TensorView pages;          ///< uint8 `[num_pages, page_bytes]`, on the cache's device.
    /// The layer's coding, with its tensors on the cache's device, or null if it has none.
    const LayerCoding* coding = nullptr;
  };

  /// Returns the pages, layout and coding at `site`, for your own kernels or for functions such as
  /// `CompressStore`. Fails with `kInvalidArgument` if the cache has no such group, layer or part.
  absl::StatusOr<Layer> LayerAt(Site site) const;

  /// Returns tensor number `tensor` of a recurrent layer's `CacheGroup::state`, as a strided
  /// `[num_pages, shape...]` that stays valid for the cache's life. The engine's kernels index it
  /// by a batch's `read_slots` and `write_slots`.
  ///
  /// Fails with `kInvalidArgument` for a bad site or index, or a group that is not recurrent.
  absl::StatusOr<TensorView> StateAt(Site site, int tensor) const;

  /// Returns all the pages of the device or of the host tier as one contiguous uint8 tensor, to
  /// register with a transport. It stays valid for the cache's life.
  TensorView memory(Tier tier = Tier::kDevice) const;

  /// Returns how much of `prompt` is cached. It holds nothing and does not count as a use, so the
  /// prefix may be evicted before its sequence is added. Fails with `kInvalidArgument` if a field
  /// of `prompt` is outside its limits.
  absl::StatusOr<Match> Lookup(const Prompt& prompt) const;

  /// Returns a sequence's length in committed tokens, its prefix hit included.
  absl::StatusOr<int64_t> Length(SequenceId sequence) const;

  /// Returns a sequence's length including the tokens of its open steps.
  absl::StatusOr<int64_t> ReservedLength(SequenceId sequence) const;

  /// Returns how many of a sequence's next `tokens` tokens to reserve in one step, so that the step
  /// skips no checkpoint. A chunked prefill should ask before each chunk if the model has recurrent
  /// state or a compressor's state; otherwise the result is `tokens`.
  ///
  /// Fails with `kInvalidArgument` unless `tokens` is from 0 to `PageAllocator::kMaxLength`.
  absl::StatusOr<int64_t> NextChunk(SequenceId sequence, int64_t tokens) const;

  /// Returns how many of a group's device pages a step could take: the free ones, and those that
  /// only hold an idle cached prefix. Fails with `kInvalidArgument` if there is no such group.
  absl::StatusOr<int64_t> FreePages(int group = 0) const;

  /// Returns the allocator's metrics, and the sizes of its pools and host copies in bytes, for
  /// `ToPrometheus`. Throws `std::bad_alloc` if host memory runs out.
  std::vector<Metric> Metrics() const;

  /// Returns the cache's allocator, for queries that `Cache` does not repeat: prefix keys, page
  /// tables on the host, the list of sequences and the audit.
  const PageAllocator& allocator() const;
  /// Returns the cache's own fault record, which its kernels use unless a `Launch` has another.
  FaultRecord& faults() const;
  /// Returns the device of the pages and the batch tensors.
  Device device() const;

 private:
  friend class internal::TierAccess;
  friend class internal::WeightsVersion;
  struct State;
  explicit Cache(std::unique_ptr<State> state);
  absl::StatusOr<Layer> RowsAt(Site site) const;  // LayerAt, but refuses a recurrent group.

  std::unique_ptr<State> state_;
};

}  // namespace kvcache
