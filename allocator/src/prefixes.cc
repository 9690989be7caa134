// Between sequences and the prefix cache: finding a prompt's prefix, and publishing blocks.

#include "kvcache/allocator/hit_rule.h"
#include "snapshots.h"

namespace kvcache {
namespace internal {
namespace {

using enum EntryKind;

template <class KeyAt>
Match MatchOf(const AllocatorState& state, const Prompt& prompt, bool with_last,
              const KeyAt& key_at) {
  const PrefixCache& cache = state.cache;
  if (!cache.Has(kBlock) && !cache.Has(kCheckpoint)) return {};
  const auto reach_in = [&](Tier deepest, int64_t blocks) {
    return ReachOf(blocks, [&](EntryKind kind, int64_t block) {
      if (!cache.Has(kind)) return false;
      const std::optional<Tier> tier = cache.Find({kind, key_at(block)});
      return !tier.has_value() || *tier > deepest;
    });
  };
  const auto [unbroken, hit] =
      reach_in(Tier::kHost, state.block_tokens.Floor(MostHitTokens(prompt, with_last)));
  const int64_t on_device = cache.has_host() ? reach_in(Tier::kDevice, hit).hit : hit;
  const int64_t size = state.block_tokens.value();
  return {hit * size, (hit - on_device) * size, (cache.Has(kBlock) ? unbroken : hit) * size};
}

// An entry of a hit, and its number in the tier that has it.
struct Held {
  EntryKind kind;
  Tier tier;
  int32_t entry;
};

// Holds the entries of a hit of that many blocks, and returns the pages that loading them takes.
Demand HoldHit(PrefixCache& cache, std::span<const PrefixKey> keys, std::vector<Held>& held) {
  Demand demand{};
  const auto hold = [&](EntryKind kind, const PrefixKey& key) {
    if (!cache.Has(kind)) return;
    const Tier tier = cache.Find({kind, key}).value_or(Tier::kDevice);
    PrefixIndex& index = cache.index(kind, tier);
    held.push_back({kind, tier, index.Find(key)});
    index.Hold(held.back().entry);
    if (tier == Tier::kHost) cache.AddDemand(index, demand);
  };
  for (const PrefixKey& key : keys) hold(kBlock, key);
  if (!keys.empty()) hold(kCheckpoint, keys.back());
  return demand;
}

// The sequence's page in one slot of an entry that ends at `end`, or -1.
PageId PageIn(const AllocatorState& state, const Sequence& sequence, const PrefixIndex::Slot& slot,
              int64_t end) {
  const Group& group = state.cache.groups[slot.group];
  if (group.is_recurrent()) return SnapshotAt(sequence, slot.group, end);
  const int64_t entry = group.TableEntryOf(slot.back, end);
  return entry < 0 ? -1 : sequence.tables[slot.group].pages[entry];
}

// As when two forks give their shared rows different ids. The index has no room for such twins.
bool EndsOnCachedPage(const AllocatorState& state, const Sequence& sequence,
                      const PrefixIndex& index, int64_t end) {
  return std::ranges::any_of(index.slots(), [&](const PrefixIndex::Slot& slot) {
    return slot.back == 1 && (*slot.pool)[PageIn(state, sequence, slot, end)].cached > 0;
  });
}

// `keys` are those of the blocks that the prompt may hit.
void CountMisses(AllocatorState& state, std::span<const PrefixKey> keys, const Match& match) {
  PrefixCache& cache = state.cache;
  cache.counters.uncheckpointed_tokens += match.shared_tokens - match.tokens;
  const int64_t unbroken =
      cache.Has(kBlock) ? state.block_tokens.Floor(match.shared_tokens) : std::ssize(keys);
  if (unbroken < std::ssize(keys)) cache.BlameEviction({kBlock, keys[unbroken]});
  for (int64_t blocks = unbroken; blocks > state.block_tokens.Floor(match.tokens); --blocks) {
    if (cache.BlameEviction({kCheckpoint, keys[blocks - 1]})) return;
  }
}

}  // namespace

int32_t AllocatorState::Offer(const Sequence& sequence, EntryKind kind, int64_t blocks) {
  PrefixIndex& index = cache.index(kind);
  const std::span<const PrefixKey> keys = sequence.ids.keys();
  const int64_t end = blocks * block_tokens.value();
  const bool twin = EndsOnCachedPage(*this, sequence, index, end);
  const auto pages = [&](size_t place) {
    const PrefixIndex::Slot& slot = index.slots()[place];
    const PageId page = PageIn(*this, sequence, slot, end);
    slot.pool->Use(page);
    return page;
  };
  if (const int32_t entry = index.Find(keys[blocks - 1]); entry >= 0) {
    index.Hold(entry);
    // The sequence keeps its own pages, so the idle copy is the one to give up.
    if (index.HoldsOf(entry) == 1 && !twin) index.Replace(entry, pages);
    return entry;
  }
  if (twin) return -1;
  const bool chained = kind == kBlock && blocks > 1;
  return cache.Insert({kind, keys[blocks - 1]}, chained ? sequence.blocks[blocks - 2] : -1,
                      chained ? &keys[blocks - 2] : nullptr, pages);
}

absl::StatusOr<SequenceId> AllocatorState::Start(const Prompt& prompt, bool pin) {
  KVCACHE_RETURN_IF_ERROR(CheckPrompt(prompt));
  Sequence sequence{.tables = std::vector<Table>(cache.groups.size()),
                    .ids = KeyChain(prompt, block_tokens.value())};
  const std::span<const PrefixKey> keys = sequence.ids.keys();
  const Match match = MatchOf(*this, prompt, pin, [&](int64_t i) { return keys[i]; });
  std::vector<Held> held;
  held.reserve(block_tokens.Floor(match.tokens) + 1);
  sequence.blocks.reserve(keys.size());
  for (const int group : row_groups)
    sequence.tables[group].pages.reserve(cache.groups[group].PagesFor(match.tokens));
  for (const int group : state_groups) sequence.tables[group].pages.reserve(1);
  if (has_state) sequence.snapshots.reserve(1);
  PrepareToAdopt();

  cache.BeginTransfers();
  int64_t length = match.tokens;
  Demand demand = HoldHit(cache, keys.first(block_tokens.Floor(length)), held);
  if (!cache.HasRoom(demand, Tier::kDevice)) {
    for (; !held.empty(); held.pop_back()) {
      cache.index(held.back().kind, held.back().tier).Unhold(held.back().entry);
    }
    length -= match.host_tokens;
    demand = HoldHit(cache, keys.first(block_tokens.Floor(length)), held);
  }
  cache.MakeRoom(demand, Tier::kDevice);

  if (has_state && length > 0) {
    sequence.snapshots.push_back(static_cast<int32_t>(length));
    for (const int group : state_groups) sequence.tables[group].pages.push_back(-1);
  }
  for (const int index : row_groups) {
    const Group& group = cache.groups[index];
    Table& table = sequence.tables[index];
    table.pages.resize(group.PagesFor(length), -1);
    table.valid_from = static_cast<int32_t>(group.FirstNeeded(length));
    table.first = static_cast<int32_t>(group.page_tokens.Floor(table.valid_from));
  }
  for (auto [kind, tier, entry] : held) {
    const int64_t block = std::ssize(sequence.blocks);
    const bool chained = kind == kBlock && block > 0;
    if (tier == Tier::kHost) {
      entry = cache.Load(kind, entry, chained ? sequence.blocks.back() : -1,
                         chained ? &keys[block - 1] : nullptr);
    }
    if (kind == kBlock) {
      sequence.blocks.push_back(entry);
    } else {
      sequence.checkpoint = entry;
    }
    Attach(sequence, kind, entry, kind == kBlock ? (block + 1) * block_tokens.value() : length);
  }
  sequence.blocks.resize(block_tokens.Floor(length), -1);
  sequence.committed = sequence.reserved = static_cast<int32_t>(length);
  PlanCheckpoints(sequence, std::ssize(prompt.tokens), match.shared_tokens);
  if (!pin) {
    CountMisses(*this, keys.first(block_tokens.Floor(MostHitTokens(prompt))), match);
    cache.counters.prompt_tokens += std::ssize(prompt.tokens);
    cache.counters.hit_tokens += length;
    cache.counters.host_hit_tokens += length == match.tokens ? match.host_tokens : 0;
  }
  return Adopt(std::move(sequence));
}

void AllocatorState::Attach(Sequence& sequence, EntryKind kind, int32_t entry, int64_t end) {
  const PrefixIndex& index = cache.index(kind);
  for (size_t place = 0; place < index.slots().size(); ++place) {
    const PrefixIndex::Slot& slot = index.slots()[place];
    const Group& group = cache.groups[slot.group];
    const int64_t at = group.is_recurrent() ? 0 : group.TableEntryOf(slot.back, end);
    if (at < 0) continue;
    const PageId page = sequence.tables[slot.group].pages[at] = index.PagesOf(entry)[place];
    slot.pool->Use(page);
    sequence.loads = std::max(sequence.loads, (*slot.pool)[page].ticket);
  }
}

void AllocatorState::Publish(Sequence& sequence) {
  const int64_t ready =
      std::min(block_tokens.Floor(sequence.committed), std::ssize(sequence.ids.keys()));
  if (sequence.outdated) return sequence.blocks.resize(ready, -1);
  for (int64_t blocks = std::ssize(sequence.blocks) + 1; blocks <= ready; ++blocks) {
    sequence.blocks.push_back(cache.Has(kBlock) ? Offer(sequence, kBlock, blocks) : -1);
    if (cache.Has(kCheckpoint)) OfferCheckpoint(sequence, blocks, ready);
  }
}

absl::Status AllocatorState::Append(SequenceId id, int64_t position, std::span<const Token> tokens,
                                    std::span<const Media> media) {
  return CatchNoMemory([&]() -> absl::Status {
    KVCACHE_RETURN_IF_ERROR(Check(id));
    Sequence& sequence = (*this)[id];
    if (position != sequence.ids.length()) {
      return Invalid("position: got ", position, ", needs ", sequence.ids.length(),
                     ", where the sequence's ids end");
    }
    KVCACHE_RETURN_IF_ERROR(CheckTokens(position, tokens, media));
    MakeCapacity(sequence.blocks, block_tokens.Floor(position + std::ssize(tokens)));
    sequence.ids.Append(tokens, media);
    if (!sequence.suspended) Publish(sequence);
    if (const auto keys = sequence.ids.keys(); keys.size() > sequence.blocks.size()) {
      cache.index(EntryKind::kBlock).Prefetch(keys[sequence.blocks.size()]);
    }
    return absl::OkStatus();
  });
}

void AllocatorState::UnholdCheckpoint(Sequence& sequence) {
  if (sequence.checkpoint >= 0)
    cache.index(kCheckpoint).Unhold(std::exchange(sequence.checkpoint, -1));
}

}  // namespace internal

using internal::CatchNoMemory;

absl::StatusOr<SequenceId> PageAllocator::AddSequence(const Prompt& prompt) {
  return CatchNoMemory([&] { return state_->Start(prompt, false); });
}

absl::StatusOr<SequenceId> PageAllocator::Pin(const Prompt& prompt) {
  return CatchNoMemory([&] { return state_->Start(prompt, true); });
}

absl::Status PageAllocator::AppendTokens(SequenceId id, int64_t position,
                                         std::span<const Token> tokens,
                                         std::span<const Media> media) {
  if (tokens.size() == 1 && media.empty() && state_->IsValid(id)) {
    internal::KeyChain& ids = (*state_)[id].ids;
    if (position == ids.length() && ids.TryAppend(tokens[0])) return absl::OkStatus();
  }
  return state_->Append(id, position, tokens, media);
}

absl::StatusOr<Match> PageAllocator::Lookup(const Prompt& prompt) const {
  return CatchNoMemory([&]() -> absl::StatusOr<Match> {
    KVCACHE_RETURN_IF_ERROR(internal::CheckPrompt(prompt));
    // Hashing stops at the first miss.
    std::vector<PrefixKey> chain{internal::NamespaceKey(prompt)};
    return internal::MatchOf(*state_, prompt, false, [&](int64_t block) {
      while (std::ssize(chain) <= block + 1) {
        chain.push_back(internal::BlockKey(chain.back(), prompt.tokens, prompt.media,
                                           std::ssize(chain) - 1, block_tokens()));
      }
      return chain[block + 1];
    });
  });
}

absl::StatusOr<std::vector<PrefixKey>> PageAllocator::KeysOf(const Prompt& prompt) const {
  return CatchNoMemory([&]() -> absl::StatusOr<std::vector<PrefixKey>> {
    KVCACHE_RETURN_IF_ERROR(internal::CheckPrompt(prompt));
    const internal::KeyChain chain(prompt, block_tokens());
    return std::vector<PrefixKey>(chain.keys().begin(), chain.keys().end());
  });
}

absl::StatusOr<std::span<const PrefixKey>> PageAllocator::PublishedKeys(SequenceId id) const {
  KVCACHE_RETURN_IF_ERROR(state_->Check(id));
  const internal::Sequence& sequence = (*state_)[id];
  return sequence.ids.keys().first(sequence.outdated ? 0 : sequence.blocks.size());
}

std::optional<Tier> PageAllocator::Find(const Entry& entry) const {
  return entry.kind <= EntryKind::kCheckpoint ? state_->cache.Find(entry) : std::nullopt;
}

void PageAllocator::DropCached() { state_->cache.DropIdle(); }

void PageAllocator::Invalidate() {
  // Tables have references of their own, so a sequence keeps its pages when it gives up its
  // entries. Released sequences count too: their open steps would still publish.
  for (internal::Sequence& sequence : state_->sequences) {
    state_->UnholdCheckpoint(sequence);
    state_->cache.index(EntryKind::kBlock).Unhold(sequence.blocks);
    std::ranges::fill(sequence.blocks, -1);
    if (sequence.reserved > 0) sequence.outdated = true;
  }
  state_->cache.DropIdle();
  ++state_->cache.counters.invalidations;
}

absl::StatusOr<std::vector<PrefixEvent>> PageAllocator::TakeEvents() {
  return CatchNoMemory(
      [&]() -> absl::StatusOr<std::vector<PrefixEvent>> { return state_->cache.events.Take(); });
}

}  // namespace kvcache
