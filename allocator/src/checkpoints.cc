// Where a sequence leaves checkpoints, and which of them it later removes.
//
// A lasting checkpoint stays until it is evicted. There are some at the prompt's end, one at the
// branch, and one at each multiple of `checkpoint_tokens`. A passing checkpoint marks how far the
// sequence has got, in case it ends there. As the sequence grows, a passing checkpoint becomes
// spare and is then removed, unless it has been reused.

#include "state.h"

namespace kvcache {
namespace internal {
namespace {

using enum EntryKind;

// The sequence's checkpoint after `blocks` blocks, or -1 if it is gone or has been reused.
int32_t UnwantedCheckpoint(const PrefixIndex& index, const Sequence& sequence, int64_t blocks) {
  const int32_t entry = index.Find(sequence.ids.keys()[blocks - 1]);
  return entry >= 0 && !index.WasReused(entry) ? entry : -1;
}

// Ages the sequence's passing checkpoints, given a new checkpoint after `blocks` blocks. The bits
// of `Sequence::passing` then count back from `blocks`.
void AgePassing(AllocatorState& state, Sequence& sequence, int64_t blocks) {
  uint32_t before = std::exchange(sequence.passing, 0);
  if (before == 0) return;
  PrefixIndex& index = state.cache.index(kCheckpoint);
  const int64_t last = sequence.last_checkpoint;
  // The last checkpoint in each run of `checkpoint_tokens` becomes lasting.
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
  // If the same prompt is sent again, its hit must stop before the last token.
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
  // A plain window keeps every row of a step until the commit, so it can leave a checkpoint at any
  // block boundary within the step.
  if (!(state.has_state || state.has_tails) || !sequence.MayPublish()) return tokens;
  const int64_t next = state.block_tokens.Floor(sequence.reserved) + 1;
  int64_t stop = internal::Divisor(state.checkpoint_blocks).Ceil(next) * state.checkpoint_blocks;
  if (sequence.branch >= next) stop = std::min<int64_t>(stop, sequence.branch);
  if (state.has_state && sequence.prompt_end >= next)
    stop = std::min(stop, std::max<int64_t>(sequence.prompt_near, next));
  return std::min(tokens, stop * block_tokens() - sequence.reserved);
}

}  // namespace kvcache
