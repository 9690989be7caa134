// Creating an allocator, the checks of its configuration, and its accessors.

#include <numeric>

#include "kvcache/allocator/limits.h"
#include "state.h"

namespace kvcache {
namespace {

using internal::CheckRange;
using internal::Invalid;

constexpr int64_t kMaxPages = int64_t{1} << 28;
constexpr int64_t kMaxBlockTokens = int64_t{1} << 24;
constexpr int64_t kMaxEvents = int64_t{1} << 24;
constexpr int64_t kMaxEventTokens = int64_t{1} << 28;

absl::Status CheckSpec(const PoolSpec& spec, bool has_host) {
  KVCACHE_RETURN_IF_ERROR(CheckRange("num_pages", spec.num_pages, 1, kMaxPages));
  KVCACHE_RETURN_IF_ERROR(CheckRange("host_pages", spec.host_pages, 0, kMaxPages));
  if ((spec.host_pages > 0) != has_host) {
    return Invalid("host_pages: got some in only a part of the groups, needs all or none");
  }
  KVCACHE_RETURN_IF_ERROR(CheckRange("rows_per_page", spec.rows_per_page, 1, kMaxBlockTokens));
  KVCACHE_RETURN_IF_ERROR(CheckRange("ratio", spec.ratio, 1, kMaxBlockTokens / spec.rows_per_page));
  if (spec.recurrence.has_value()) {
    if (spec.ratio != 1 || spec.window.has_value())
      return Invalid("recurrence: got one beside a ratio or a window, needs neither");
    if (spec.num_pages == 1)
      return Invalid("num_pages: got 1, needs 2 or more for a state, whose slot 0 is padding");
    return CheckRange("snapshot_tokens", spec.recurrence->snapshot_tokens, 1, kMaxBlockTokens);
  }
  if (!spec.window.has_value()) return absl::OkStatus();
  if (spec.ratio != 1) return Invalid("ratio: got ", spec.ratio, ", needs 1 with a window");
  KVCACHE_RETURN_IF_ERROR(CheckRange("window", spec.window->tokens, 0, kMaxBlockTokens));
  KVCACHE_RETURN_IF_ERROR(CheckRange("keep_first", spec.window->keep_first, 0, kMaxBlockTokens));
  // All checkpoints of a prefix share their `keep_first` pages. PrefixIndex needs each entry's last
  // page to be its own, so a checkpoint must have at least one page of the window too.
  if (spec.window->keep_first > 0 && spec.window->tokens == 0) {
    return Invalid("window: got 0 tokens, needs 1 or more with keep_first");
  }
  if (spec.window->chunked &&
      (spec.window->tokens == 0 ||
       *spec.window != Window{.tokens = spec.window->tokens, .chunked = true})) {
    return Invalid(
        "window: got a chunked one with no tokens, or with a stride, tail_only or "
        "keep_first; needs only its tokens");
  }
  return CheckRange("window stride", spec.window->stride, 1, kMaxBlockTokens);
}

// Checks the groups, and returns the block size: the least length at which the pages, window
// strides and snapshots of all groups line up.
absl::StatusOr<int64_t> BlockTokensOf(std::span<const PoolSpec> groups) {
  if (groups.empty()) return Invalid("groups: got none, needs at least one");
  KVCACHE_RETURN_IF_ERROR(CheckRange("groups", std::ssize(groups), 1, PageAllocator::kMaxGroups));
  int64_t block = 1;
  std::optional<bool> in_place;
  for (const PoolSpec& spec : groups) {
    KVCACHE_RETURN_IF_ERROR(CheckSpec(spec, groups[0].host_pages > 0));
    int64_t page_tokens = spec.rows_per_page * spec.ratio;
    if (const std::optional<Recurrence>& recurrence = spec.recurrence) {
      page_tokens = recurrence->snapshot_tokens;
      if (std::exchange(in_place, recurrence->in_place) == !recurrence->in_place)
        return Invalid(
            "in_place: got it in only a part of the recurrent groups, needs all or none");
    }
    for (const int64_t size : {page_tokens, spec.window.value_or(Window{}).stride}) {
      block = std::lcm(block, size);
      if (block > kMaxBlockTokens) {
        return Invalid("groups: got pages that line up only every ", block,
                       " tokens, needs at most ", kMaxBlockTokens);
      }
    }
  }
  for (const PoolSpec& spec : groups) {
    if (spec.recurrence.has_value()) continue;
    const int64_t span =
        spec.window.has_value() ? spec.window->tokens + spec.window->keep_first : block;
    // Bounds PrefixIndex's memory: it keeps an entry's page ids for each page of the pool.
    if (span / (spec.rows_per_page * spec.ratio) >
        kMaxPages / std::max(spec.num_pages, spec.host_pages)) {
      return Invalid("rows_per_page: got ", spec.rows_per_page, ", which is too few for ", span,
                     " tokens in a pool of this size");
    }
  }
  return block;
}

}  // namespace

absl::StatusOr<int64_t> internal::CheckPools(std::span<const PoolSpec> groups,
                                             const AllocatorOptions& options) {
  KVCACHE_ASSIGN_OR_RETURN(const int64_t block, BlockTokensOf(groups));
  KVCACHE_RETURN_IF_ERROR(
      CheckRange("checkpoint_tokens", options.checkpoint_tokens, 1, PageAllocator::kMaxLength));
  KVCACHE_RETURN_IF_ERROR(CheckRange("max_events", options.max_events, 0, kMaxEvents));
  if (options.detailed_events) {
    KVCACHE_RETURN_IF_ERROR(CheckRange("max_events, with detailed_events", options.max_events, 1,
                                       kMaxEventTokens / block));
  }
  return block;
}

absl::StatusOr<EvictionFactory> ParseEviction(std::string_view name) {
  if (name == "adaptive") return EvictionFactory(MakeAdaptive);
  if (name == "lru") return EvictionFactory(MakeLru);
  return Invalid("eviction: got \"", name, "\", needs adaptive or lru");
}

absl::StatusOr<PageAllocator> PageAllocator::Create(std::span<const PoolSpec> groups,
                                                    const AllocatorOptions& options) {
  return internal::CatchNoMemory([&]() -> absl::StatusOr<PageAllocator> {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t block, internal::CheckPools(groups, options));
    if (options.eviction) {
      auto state = std::make_unique<internal::AllocatorState>(groups, block, options);
      if (state->cache.index(EntryKind::kBlock).has_policy())
        return PageAllocator(std::move(state));
    }
    return Invalid("eviction: got no policy, needs one");
  });
}

