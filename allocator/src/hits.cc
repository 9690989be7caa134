// Prefix hits: finding a prompt's cached prefix, and starting a sequence on it.

#include "kvcache/allocator/hit_rule.h"
#include "state.h"

namespace kvcache {
namespace internal {
namespace {

using enum EntryKind;
using Kind = Sequence::Kind;
using KeyAt = absl::FunctionRef<PrefixKey(int64_t block)>;

// The longest hit within a prompt's first `most` blocks. It leaves `pending_tokens` at 0.
template <class Keys>
Match MatchOf(const AllocatorState& state, int64_t most, const Keys& key_at) {
  const PrefixCache& cache = state.cache;
  if (!cache.Has(kBlock) && !cache.Has(kCheckpoint)) return {};
  const auto reach_in = [&](Tier deepest, int64_t blocks) {
    return ReachOf(blocks, [&](EntryKind kind, int64_t block) {
      if (!cache.Has(kind)) return false;
      const std::optional<Tier> tier = cache.Find({kind, key_at(block)});
      return !tier.has_value() || *tier > deepest;
    });
  };
  const auto [unbroken, hit] = reach_in(Tier::kHost, most);
  const int64_t on_device = cache.has_host() ? reach_in(Tier::kDevice, hit).hit : hit;
  const int64_t size = state.block_tokens.value();
  return {hit * size, (hit - on_device) * size, (cache.Has(kBlock) ? unbroken : hit) * size};
}

// A prompt's leader is the live sequence that will publish the most of that prompt beyond its hit.
// `blocks` is how far the hit will then reach.
struct Leader {
  Sequence* sequence = nullptr;
  int64_t blocks = 0;
};

// Finds the leader of a prompt that hits `hit` blocks and may hit `most`. A sequence that has not
// started can lead only if it came before `arrival`, so that no two wait for each other.
Leader LeaderOf(AllocatorState& state, int64_t hit, int64_t most, uint64_t arrival, KeyAt key_at) {
  Leader leader{.blocks = hit};
  if (!state.cache.Has(kBlock) && !state.cache.Has(kCheckpoint)) return leader;
  for (Sequence& other : state.sequences) {
    const std::span<const PrefixKey> keys = other.ids.keys();
    const int64_t end = std::min({most, int64_t{other.prompt_end}, std::ssize(keys)});
    if (end <= std::max(leader.blocks, std::ssize(other.blocks)) || !other.IsLive() ||
        other.suspended || other.outdated || other.kind == Kind::kPinned ||
        (!other.HasStarted() && other.arrival >= arrival)) {
      continue;
    }
    int64_t common = leader.blocks;
    while (common < end && keys[common] == key_at(common)) ++common;
    if (common > std::max(leader.blocks, std::ssize(other.blocks))) leader = {&other, common};
  }
  return leader;
}

// Returns how many tokens a sequence would gain by waiting for its leader. It also asks the leader
// for a checkpoint where the two prompts diverge, unless the leader's `branch` is still ahead.
int64_t Follow(AllocatorState& state, const Sequence& sequence) {
  const int64_t hit = state.block_tokens.Floor(sequence.hit);
  const auto [leader, blocks] = LeaderOf(state, hit, sequence.ids.hit_blocks(), sequence.arrival,
                                         [&](int64_t block) { return sequence.ids.keys()[block]; });
  if (leader != nullptr && leader->branch <= std::ssize(leader->blocks))
    leader->branch = static_cast<int32_t>(blocks);
  return (blocks - hit) * state.block_tokens.value();
}

// One held entry of a hit. `entry` is its number in the index of that kind and tier.
struct Held {
  EntryKind kind;
  Tier tier;
  int32_t entry;
};

// Holds the block of each key and the checkpoint of the last, and lists them in `held`. Returns the
// device pages needed to load those that are in the host tier.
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

// Updates the metrics that say why a hit was short. `keys` are those of the blocks that the prompt
// was allowed to hit.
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

void CountHit(Counters& counters, Kind kind, int64_t prompt, int64_t hit, int64_t from_host) {
  if (kind == Kind::kPreempted) {
    counters.preempted_prompt_tokens += prompt;
    counters.preempted_hit_tokens += hit;
  } else if (kind == Kind::kRequest) {
    counters.prompt_tokens += prompt;
    counters.hit_tokens += hit;
    counters.host_hit_tokens += std::min(from_host, hit);
  }
}

// Attaches a hit to a sequence that has no pages. The constructor allocates all the memory that
// Take needs: it may throw, and changes nothing in the cache.
class HitTaker {
 public:
  HitTaker(AllocatorState& state, Sequence& sequence, const KeyChain& ids, const Match& match)
      : state_(state), cache_(state.cache), sequence_(sequence), ids_(ids), match_(match) {
    held_.reserve(state.block_tokens.Floor(match.tokens) + 1);
    sequence.tables.resize(cache_.groups.size());
    sequence.blocks.reserve(ids.keys().size());
    for (const int group : state.row_groups)
      sequence.tables[group].pages.reserve(cache_.groups[group].PagesFor(match.tokens));
    for (const int group : state.state_groups) sequence.tables[group].pages.reserve(1);
    if (state.has_state) sequence.snapshots.reserve(1);
  }

