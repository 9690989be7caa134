#pragma once

// Trees of drafts, for speculative decoding. A tree's nodes take rows in the order given, like any
// other tokens, so only the attention masks and the commit differ from those of a chain.

#include "state.h"

namespace kvcache::internal {

// Checks ReserveTrees' `parents` against the members of a step that is not yet open.
absl::Status CheckParents(const AllocatorState& state, const OpenStep& step,
                          std::span<const int32_t> parents);
// Fills the empty `step.tree_mask` from checked `parents`, or leaves it empty if nothing branches.
// It allocates, so call it before the step changes anything.
void MakeTreeMask(OpenStep& step, std::span<const int32_t> parents);

// For Commit of a step that has a tree mask: kInvalidArgument unless each sequence's accepted
// tokens form a chain.
absl::Status RefuseBranches(const OpenStep& step, std::span<const int64_t> accepted);

}  // namespace kvcache::internal
