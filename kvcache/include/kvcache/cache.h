#pragma once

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

// How a layer's keys or values are coded: the static scale, rotation and channels that a store
// applies and a read undoes.
using LayerCoding = DecodeOptions;

// One of the tensors of a layer's recurrent state, for one sequence.
struct StateTensor {
  DType dtype = DType::kFp32;
  std::vector<int64_t> shape{};

  friend bool operator==(const StateTensor&, const StateTensor&) = default;
};

// The layout of a page that holds these tensors, in one row. Each starts at a multiple of 128
// bytes. It takes 1 to 16 tensors, of up to 1 GiB together.
KVCACHE_API absl::StatusOr<LayoutSpec> StatePageOf(std::span<const StateTensor> state);

// Layers that share a layout and a page table. A page id names one page in each of them.
struct CacheGroup {
  LayoutSpec keys{};
  std::optional<LayoutSpec> values{};  // None for a layer with one row a token, as in MLA.
  int layers = 1;
  int64_t num_pages = 0;
  // As in PoolSpec.
  int64_t ratio = 1;
  std::optional<Window> window{};
  int64_t host_pages = 0;
  // None, one for all layers, or one for each. Create copies their tensors from any device, on the
  // default stream. A call on a layer that has a coding uses it, and refuses one of its own.
  std::vector<LayerCoding> key_coding{};
  std::vector<LayerCoding> value_coding{};
  // Exact rows. The query at position p reads the first `keep_first` rows, and those in
  // (p - keep_recent, p], from a second copy in `keep_format`, which has no coding. The copy is a
  // window group of its own: see WithExactGroups. It needs values, and a row for each token.
  int64_t keep_first = 0;
  int64_t keep_recent = 0;
  Format keep_format = Format::kBf16;
  // That group's pools. With 0 each is as Fit makes it for a default Budget, and holds no
  // more tokens than this group's.
  int64_t keep_pages = 0;
  int64_t keep_host_pages = 0;
  // With any, the group is recurrent: each layer has these tensors in place of rows, and a page is
  // one sequence's state. Leave `keys` out, or give StatePageOf(state).
  std::vector<StateTensor> state{};
  Recurrence recurrence{};  // Only a recurrent group uses it.

  // For a scheduler that runs the allocator apart from the pages.
  PoolSpec pool() const {
    PoolSpec spec{num_pages, keys.rows_per_page, ratio, window, host_pages};
    if (!state.empty()) spec.recurrence = recurrence;
    return spec;
  }
};

// The groups as a Cache numbers them: those given, and then, in their order, the group that holds
// the exact rows of each that keeps some. Batches, sites, metrics and pools have all of these.
KVCACHE_API absl::StatusOr<std::vector<CacheGroup>> WithExactGroups(
    std::span<const CacheGroup> groups);

struct CacheConfig {
  std::vector<CacheGroup> groups;
  Device device{};
  // The caller's memory for the pages: contiguous uint8 on `device`, of at least BytesNeeded and
  // aligned to 16. It must outlive the cache. With none, the cache allocates its own.
  std::optional<TensorView> memory{};
  // These size the batch tensors.
  int64_t max_batch_sequences = 256;
  int64_t max_batch_tokens = 65536;
  int64_t max_sequence_tokens = 131072;
  LogCallback log{};
  AllocatorOptions allocator{};
};

enum class Part : uint8_t { kKeys, kValues };

// One layer's keys or values.
struct Site {
  int layer = 0;
  Part part = Part::kKeys;
  int group = 0;
};

// One of the sources of Cache::AttendSources. The other fields are as in AttentionSource.
struct CacheSource {
  Site site;
  std::optional<TensorView> slots{};
  std::optional<int64_t> window{};  // The group's by default, and at most that.
  int64_t value_dim = 0;
};