  // Holds the hit's entries, loads those in the host tier, fills the tables and returns the hit. It
  // cannot fail. If the device has no room for the loads, it falls back to the hit without the host
  // tier, and takes nothing at all if that is `beyond` tokens or fewer.
  Match Take(int64_t beyond) {
    Demand demand = Hold();
    if (!cache_.HasRoom(demand, Tier::kDevice)) {
      for (; !held_.empty(); held_.pop_back())
        cache_.index(held_.back().kind, held_.back().tier).Unhold(held_.back().entry);
      match_.tokens -= std::exchange(match_.host_tokens, 0);
      if (match_.tokens <= beyond) return match_;
      demand = Hold();
    }
    cache_.MakeRoom(demand, Tier::kDevice);
    ShapeTables();
    AttachAll();
    sequence_.committed = sequence_.reserved = sequence_.hit = static_cast<int32_t>(match_.tokens);
    return match_;
  }

 private:
  int64_t blocks() const { return state_.block_tokens.Floor(match_.tokens); }
  Demand Hold() { return HoldHit(cache_, ids_.keys().first(blocks()), held_); }

  // Sizes the sequence's tables for the hit, with -1 in every element.
  void ShapeTables() {
    if (state_.has_state && match_.tokens > 0) {
      sequence_.snapshots.push_back(static_cast<int32_t>(match_.tokens));
      for (const int group : state_.state_groups) sequence_.tables[group].pages.push_back(-1);
    }
    for (const int index : state_.row_groups) {
      const Group& group = cache_.groups[index];
      Table& table = sequence_.tables[index];
      table.pages.resize(group.PagesFor(match_.tokens), -1);
      table.valid_from = static_cast<int32_t>(group.FirstNeeded(match_.tokens));
      table.first = static_cast<int32_t>(group.page_tokens.Floor(table.valid_from));
    }
  }

  // Fills the tables with the held entries' pages, and passes the holds to the sequence.
  void AttachAll() {
    for (auto [kind, tier, entry] : held_) {
      const EntryUser user{ids_, kind == kBlock ? std::ssize(sequence_.blocks) : blocks() - 1};
      if (tier == Tier::kHost) {
        const bool chained = kind == kBlock && user.block > 0;
        entry = cache_.Load(kind, entry, chained ? sequence_.blocks.back() : -1, user);
      } else {
        cache_.Claim(kind, entry, user);
      }
      if (kind == kBlock) {
        sequence_.blocks.push_back(entry);
      } else {
        sequence_.checkpoint = entry;
      }
      state_.Attach(sequence_, kind, entry, (user.block + 1) * state_.block_tokens.value());
    }
    sequence_.blocks.resize(blocks(), -1);
  }

