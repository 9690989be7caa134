#pragma once

// Drafts that branch. A tree's nodes take rows in the order given, like any other tokens, so only
// their masks and the commit differ from those of a chain.

#include "state.h"

namespace kvcache::internal {

// Both are for a step that is about to open.
absl::Status CheckParents(const AllocatorState& state, const OpenStep& step,
                          std::span<const int32_t> parents);
// It leaves the step's mask empty if nothing branches.
void MakeTreeMask(OpenStep& step, std::span<const int32_t> parents);

// For a commit by counts, of a step that has a mask.
absl::Status RefuseBranches(const OpenStep& step, std::span<const int64_t> accepted);

}  // namespace kvcache::internal
