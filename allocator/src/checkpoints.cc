// Where a sequence leaves checkpoints, and which of them later ones replace.

#include "state.h"

namespace kvcache {
namespace internal {
namespace {

using enum EntryKind;

// The sequence's own checkpoint after that many blocks, unless it is gone or another has wanted it.
int32_t UnwantedCheckpoint(const PrefixIndex& index, const Sequence& sequence, int64_t blocks) {
  const int32_t entry = index.Find(sequence.ids.keys()[blocks - 1]);
  return entry >= 0 && !index.WasReused(entry) ? entry : -1;
}

// The sequence has a new checkpoint after `blocks`. Passing ones become spare, and then go.
void AgePassing(AllocatorState& state, Sequence& sequence, int64_t blocks) {
  uint32_t before = std::exchange(sequence.passing, 0);
  if (before == 0) return;
  PrefixIndex& index = state.cache.index(kCheckpoint);
  const int64_t last = sequence.last_checkpoint;
  // The last of each run of `checkpoint_tokens` stays.
  if ((last - 1) / state.checkpoint_blocks != (blocks - 1) / state.checkpoint_blocks) before &= ~1U;
  for (; before != 0; before &= before - 1) {
    const int64_t at = last - std::countr_zero(before);
    const int32_t entry = UnwantedCheckpoint(index, sequence, at);
    if (entry < 0) continue;
    if (blocks - at >= state.end_checkpoints) {
      state.cache.Forget({kCheckpoint, index.KeyOf(entry)}, Tier::kDevice);
      continue;
    }
    if (blocks - at >= kMainCheckpoints) index.MakeSpare(entry);
    sequence.passing |= 1U << (blocks - at);
  }
}

}  // namespace

void AllocatorState::PlanCheckpoints(Sequence& sequence, int64_t prompt_tokens,
                                     int64_t shared_tokens) const {
  sequence.prompt_end = static_cast<int32_t>(block_tokens.Floor(prompt_tokens));
  // Sent again, the prompt must leave its last token to run.
  const int64_t resent = block_tokens.Floor(std::max<int64_t>(prompt_tokens - 1, 0));
  sequence.prompt_near = static_cast<int32_t>(resent + 1 - end_checkpoints);
  sequence.branch = static_cast<int32_t>(block_tokens.Floor(shared_tokens));
}

void AllocatorState::OfferCheckpoint(Sequence& sequence, int64_t blocks, int64_t ready) {
  const bool waypoint = blocks == sequence.branch || blocks % checkpoint_blocks == 0;
  const bool in_prompt = blocks <= sequence.prompt_end;
  const bool lasting = waypoint || (in_prompt && blocks >= sequence.prompt_near);
  const bool passing = in_prompt ? blocks == ready : blocks > ready - end_checkpoints;
  if (!(lasting || passing) || !Retains(sequence, blocks * block_tokens.value())) return;
  PrefixIndex& index = cache.index(kCheckpoint);
  const int32_t entry = Offer(sequence, kCheckpoint, blocks);
  if (entry >= 0 && lasting && !waypoint &&
      blocks < sequence.prompt_near + end_checkpoints - kMainCheckpoints) {
    index.MakeSpare(entry);
  }
  index.Unhold(entry);
  AgePassing(*this, sequence, blocks);
  if (!lasting) sequence.passing |= 1;
  sequence.last_checkpoint = static_cast<int32_t>(blocks);
}

bool IsSpare(const PageAllocator& allocator, const Entry& entry) {
  const PrefixIndex& index = allocator.state_->cache.index(entry.kind);
  const int32_t found = index.Find(entry.key);
  return found >= 0 && index.IsSpare(found);
}

}  // namespace internal

absl::StatusOr<int64_t> PageAllocator::NextChunk(SequenceId id, int64_t tokens) const {
  const internal::AllocatorState& state = *state_;
  KVCACHE_RETURN_IF_ERROR(state.Check(id));
  KVCACHE_RETURN_IF_ERROR(internal::CheckRange("tokens", tokens, 0, kMaxLength));
  const internal::Sequence& sequence = (*state_)[id];
  // Plain windows keep every row of a step, so a checkpoint can end anywhere in it.
  if (!(state.has_state || state.has_tails) || !sequence.MayPublish()) return tokens;
  const int64_t next = state.block_tokens.Floor(sequence.reserved) + 1;
  int64_t stop = internal::Divisor(state.checkpoint_blocks).Ceil(next) * state.checkpoint_blocks;
  if (sequence.branch >= next) stop = std::min<int64_t>(stop, sequence.branch);
  if (state.has_state && sequence.prompt_end >= next)
    stop = std::min(stop, std::max<int64_t>(sequence.prompt_near, next));
  return std::min(tokens, stop * block_tokens() - sequence.reserved);
}

}  // namespace kvcache
