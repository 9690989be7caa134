// Publishing: recording a sequence's token ids, and turning its committed pages into cache entries.

#include "snapshots.h"

namespace kvcache {
namespace internal {
namespace {

using enum EntryKind;

// The sequence's page for one slot of an entry that ends at position `end`, or -1.
PageId PageIn(const AllocatorState& state, const Sequence& sequence, const PrefixIndex::Slot& slot,
              int64_t end) {
  const Group& group = state.cache.groups[slot.group];
  if (group.is_recurrent()) return SnapshotAt(sequence, slot.group, end);
  const int64_t entry = group.TableEntryOf(slot.back, end);
  return entry < 0 ? -1 : sequence.tables[slot.group].pages[entry];
}

// Whether the entry's last page in some group already belongs to an entry, as when two forks give
// their shared rows different token ids. PrefixIndex's capacity relies on last pages being unique,
// so such an entry must not be inserted.
bool EndsOnCachedPage(const AllocatorState& state, const Sequence& sequence,
                      const PrefixIndex& index, int64_t end) {
  return std::ranges::any_of(index.slots(), [&](const PrefixIndex::Slot& slot) {
    return slot.back == 1 && (*slot.pool)[PageIn(state, sequence, slot, end)].cached > 0;
  });
}

absl::Status CheckAppend(AllocatorState& state, SequenceId id, int64_t position,
                         std::span<const Token> tokens, std::span<const Media> media) {
  KVCACHE_RETURN_IF_ERROR(state.Check(id));
  if (position != state[id].ids.length()) {
    return Invalid("position: got ", position, ", needs ", state[id].ids.length(),
                   ", where the sequence's ids end");
  }
  return CheckTokens(position, tokens, media);
}

// Reserves memory, so that appending `count` ids with no media and publishing them cannot throw.
void PrepareToAppend(const AllocatorState& state, Sequence& sequence, int64_t count) {
  MakeCapacity(sequence.blocks, state.block_tokens.Floor(sequence.ids.length() + count));
  sequence.ids.Reserve(count);
}

// Appends ids after PrepareToAppend, and publishes the committed blocks that they complete.
void AppendPrepared(AllocatorState& state, Sequence& sequence, std::span<const Token> tokens,
                    std::span<const Media> media) {
  sequence.ids.Append(tokens, media);
  if (!sequence.suspended) state.Publish(sequence);
  if (const auto keys = sequence.ids.keys(); keys.size() > sequence.blocks.size()) {
    state.cache.index(kBlock).Prefetch(keys[sequence.blocks.size()]);
  }
}

// AppendBatch. The first loop checks and reserves for every sequence, so the second cannot fail.
absl::Status AppendAll(AllocatorState& state, std::span<const SequenceId> ids,
                       std::span<const int64_t> positions, std::span<const Token> tokens) {
  if (positions.size() != ids.size()) {
    return Invalid("positions: got ", positions.size(), ", needs one for each of ", ids.size(),
                   " sequences");
  }
  const size_t width = tokens.size() / std::max<size_t>(ids.size(), 1);
  if (width * ids.size() != tokens.size()) {
    return Invalid("tokens: got ", tokens.size(), ", needs the same number for each of ",
                   ids.size(), " sequences");
  }
  const auto share = [&](size_t i) {
    const std::span<const Token> all = tokens.subspan(i * width, width);
    return std::span(all.begin(), std::ranges::find_if(all, [](Token id) { return id < 0; }));
  };
  ++state.batches;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (width != 1 || !state.IsValid(ids[i]) || positions[i] != state[ids[i]].ids.length() ||
        !state[ids[i]].ids.HasPlainRoom()) {
      KVCACHE_RETURN_IF_ERROR(CheckAppend(state, ids[i], positions[i], share(i), {}));
      PrepareToAppend(state, state[ids[i]], std::ssize(share(i)));
    }
    if (std::exchange(state[ids[i]].last_batch, state.batches) == state.batches) {
      return Invalid("sequences: got ", static_cast<uint64_t>(ids[i]), " twice, needs each once");
    }
  }
  for (size_t i = 0; i < ids.size(); ++i) {
    Sequence& sequence = state[ids[i]];
    if (width != 1 || tokens[i] < 0 || !sequence.ids.TryAppend(tokens[i]))
      AppendPrepared(state, sequence, share(i), {});
  }
  return absl::OkStatus();
}

}  // namespace

int32_t AllocatorState::Offer(const Sequence& sequence, EntryKind kind, int64_t blocks) {
  PrefixIndex& index = cache.index(kind);
  const std::span<const PrefixKey> keys = sequence.ids.keys();
  const int64_t end = blocks * block_tokens.value();
  const bool twin = EndsOnCachedPage(*this, sequence, index, end);
  const EntryUser user{sequence.ids, blocks - 1};
  const auto pages = [&](size_t place) {
    const PrefixIndex::Slot& slot = index.slots()[place];
    const PageId page = PageIn(*this, sequence, slot, end);
    slot.pool->Use(page);
    return page;
  };
  if (const int32_t entry = index.Find(keys[blocks - 1]); entry >= 0) {
    index.Hold(entry);
    cache.Claim(kind, entry, user);
    // The entry was idle, and the sequence has computed the same rows in pages that it must keep.
    // Point the entry at those pages, which frees the duplicates.
    if (index.HoldsOf(entry) == 1 && !twin) index.Replace(entry, pages);
    return entry;
  }
  if (twin) return -1;
  const bool chained = kind == kBlock && blocks > 1;
  return cache.Insert({kind, keys[blocks - 1]}, chained ? sequence.blocks[blocks - 2] : -1, &user,
                      pages);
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
    KVCACHE_RETURN_IF_ERROR(CheckAppend(*this, id, position, tokens, media));
    PrepareToAppend(*this, (*this)[id], std::ssize(tokens));
    AppendPrepared(*this, (*this)[id], tokens, media);
    return absl::OkStatus();
  });
}

void AllocatorState::UnholdCheckpoint(Sequence& sequence) {
  if (sequence.checkpoint >= 0)
    cache.index(kCheckpoint).Unhold(std::exchange(sequence.checkpoint, -1));
}

}  // namespace internal

using internal::CatchNoMemory;

// Flattened, because TryAppend and push_back might otherwise not be inlined, and each such call
// adds a twentieth to a step's time.
[[gnu::flatten]] absl::Status PageAllocator::AppendTokens(SequenceId id, int64_t position,
                                                          std::span<const Token> tokens,
                                                          std::span<const Media> media) {
  if (tokens.size() == 1 && media.empty() && state_->IsValid(id)) {
    internal::KeyChain& ids = (*state_)[id].ids;
    if (position == ids.length() && ids.TryAppend(tokens[0])) return absl::OkStatus();
  }
  return state_->Append(id, position, tokens, media);
}

absl::Status PageAllocator::AppendBatch(std::span<const SequenceId> sequences,
                                        std::span<const int64_t> positions,
                                        std::span<const Token> tokens) {
  return CatchNoMemory([&] { return internal::AppendAll(*state_, sequences, positions, tokens); });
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

absl::StatusOr<std::vector<PrefixEvent>> PageAllocator::TakeEvents() {
  return CatchNoMemory(
      [&]() -> absl::StatusOr<std::vector<PrefixEvent>> { return state_->cache.events.Take(); });
}

}  // namespace kvcache