// What kernels need for a step, on the cache's device, and int32 unless stated. The tensors belong
// to the cache. They keep their addresses for its life, and the next Reserve overwrites them in
// stream order.
struct Batch {
  struct Group {
    // int64 [tokens]: the row that each new token completes, or -1 if it has none to write.
    TensorView slots;
    TensorView page_table;  // [sequences, pages], with -1 past the end and behind a window.
    TensorView rows;        // [sequences]: the length over the group's ratio.
    // The same table as FlashInfer takes it, from the first page of a window's latest rows.
    TensorView csr_offsets;     // [sequences + 1]
    TensorView csr_pages;       // Defined up to the last offset.
    TensorView last_page_rows;  // [sequences]
    // [sequences], in a recurrent group, and else empty: the slot with the state before the step,
    // and the one to get the state after the tokens that are not drafts. Padding is slot 0. There,
    // `page_table` has that slot and then each draft's, and `slots` has the same by token.
    TensorView read_slots{};
    TensorView write_slots{};
    // [sequences + 1]: the running sum of `rows`, and on the host its total. In a PaddedBatch that
    // is the most that it can be. A recurrent group has no rows, and all of these are 0.
    TensorView row_offsets{};
    int64_t total_rows = 0;
  };

  StepId step{};
  // The greatest of `lengths`, on the host. In a PaddedBatch it is the most that one can be.
  int64_t max_length = 0;
  TensorView lengths;    // [sequences], new tokens included.
  TensorView offsets;    // [sequences + 1]: where each sequence's new tokens are in the batch.
  TensorView starts;     // [sequences]: the position of the first of them.
  TensorView unsettled;  // [sequences]: for CompressStore.
  TensorView positions;  // int64 [tokens]. A draft's follows its parent's.
  std::vector<Group> groups;
  // int64 [tokens], as attention takes it. It is -1 but in a sequence whose drafts branch.
  TensorView tree_mask{};
  bool has_trees = false;  // If so, Cache::Attend applies the mask.

  const TensorView& slots(int group = 0) const { return groups[group].slots; }
  const TensorView& page_table(int group = 0) const { return groups[group].page_table; }
  // All the rows of the batch's sequences, end to end, for Gather and Dequantize.
  PackedSequences packed(int group = 0) const {
    return {groups[group].page_table, groups[group].row_offsets, groups[group].total_rows};
  }
  CompressBatch compress() const { return {offsets, starts, unsettled}; }
};

// When a step waits for pages that are still on their way from the host.
enum class Loads : uint8_t {
  kBeforeStep,
  kByLayer,  // The caller promises AwaitLayer before each use of a layer.
};

namespace internal {
class TierAccess;
class WeightsVersion;
}  // namespace internal

// Joins a PageAllocator to many layers of pages, and carries out its plans. Methods with no comment
// do what the allocator's do.
//
// One thread at a time may call the non-const methods; the const ones that launch kernels may run
// on any. All work on a step's pages and tensors goes on the stream given to Reserve, or is joined
// into it, before the step ends. The cache orders everything else on the device, so a step may be
// committed, and the next reserved, while it still runs.
class KVCACHE_API Cache {
 public:
  static absl::StatusOr<Cache> Create(const CacheConfig& config);

  // For the pages alone: exactly layers x num_pages x page_bytes, summed over parts and groups,
  // those of exact rows included.
  static absl::StatusOr<int64_t> BytesNeeded(std::span<const CacheGroup> groups);

  Cache(Cache&&) noexcept;
  Cache& operator=(Cache&&) noexcept;
  ~Cache();

  // Also copies the pages, and waits for that and for all of `other`'s work. `other` needs the same
  // device and fingerprint, and serves no step afterwards. Each cache keeps its own faults.
  absl::Status TakeOver(Cache& other);