PageAllocator::PageAllocator(std::unique_ptr<internal::AllocatorState> state)
    : state_(std::move(state)) {}
PageAllocator::PageAllocator(PageAllocator&&) noexcept = default;
PageAllocator& PageAllocator::operator=(PageAllocator&&) noexcept = default;
PageAllocator::~PageAllocator() = default;

int64_t PageAllocator::block_tokens() const { return state_->block_tokens.value(); }
const Counters& PageAllocator::counters() const { return state_->cache.counters; }
const Transfers& PageAllocator::transfers() const { return state_->cache.transfers; }

absl::StatusOr<int64_t> PageAllocator::Length(SequenceId sequence) const {
  KVCACHE_RETURN_IF_ERROR(state_->Check(sequence));
  return (*state_)[sequence].committed;
}

absl::StatusOr<int64_t> PageAllocator::ReservedLength(SequenceId sequence) const {
  KVCACHE_RETURN_IF_ERROR(state_->Check(sequence));
  return (*state_)[sequence].reserved;
}

absl::StatusOr<std::span<const PageId>> PageAllocator::PageTable(SequenceId sequence,
                                                                 int group) const {
  KVCACHE_RETURN_IF_ERROR(state_->CheckOnDevice(sequence));
  KVCACHE_RETURN_IF_ERROR(state_->CheckGroup(group));
  return std::span<const PageId>((*state_)[sequence].tables[group].pages);
}

absl::StatusOr<int64_t> PageAllocator::FreePages(int group) const {
  KVCACHE_RETURN_IF_ERROR(state_->CheckGroup(group));
  return state_->cache.groups[group].device.available();
}

absl::StatusOr<int64_t> PageAllocator::PagesInEntry(int group) const {
  KVCACHE_RETURN_IF_ERROR(state_->CheckGroup(group));
  return state_->cache.groups[group].entry_pages;
}

}  // namespace kvcache
