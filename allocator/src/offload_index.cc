#include "kvcache/allocator/offload_index.h"

#include <algorithm>
#include <unordered_map>

#include "errors.h"
#include "key_words.h"

namespace kvcache {
namespace {

constexpr int64_t kMaxOffloadPages = 1 << 28;

}  // namespace

absl::Status internal::CheckBlockKeys(BlockKeys keys) {
  for (const std::string& key : keys) {
    if (key.empty() || std::ssize(key) > kMaxBlockKeyBytes) {
      return Invalid("keys: got one of ", key.size(), " bytes, needs 1 to ", kMaxBlockKeyBytes);
    }
  }
  return absl::OkStatus();
}

// A block's number, here and in the eviction policy, is the id of its first page.
struct OffloadIndex::State {
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
  };
  using Numbers = std::unordered_map<std::string, int32_t, Hash, std::equal_to<>>;

  struct Block {
    // Points at the key in `numbers`, which owns it.
    const std::string* key = nullptr;
    int64_t holds = 0;
    int32_t group = 0;
    // An aborted block is kAbsent too, but keeps its pages until its last hold is released.
    BlockState state = BlockState::kAbsent;
  };

  int32_t NumberOf(std::string_view key) const {
    const auto found = numbers.find(key);
    return found != numbers.end() ? found->second : -1;
  }
  int32_t PageCount(int32_t number) const { return pages_per_block[blocks[number].group]; }

  void Hold(int32_t number) {
    if (blocks[number].holds++ > 0) return;
    idle_pages -= PageCount(number);
    policy->Reuse(number);
  }

  // Frees an idle block's pages. The block must already have left the policy.
  void Erase(int32_t number) {
    int32_t last = number;
    for (int32_t i = 1; i < PageCount(number); ++i) last = next_page[last];
    next_page[last] = std::exchange(first_free, number);
    free_pages += PageCount(number);
    idle_pages -= PageCount(number);
    numbers.erase(numbers.find(*blocks[number].key));
    blocks[number] = {};
  }

  // Adds a block with one hold, and evicts idle blocks to make room, of which there must be enough.
  // It never allocates: the caller made `node`, and Create reserved the buckets of `numbers`.
  int32_t Insert(Numbers::node_type node, int group, int32_t parent) {
    for (; free_pages < pages_per_block[group]; ++evicted_blocks) Erase(policy->Evict());
    const int32_t number = node.mapped() = first_free;
    for (int32_t i = 0; i < pages_per_block[group]; ++i) first_free = next_page[first_free];
    free_pages -= pages_per_block[group];
    const std::string& key = numbers.insert(std::move(node)).position->first;
    blocks[number] = {&key, 1, group};
    policy->Add(number, internal::WordAt<uint64_t>(internal::DigestOfBlockKey(key), 0), parent);
    return number;
  }

  absl::StatusOr<std::vector<int32_t>> NumbersOfHeld(BlockKeys keys) const try {
    std::vector<int32_t> found;
    found.reserve(keys.size());
    for (const std::string& key : keys) {
      const int32_t number = NumberOf(key);
      if (number < 0 || blocks[number].holds == 0) return NotHeld(found.size());
      found.push_back(number);
    }
    return found;
  } catch (const std::bad_alloc&) {
    return internal::NoHostMemory();
  }

  static absl::Status NotHeld(size_t index) {
    return internal::Invalid("keys: got one at index ", index, " that is not held");
  }

  absl::Status EndWrite(BlockKeys keys, BlockState outcome) {
    KVCACHE_ASSIGN_OR_RETURN(const std::vector<int32_t> written, NumbersOfHeld(keys));
    for (size_t i = 0; i < written.size(); ++i) {
      if (blocks[written[i]].state != BlockState::kPending) {
        return internal::Invalid("keys: got one at index ", i, " that is not pending");
      }
    }
    for (const int32_t number : written) blocks[number].state = outcome;
    return absl::OkStatus();
  }

  std::vector<int32_t> pages_per_block;
  std::unique_ptr<EvictionPolicy> policy;
  std::vector<Block> blocks;
  // Linked lists of pages: one for each block, and the free list that starts at `first_free`.
  std::vector<int32_t> next_page;
  Numbers numbers;
  int32_t first_free = 0;
  int64_t free_pages = 0;
  // The pages of the blocks that nothing holds.
  int64_t idle_pages = 0;
  int64_t evicted_blocks = 0;
};

OffloadIndex::OffloadIndex(std::unique_ptr<State> state) : state_(std::move(state)) {}
OffloadIndex::OffloadIndex(OffloadIndex&&) noexcept = default;
OffloadIndex& OffloadIndex::operator=(OffloadIndex&&) noexcept = default;
OffloadIndex::~OffloadIndex() = default;