  absl::StatusOr<SequenceId> AddSequence(const Prompt& prompt = {});
  absl::StatusOr<Match> CatchUp(SequenceId sequence);
  absl::Status AppendTokens(SequenceId sequence, int64_t position, std::span<const Token> tokens,
                            std::span<const Media> media = {});
  absl::Status AppendBatch(std::span<const SequenceId> sequences,
                           std::span<const int64_t> positions, std::span<const Token> tokens);
  absl::StatusOr<SequenceId> Fork(SequenceId sequence, std::optional<int64_t> length = {});
  absl::Status Truncate(SequenceId sequence, int64_t length);
  absl::Status Release(SequenceId sequence);
  absl::StatusOr<SequenceId> Pin(const Prompt& prompt);
  void DropCached();
  // Each StoreTier of this cache also gives up its saves and fetches, and its origin's records.
  void Invalidate();
  absl::Status DropPrefixes(const PrefixOwner& owner);
  absl::Status SetTime(double seconds);
  absl::StatusOr<std::vector<PrefixEvent>> TakeEvents();
  absl::Status Suspend(SequenceId sequence);
  absl::Status Resume(SequenceId sequence);

  // Opens a step, and enqueues its tensors, the clearing of new pages and the copying of shared
  // ones. It plans on the host, so call it, Commit and Abort outside graph capture. It waits for
  // the device only if that is twice kMaxOpenSteps behind. If host memory runs out after the plan
  // is made, the step is aborted.
  absl::StatusOr<Batch> Reserve(std::span<const Growth> batch, Stream stream = nullptr,
                                Loads loads = Loads::kBeforeStep);
  absl::StatusOr<Batch> Reserve(std::initializer_list<Growth> batch, Stream stream = nullptr,
                                Loads loads = Loads::kBeforeStep) {
    return Reserve(std::span(batch.begin(), batch.size()), stream, loads);
  }
  absl::StatusOr<Batch> ReserveTrees(std::span<const Growth> batch,
                                     std::span<const int32_t> parents, Stream stream = nullptr,
                                     Loads loads = Loads::kBeforeStep);
  // It leaves the latest batch as it is.
  absl::StatusOr<std::vector<PageNeed>> DryRun(std::span<const Growth> batch);
  // Makes `stream` wait until a layer has what the latest step needs from the host.
  absl::Status AwaitLayer(Site site, Stream stream) const;
  absl::Status Commit(StepId step, std::span<const int64_t> accepted = {});
  // Also moves the accepted rows together, in all layers, with one launch on the step's stream.
  absl::Status CommitNodes(StepId step, std::span<const int32_t> nodes, int64_t width);
  absl::Status Abort(StepId step);
  absl::Status Cancel(StepId step);

  // An entry's payload is its pages, as stored: by group, then keys before values, then page, then
  // layer. 0 if the model has no entries of the kind.
  int64_t PayloadBytes(EntryKind kind) const;
  // Of every group's layouts, layers, ratio, window and state, and of any codings and exact rows.
  // Equal on every machine and in every release.
  uint64_t Fingerprint() const;

  // `payloads` is uint8 [entries, at least PayloadBytes], with a pointer and a row stride that are
  // multiples of 16, on the cache's device or pinned for it. The copy takes its place in `stream`.
  absl::Status Export(std::span<const Entry> entries, const TensorView& payloads,
                      Stream stream = nullptr);
  absl::Status Import(std::span<const Entry> entries, const TensorView& payloads,
                      Stream stream = nullptr);

  // The batch tensors at a size of your choice, to capture in a graph. Whatever lies past the
  // latest batch is padding. A graph that is to serve trees, and chains too, needs `trees`.
  absl::StatusOr<Batch> PaddedBatch(int64_t sequences, int64_t tokens, bool trees = false) const;

