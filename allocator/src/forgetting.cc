// The calls that remove cached prefixes: all of them, one owner's, or those whose lifetime is over.

#include <cmath>

#include "state.h"

namespace kvcache {
namespace {

using internal::AllocatorState;
using internal::Invalid;
using internal::Owner;

// Below the magnitude at which a double can no longer hold whole milliseconds.
constexpr double kMaxClockSeconds = 1e12;

// Drops every hold of the sequences whose owner matches, and stops those with rows from publishing.
// They keep their pages, because tables have live references of their own. Released sequences are
// included, since their open steps would still publish.
void Outdate(AllocatorState& state, absl::FunctionRef<bool(Owner)> matches) {
  for (internal::Sequence& sequence : state.sequences) {
    if (!matches(sequence.ids.terms().owner)) continue;
    state.UnholdCheckpoint(sequence);
    state.cache.index(EntryKind::kBlock).Unhold(sequence.blocks);
    std::ranges::fill(sequence.blocks, -1);
    if (sequence.reserved > 0) sequence.outdated = true;
  }
}

}  // namespace

void PageAllocator::DropCached() { state_->cache.DropIdle(); }

void PageAllocator::Invalidate() {
  Outdate(*state_, [](Owner) { return true; });
  state_->cache.DropIdle();
  ++state_->cache.counters.invalidations;
}

absl::Status PageAllocator::DropPrefixes(const PrefixOwner& owner) {
  if (!owner.salt.has_value() && !owner.adapter.has_value())
    return Invalid("salt, adapter: got neither, needs one or both");
  const Owner wanted{internal::OwnerHash(owner.salt.value_or("")),
                     internal::OwnerHash(owner.adapter.value_or(""))};
  const auto matches = [&](Owner other) {
    return (!owner.salt.has_value() || other.salt == wanted.salt) &&
           (!owner.adapter.has_value() || other.adapter == wanted.adapter);
  };
  Outdate(*state_, matches);
  state_->cache.DropIdle(matches);
  return absl::OkStatus();
}

absl::Status PageAllocator::SetTime(double seconds) {
  if (std::isnan(seconds) || std::abs(seconds) > kMaxClockSeconds)
    return Invalid("seconds: got ", seconds, ", needs at most ", kMaxClockSeconds, " either way");
  const AllocatorState::Clock clock =
      state_->clock.value_or(AllocatorState::Clock{seconds, seconds});
  if (seconds < clock.latest) {
    return Invalid("seconds: got a time ", clock.latest - seconds,
                   " before the last, needs a clock that never goes back");
  }
  state_->clock = {clock.origin, seconds};
  state_->cache.SetTime(std::llround((seconds - clock.origin) * 1000));
  return absl::OkStatus();
}

}  // namespace kvcache