  AllocatorState& state_;
  PrefixCache& cache_;
  Sequence& sequence_;
  const KeyChain& ids_;
  Match match_;
  std::vector<Held> held_;
};

Match MatchOf(const AllocatorState& state, const KeyChain& ids) {
  return MatchOf(state, ids.hit_blocks(), [&](int64_t block) { return ids.keys()[block]; });
}

// AddSequence and Pin.
absl::StatusOr<SequenceId> Start(AllocatorState& state, const Prompt& prompt, Kind kind) {
  KVCACHE_RETURN_IF_ERROR(CheckPrompt(prompt));
  const int64_t most = state.block_tokens.Floor(MostHitTokens(prompt, kind == Kind::kPinned));
  Sequence sequence{.ids = KeyChain(prompt, state.block_tokens.value(), most), .kind = kind};
  const Match match = MatchOf(state, sequence.ids);
  HitTaker taker(state, sequence, sequence.ids, match);
  state.cache.Prepare(sequence.ids.terms());
  state.PrepareToAdopt();

  // Nothing below can fail.
  state.cache.BeginTransfers();
  const Match taken = taker.Take(-1);
  state.PlanCheckpoints(sequence, std::ssize(prompt.tokens), match.shared_tokens);
  if (kind == Kind::kRequest) CountMisses(state, sequence.ids.keys().first(most), match);
  CountHit(state.cache.counters, kind, std::ssize(prompt.tokens), taken.tokens, taken.host_tokens);
  const SequenceId id = state.Adopt(std::move(sequence));
  // Ask the leader for its checkpoint at once: its very next chunk may have to end there.
  if (state.cache.Has(kCheckpoint) && kind != Kind::kPinned) Follow(state, state[id]);
  return id;
}

absl::StatusOr<Match> CatchUp(AllocatorState& state, SequenceId id) {
  KVCACHE_RETURN_IF_ERROR(state.CheckOnDevice(id));
  Sequence& sequence = state[id];
  const int64_t before = sequence.committed;
  const bool waits = !sequence.HasStarted() && sequence.open_steps == 0 && !sequence.outdated;
  Match match = waits ? MatchOf(state, sequence.ids) : Match{};
  Sequence longer;
  std::optional<HitTaker> taker;
  if (match.tokens > before) taker.emplace(state, longer, sequence.ids, match);

  // Nothing below can fail.
  state.cache.BeginTransfers();
  if (taker.has_value()) match = taker->Take(before);
  if (match.tokens > before) {
    // `longer` already holds the blocks that both hits share, so dropping the old hit idles none.
    state.UnholdCheckpoint(sequence);
    state.Shorten(sequence, 0);
    sequence.tables = std::move(longer.tables);
    sequence.blocks = std::move(longer.blocks);
    sequence.snapshots = std::move(longer.snapshots);
    sequence.checkpoint = longer.checkpoint;
    sequence.loads = longer.loads;
    sequence.committed = sequence.reserved = sequence.hit = longer.hit;
    CountHit(state.cache.counters, sequence.kind, 0, match.tokens - before, match.host_tokens);
  } else {
    match = {before, 0, std::max(before, match.shared_tokens)};
  }
  if (!waits) return match;
  sequence.branch = std::max(sequence.branch,
                             static_cast<int32_t>(state.block_tokens.Floor(match.shared_tokens)));
  match.pending_tokens = Follow(state, sequence);
  return match;
}

}  // namespace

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

}  // namespace internal

using internal::CatchNoMemory;
using Kind = internal::Sequence::Kind;

absl::StatusOr<SequenceId> PageAllocator::AddSequence(const Prompt& prompt) {
  const Kind kind = prompt.preempted ? Kind::kPreempted : Kind::kRequest;
  return CatchNoMemory([&] { return internal::Start(*state_, prompt, kind); });
}

absl::StatusOr<SequenceId> PageAllocator::Pin(const Prompt& prompt) {
  return CatchNoMemory([&] { return internal::Start(*state_, prompt, Kind::kPinned); });
}

absl::StatusOr<Match> PageAllocator::CatchUp(SequenceId sequence) {
  return CatchNoMemory([&] { return internal::CatchUp(*state_, sequence); });
}

absl::StatusOr<Match> PageAllocator::Lookup(const Prompt& prompt) const {
  return CatchNoMemory([&]() -> absl::StatusOr<Match> {
    KVCACHE_RETURN_IF_ERROR(internal::CheckPrompt(prompt));
    // Keys are computed on demand, so that hashing stops at the first miss.
    std::vector<PrefixKey> chain{internal::NamespaceKey(prompt)};
    const auto key_at = [&](int64_t block) {
      while (std::ssize(chain) <= block + 1) {
        chain.push_back(internal::BlockKey(chain.back(), prompt.tokens, prompt.media,
                                           std::ssize(chain) - 1, block_tokens()));
      }
      return chain[block + 1];
    };
    const int64_t most = state_->block_tokens.Floor(internal::MostHitTokens(prompt));
    Match match = internal::MatchOf(*state_, most, key_at);
    const int64_t hit = state_->block_tokens.Floor(match.tokens);
    match.pending_tokens =
        (internal::LeaderOf(*state_, hit, most, UINT64_MAX, key_at).blocks - hit) * block_tokens();
    return match;
  });
}

std::optional<Tier> PageAllocator::Find(const Entry& entry) const {
  return entry.kind <= EntryKind::kCheckpoint ? state_->cache.Find(entry) : std::nullopt;
}

}  // namespace kvcache