  // The functions of paged.h on a layer's pages. Faults go to faults() unless `launch` has a
  // record. Where a group keeps exact rows, a store writes those too, and its `slots` must be a
  // view of the group's in a Batch. Gather and Dequantize read only the site's own group.
  absl::Status Store(Site site, const TensorView& slots, const TensorView& rows,
                     const Launch& launch = {}, const EncodeOptions& options = {}) const;
  absl::Status StoreKv(Site site, const TensorView& slots, const TensorView& keys,
                       const TensorView& values, const Launch& launch = {},
                       const EncodeOptions& key_options = {},
                       const EncodeOptions& value_options = {}) const;
  absl::Status Gather(Site site, const Selection& selection, const Planes& out,
                      const Launch& launch = {}, const GatherOptions& options = {}) const;
  absl::Status Dequantize(Site site, const Selection& selection, const TensorView& out,
                          const Launch& launch = {}, const DecodeOptions& options = {}) const;

  // kvcache::Attend for the batch's new tokens, which the layer has already stored. The batch gives
  // the offsets, and a tree's mask unless `options` has one.
  // `window` is the group's by default, and at most that. A format with a static scale
  // needs the layer to have a coding. Exact rows are a second source, and need its workspace. A
  // chunked group is refused once the batch's `max_length` is past its first chunk.
  absl::Status Attend(Site site, const Batch& batch, const TensorView& query, const TensorView& out,
                      const Launch& launch = {}, const AttentionOptions& options = {},
                      std::optional<int64_t> window = {}) const;
  // The same over several layers in one softmax, as of DeepSeek-V4's window and entries. A group
  // gives its ratio, and where it has no values its keys are the values. Exact rows count as a
  // source.
  absl::Status AttendSources(std::span<const CacheSource> sources, const Batch& batch,
                             const TensorView& query, const TensorView& out,
                             const Launch& launch = {}, const AttentionOptions& options = {}) const;
  // What Attend uses unless it is given a workspace, so such calls must be ordered, as on one
  // stream. It is allocated at its first use, even during a capture, and never moves. It serves
  // two sources if the cache has several groups, those of exact rows included, and otherwise one.
  absl::StatusOr<TensorView> AttentionWorkspace() const;

  // The group that holds this one's exact rows, or none.
  std::optional<int> ExactGroupOf(int group) const;
  // The slots of that group for the same tokens as `slots`, a view of this group's in a Batch.
  absl::StatusOr<TensorView> ExactSlotsOf(int group, const TensorView& slots) const;

  // All three stay valid for the cache's life.
  struct Layer {
    const PageLayout* layout;
    TensorView pages;                     // uint8 [num_pages, page_bytes]
    const LayerCoding* coding = nullptr;  // Null for none. Its tensors are on the cache's device.
  };
  absl::StatusOr<Layer> LayerAt(Site site) const;
  // One of a recurrent layer's tensors, as [num_pages, shape...], for the engine's kernels to read
  // and write at a Batch's slots. It stays valid for the cache's life.
  absl::StatusOr<TensorView> StateAt(Site site, int tensor) const;

  // All of a tier's pages as one contiguous uint8 tensor, to register with a transport.
  TensorView memory(Tier tier = Tier::kDevice) const;

  absl::StatusOr<Match> Lookup(const Prompt& prompt) const;
  absl::StatusOr<int64_t> Length(SequenceId sequence) const;
  absl::StatusOr<int64_t> ReservedLength(SequenceId sequence) const;
  absl::StatusOr<int64_t> NextChunk(SequenceId sequence, int64_t tokens) const;
  absl::StatusOr<int64_t> FreePages(int group = 0) const;

  // The allocator's, and the same pools and copies in bytes.
  std::vector<Metric> Metrics() const;

  // For the rest: keys, page tables on the host, the list of sequences and the audit.
  const PageAllocator& allocator() const;
  FaultRecord& faults() const;
  Device device() const;

 private:
  friend class internal::TierAccess;
  friend class internal::WeightsVersion;
  struct State;
  explicit Cache(std::unique_ptr<State> state);
  absl::StatusOr<Layer> RowsAt(Site site) const;  // LayerAt, but not of a recurrent group.

  std::unique_ptr<State> state_;
};

}  // namespace kvcache
