// Making an allocator, and looking into it.

#include <numeric>

#include "state.h"

namespace kvcache {
namespace {

using internal::BadArgument;
using internal::CheckRange;

constexpr int64_t kMaxPages = int64_t{1} << 28;
constexpr int64_t kMaxBlockTokens = int64_t{1} << 24;
constexpr int64_t kMaxEvents = int64_t{1} << 24;

absl::Status CheckSpec(const PoolSpec& spec, bool has_host) {
  ALLOCATOR_TRY(CheckRange("num_pages", spec.num_pages, 1, kMaxPages));
  ALLOCATOR_TRY(CheckRange("host_pages", spec.host_pages, 0, kMaxPages));
  if ((spec.host_pages > 0) != has_host) {
    return BadArgument("host_pages: got some in only a part of the groups, needs all or none");
  }
  ALLOCATOR_TRY(CheckRange("rows_per_page", spec.rows_per_page, 1, kMaxBlockTokens));
  ALLOCATOR_TRY(CheckRange("ratio", spec.ratio, 1, kMaxBlockTokens / spec.rows_per_page));
  if (!spec.window.has_value()) return absl::OkStatus();
  if (spec.ratio != 1) return BadArgument("ratio: got ", spec.ratio, ", needs 1 with a window");
  ALLOCATOR_TRY(CheckRange("window", spec.window->tokens, 0, kMaxBlockTokens));
  return CheckRange("window stride", spec.window->stride, 1, kMaxBlockTokens);
}

absl::StatusOr<int64_t> BlockTokensOf(std::span<const PoolSpec> groups) {
  if (groups.empty()) return BadArgument("groups: got none, needs at least one");
  ALLOCATOR_TRY(CheckRange("groups", std::ssize(groups), 1, PageAllocator::kMaxGroups));
  int64_t block = 1;
  for (const PoolSpec& spec : groups) {
    ALLOCATOR_TRY(CheckSpec(spec, groups[0].host_pages > 0));
    for (const int64_t size :
         {spec.rows_per_page * spec.ratio, spec.window.value_or(Window{}).stride}) {
      block = std::lcm(block, size);
      if (block > kMaxBlockTokens) {
        return BadArgument("groups: got pages that line up only every ", block,
                           " tokens, needs at most ", kMaxBlockTokens);
      }
    }
  }
  for (const PoolSpec& spec : groups) {
    const int64_t span = spec.window.has_value() ? spec.window->tokens : block;
    // The index keeps this many page ids for each entry that it has room for.
    if (span / (spec.rows_per_page * spec.ratio) >
        kMaxPages / std::max(spec.num_pages, spec.host_pages)) {
      return BadArgument("rows_per_page: got ", spec.rows_per_page, ", which is too few for ", span,
                         " tokens in a pool of this size");
    }
  }
  return block;
}

}  // namespace

absl::StatusOr<EvictionFactory> ParseEviction(std::string_view name) {
  if (name == "adaptive") return EvictionFactory(MakeAdaptive);
  if (name == "lru") return EvictionFactory(MakeLru);
  return BadArgument("eviction: got \"", std::string(name), "\", needs adaptive or lru");
}

absl::StatusOr<PageAllocator> PageAllocator::Create(std::span<const PoolSpec> groups,
                                                    const AllocatorOptions& options) {
  return internal::CatchNoMemory([&]() -> absl::StatusOr<PageAllocator> {
    const absl::StatusOr<int64_t> block = BlockTokensOf(groups);
    ALLOCATOR_TRY(block.status());
    ALLOCATOR_TRY(CheckRange("checkpoint_tokens", options.checkpoint_tokens, 1, kMaxLength));
    ALLOCATOR_TRY(CheckRange("max_events", options.max_events, 0, kMaxEvents));
    if (options.eviction) {
      auto state = std::make_unique<internal::AllocatorState>(groups, *block, options);
      if (state->cache.index(EntryKind::kBlock).has_policy())
        return PageAllocator(std::move(state));
    }
    return BadArgument("eviction: got no policy, needs one");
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
  ALLOCATOR_TRY(state_->Check(sequence));
  return (*state_)[sequence].committed;
}

absl::StatusOr<int64_t> PageAllocator::ReservedLength(SequenceId sequence) const {
  ALLOCATOR_TRY(state_->Check(sequence));
  return (*state_)[sequence].reserved;
}

absl::StatusOr<std::span<const PageId>> PageAllocator::PageTable(SequenceId sequence,
                                                                 int group) const {
  ALLOCATOR_TRY(state_->CheckOnDevice(sequence));
  ALLOCATOR_TRY(state_->CheckGroup(group));
  return std::span<const PageId>((*state_)[sequence].tables[group].pages);
}

absl::StatusOr<int64_t> PageAllocator::FreePages(int group) const {
  ALLOCATOR_TRY(state_->CheckGroup(group));
  return state_->cache.groups[group].device.available();
}

absl::StatusOr<int64_t> PageAllocator::PagesInEntry(int group) const {
  ALLOCATOR_TRY(state_->CheckGroup(group));
  return state_->cache.groups[group].entry_pages;
}

}  // namespace kvcache
