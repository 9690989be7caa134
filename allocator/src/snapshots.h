#pragma once

// The recurrent groups' part of a step. A snapshot is a sequence's recurrent state at one length. A
// sequence keeps a few: the latest, those that it returns to if drafts are rejected, and one that
// becomes a checkpoint once its token ids are known. Its table in each recurrent group has a page
// for each snapshot, in the order of `Sequence::snapshots`.
//
// Reserve calls PrepareSnapshots, DropOutdatedSnapshots and TakeSnapshots, in that order.

#include "state.h"

namespace kvcache::internal {

// The page of the sequence's snapshot at `length`, or -1 if it has none there.
PageId SnapshotAt(const Sequence& sequence, int group, int64_t length);

// Decides which members overwrite their state in place, and adds the step's new pages to `demand`.
// It counts in `outdated` the pages that DropOutdatedSnapshots will make available. It also
// reserves all the memory that TakeSnapshots needs, and so may throw.
void PrepareSnapshots(AllocatorState& state, OpenStep& step, Demand& demand, Demand& outdated);

// Drops each growing member's snapshots from before its committed length. Once a sequence grows
// again, it cannot be truncated into its previous step's drafts.
void DropOutdatedSnapshots(AllocatorState& state, const OpenStep& step);

// Allocates the members' new snapshots, and puts the pages to read and to write in the plan. Enough
// pages must be free. It cannot fail.
void TakeSnapshots(AllocatorState& state, const OpenStep& step);

// Drops the sequence's snapshots before `length`, except one that waits for its token ids in order
// to become a checkpoint.
void DropSnapshotsBefore(AllocatorState& state, Sequence& sequence, int64_t length);

}  // namespace kvcache::internal
