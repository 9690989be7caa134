#pragma once

// The recurrent groups' part of a step. A sequence has snapshots of its state at a few lengths: the
// latest, those that drafts may return to, and one that waits to become a checkpoint. Its table in
// each recurrent group has a page for each, in the order of `Sequence::snapshots`.

#include "state.h"

namespace kvcache::internal {

// The page of the snapshot at that length, or -1.
PageId SnapshotAt(const Sequence& sequence, int group, int64_t length);

// Decides which members overwrite their state, adds the new pages to `demand`, and counts in
// `outdated` those that DropOutdatedSnapshots will make available. It also allocates all the memory
// that TakeSnapshots needs, and so may throw.
void PrepareSnapshots(AllocatorState& state, OpenStep& step, Demand& demand, Demand& outdated);

// A sequence that grows again can no longer return to its last step's drafts.
void DropOutdatedSnapshots(AllocatorState& state, const OpenStep& step);

// Gives each member the pages to read and to write, in the plan. It needs them free, and cannot
// fail.
void TakeSnapshots(AllocatorState& state, const OpenStep& step);

// Gives up those before `length`, but for one that waits for its tokens' ids.
void DropSnapshotsBefore(AllocatorState& state, Sequence& sequence, int64_t length);

}  // namespace kvcache::internal
