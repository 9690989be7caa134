#pragma once

// Large exact layers go by the copy engines. A kernel is as fast, but keeps multiprocessors from
// the model for as long as the bus takes.

#include "offload/plan.h"

namespace kvcache::internal {

// Whether a group's exact layers come in pieces large enough, and `stream` can take a batch of
// them.
bool GoesInBulk(const OffloadPlan& plan, int group, Stream stream);

// Copies the exact layers of the blocks of `transfer`, whose tiles it ignores.
absl::Status CopyInBulk(const OffloadPlan& plan, int group, const BlockTransfer& transfer,
                        Toward toward, Stream stream);

}  // namespace kvcache::internal