absl::StatusOr<OffloadIndex> OffloadIndex::Create(const OffloadIndexOptions& options) try {
  using internal::CheckRange;
  KVCACHE_RETURN_IF_ERROR(CheckRange("num_pages", options.num_pages, 1, kMaxOffloadPages));
  if (options.pages_per_block.empty()) {
    return internal::Invalid("pages_per_block: got none, needs a count for each group");
  }
  for (const int32_t pages : options.pages_per_block) {
    KVCACHE_RETURN_IF_ERROR(CheckRange("pages_per_block", pages, 1, options.num_pages));
  }
  const auto pages = static_cast<int32_t>(options.num_pages);
  auto state = std::make_unique<State>();
  if (options.eviction) state->policy = options.eviction(pages);
  if (state->policy == nullptr) return internal::Invalid("eviction: got none, needs a policy");
  state->pages_per_block = options.pages_per_block;
  state->blocks.resize(pages);
  state->next_page.resize(pages);
  for (int32_t page = 0; page < pages; ++page) state->next_page[page] = page + 1;
  state->numbers.reserve(pages);
  state->free_pages = pages;
  return OffloadIndex(std::move(state));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

BlockState OffloadIndex::Find(std::string_view key) const {
  const int32_t number = state_->NumberOf(key);
  return number >= 0 ? state_->blocks[number].state : BlockState::kAbsent;
}

int64_t OffloadIndex::Hold(BlockKeys keys) {
  int64_t held = 0;
  for (; held < std::ssize(keys) && Find(keys[held]) == BlockState::kReady; ++held) {
    state_->Hold(state_->NumberOf(keys[held]));
  }
  return held;
}

absl::StatusOr<Reservation> OffloadIndex::Reserve(int group, BlockKeys keys,
                                                  std::string_view parent) try {
  State& state = *state_;
  KVCACHE_RETURN_IF_ERROR(
      internal::CheckRange("group", group, 0, std::ssize(state.pages_per_block) - 1));
  KVCACHE_RETURN_IF_ERROR(internal::CheckBlockKeys(keys));

  // First check and allocate, with no change. `numbers` gets the block of each key that fits, or -1
  // for a new key, whose map node waits in `arriving`.
  std::vector<int32_t> numbers;
  State::Numbers arriving;
  int64_t room = state.free_pages + state.idle_pages;
  for (const std::string& key : keys) {
    const int32_t number = state.NumberOf(key);
    if (number >= 0 && state.blocks[number].group != group) {
      return internal::Invalid("keys: got one at index ", numbers.size(), " that names a block of ",
                               "group ", state.blocks[number].group, ", needs keys of group ",
                               group);
    }
    if (number < 0 || state.blocks[number].holds == 0) room -= state.pages_per_block[group];
    if (room < 0) break;
    if (number < 0 && !arriving.emplace(key, -1).second) {
      return internal::Invalid("keys: got one again at index ", numbers.size(),
                               ", needs each once");
    }
    numbers.push_back(number);
  }
  Reservation reservation{std::ssize(numbers), {}};
  reservation.fresh.reserve(numbers.size());

  // Hold the existing blocks first, or a new block could evict a later one of its own prefix.
  for (const int32_t number : numbers) {
    if (number >= 0) state.Hold(number);
  }
  // An idle parent could be evicted to make room for its own child, so treat it as unknown.
  int32_t before = state.NumberOf(parent);
  if (before >= 0 && state.blocks[before].holds == 0) before = -1;
  for (int64_t i = 0; i < reservation.held; ++i) {
    before = numbers[i] >= 0 ? numbers[i] : state.Insert(arriving.extract(keys[i]), group, before);
    if (state.blocks[before].state != BlockState::kAbsent) continue;
    state.blocks[before].state = BlockState::kPending;
    reservation.fresh.push_back(i);
  }
  return reservation;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<std::vector<int32_t>> OffloadIndex::PagesOf(BlockKeys keys) const try {
  KVCACHE_ASSIGN_OR_RETURN(const std::vector<int32_t> numbers, state_->NumbersOfHeld(keys));
  std::vector<int32_t> pages;
  for (const int32_t number : numbers) {
    pages.push_back(number);
    for (int32_t i = 1; i < state_->PageCount(number); ++i) {
      pages.push_back(state_->next_page[pages.back()]);
    }
  }
  return pages;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status OffloadIndex::Commit(BlockKeys keys) {
  return state_->EndWrite(keys, BlockState::kReady);
}

absl::Status OffloadIndex::Abort(BlockKeys keys) {
  return state_->EndWrite(keys, BlockState::kAbsent);
}

absl::Status OffloadIndex::Release(BlockKeys keys) try {
  State& state = *state_;
  KVCACHE_ASSIGN_OR_RETURN(const std::vector<int32_t> numbers, state.NumbersOfHeld(keys));
  std::vector<int32_t> idled;
  idled.reserve(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i) {
    int64_t& holds = state.blocks[numbers[i]].holds;
    // A key that is listed more often than it is held fails the call, so restore the holds.
    if (holds == 0) {
      for (const int32_t number : std::span(numbers).first(i)) ++state.blocks[number].holds;
      return State::NotHeld(i);
    }
    if (--holds == 0) idled.push_back(numbers[i]);
  }
  std::ranges::reverse(idled);
  if (!idled.empty()) state.policy->Idle(idled);
  for (const int32_t number : idled) {
    state.idle_pages += state.PageCount(number);
    if (state.blocks[number].state == BlockState::kReady) continue;
    state.policy->Remove(number);
    state.Erase(number);
  }
  return absl::OkStatus();
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

void OffloadIndex::DropCached() {
  while (state_->idle_pages > 0) state_->Erase(state_->policy->Evict());
}

std::vector<Metric> OffloadIndex::Metrics() const {
  const State& state = *state_;
  return {{"offload_free_pages", "Host pages that hold no block.", state.free_pages},
          {"offload_cached_pages", "Host pages of blocks that may be evicted.", state.idle_pages},
          {"offload_held_pages", "Host pages of blocks that are held.",
           std::ssize(state.blocks) - state.free_pages - state.idle_pages},
          {"offload_evicted_blocks_total", "Blocks that left the host to make room.",
           state.evicted_blocks}};
}

}  // namespace kvcache
