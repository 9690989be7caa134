#include "trees.h"

namespace kvcache {
namespace internal {
namespace {

using Member = OpenStep::Member;

constexpr int64_t kNoMask = -1;

int32_t TokensOf(const Member& member) { return member.end - member.start; }
int32_t FirstDraftOf(const Member& member) { return member.sure - member.start; }

// Removes one member's parents from the front of the batch's list, and returns them.
std::span<const int32_t> TakeParents(const Member& member, std::span<const int32_t>& parents) {
  const std::span<const int32_t> own = parents.first(member.end - member.sure);
  parents = parents.subspan(own.size());
  return own;
}

// Whether any draft's parent is not the node just before it.
bool Branches(const Member& member, std::span<const int32_t> parents) {
  int32_t chained = FirstDraftOf(member) - 1;
  return std::ranges::any_of(parents, [&](int32_t parent) { return parent != chained++; });
}

// A node's parent, which is the highest other bit of its mask, or -1. `offset` is the index of the
// sequence's first new token among the batch's tokens.
int32_t ParentOf(const OpenStep& step, int64_t offset, int32_t node) {
  if (step.tree_mask.empty() || step.tree_mask[offset + node] == kNoMask) return node - 1;
  const uint64_t ancestors = step.tree_mask[offset + node] ^ (uint64_t{1} << node);
  return static_cast<int32_t>(std::bit_width(ancestors)) - 1;
}

absl::Status CheckTree(const AllocatorState& state, const Member& member) {
  if (TokensOf(member) > PageAllocator::kMaxTreeTokens) {
    return Invalid("tokens: got ", TokensOf(member), ", needs at most ",
                   PageAllocator::kMaxTreeTokens, " for a sequence whose drafts branch");
  }
  for (const int group : state.row_groups) {
    // Attention finds the `keep_first` rows by their place in the pages, and in a tree a node's
    // place is not its position.
    if (const Group& own = state.cache.groups[group];
        member.sure < own.keep_first && member.end - member.sure > own.window) {
      return Invalid("parents: got a tree among the first ", own.keep_first,
                     " tokens, which group ", group, " keeps; needs a chain there, or at most ",
                     own.window, " drafts");
    }
    if (state.specs[group].ratio == 1) continue;
    return Invalid("parents: got drafts that branch, but group ", group, " pools ",
                   state.specs[group].ratio, " neighbouring tokens into a row; needs a chain");
  }
  return absl::OkStatus();
}

// The accepted drafts of one sequence that must move: from the first that is out of place to the
// end of the accepted path.
struct Branch {
  const Member* member;
  // The position to which the first of those drafts moves. The rest follow it.
  int32_t to;
};

// Checks CommitNodes' `nodes`, and changes no state. It appends each member's count of kept tokens
// to `accepted`, each Branch to `branches`, the present positions of the branch's drafts to `from`,
// and the end of that range of `from` to `offsets`.
absl::Status FindBranches(const OpenStep& step, std::span<const int32_t> nodes, int64_t width,
                          std::vector<int64_t>& accepted, std::vector<Branch>& branches,
                          std::vector<int32_t>& from, std::vector<int32_t>& offsets) {
  KVCACHE_RETURN_IF_ERROR(CheckRange("width", width, 0, INT32_MAX));
  if (nodes.size() != step.members.size() * width) {
    return Invalid("nodes: got ", nodes.size(), ", needs a row of ", width, " for each of ",
                   step.members.size(), " sequences");
  }
  int64_t offset = 0;
  for (const Member& member : step.members) {
    int32_t count = FirstDraftOf(member);
    int32_t last = count - 1;
    for (const int32_t node : nodes.subspan(accepted.size() * width, width)) {
      if (node < FirstDraftOf(member)) continue;
      KVCACHE_RETURN_IF_ERROR(CheckRange("nodes", node, -1, TokensOf(member) - 1));
      if (const int32_t parent = ParentOf(step, offset, node); parent != last) {
        return Invalid("nodes: got ", node, " after ", last, " for the sequence at index ",
                       accepted.size(), ", but its parent is ", parent, "; needs one branch");
      }
      if (node != count++) from.push_back(member.start + node);
      last = node;
    }
    if (const auto moved = static_cast<int32_t>(from.size()) - offsets.back(); moved > 0) {
      branches.push_back({&member, member.start + count - moved});
      offsets.push_back(static_cast<int32_t>(from.size()));
    }
    accepted.push_back(count);
    offset += TokensOf(member);
  }
  return absl::OkStatus();
}

// Plans the row moves that make a branch contiguous, and moves its token ids. Recurrent snapshots
// need no copy: their pages swap places in the table.
void Straighten(AllocatorState& state, const Branch& branch, std::span<const int32_t> from) {
  Sequence& sequence = state.sequences[branch.member->sequence];
  for (size_t index = 0; index < sequence.tables.size(); ++index) {
    const Group& group = state.cache.groups[index];
    std::vector<PageId>& pages = sequence.tables[index].pages;
    const auto slot_of = [&](int64_t position) {
      const int64_t entry = group.rows_per_page.Floor(position);
      return (pages[entry] - entry) * group.rows_per_page.value() + position;
    };
    for (int32_t to = branch.to; const int32_t position : from) {
      if (group.is_recurrent()) {
        std::swap(pages.end()[to++ - branch.member->end],
                  pages.end()[position - branch.member->end]);
      } else {
        state.row_moves.groups[index].from.push_back(slot_of(position));
        state.row_moves.groups[index].to.push_back(slot_of(to++));
      }
    }
  }
  sequence.ids.Compact(branch.to, from);
}

absl::StatusOr<const RowMoves*> CommitNodes(AllocatorState& state, StepId id,
                                            std::span<const int32_t> nodes, int64_t width) {
  KVCACHE_RETURN_IF_ERROR(state.CheckStep(id, true));
  std::vector<int64_t> accepted;
  std::vector<Branch> branches;
  std::vector<int32_t> from;
  RowMoves& moves = state.row_moves;
  moves.offsets.assign(1, 0);
  KVCACHE_RETURN_IF_ERROR(FindBranches(state.StepAt(state.oldest_step), nodes, width, accepted,
                                       branches, from, moves.offsets));
  moves.groups.resize(state.cache.groups.size());
  for (const int group : state.row_groups) {
    for (std::vector<int64_t>* slots : {&moves.groups[group].from, &moves.groups[group].to}) {
      slots->clear();
      MakeCapacity(*slots, from.size());
    }
  }

  // Nothing below can fail.
  for (size_t i = 0; i < branches.size(); ++i) {
    Straighten(state, branches[i],
               {from.begin() + moves.offsets[i], from.begin() + moves.offsets[i + 1]});
  }
  state.cache.counters.moved_tokens += std::ssize(from);
  state.Finish(accepted);
  return &moves;
}

}  // namespace

absl::Status CheckParents(const AllocatorState& state, const OpenStep& step,
                          std::span<const int32_t> parents) {
  int64_t drafts = 0;
  for (const Member& member : step.members) drafts += member.end - member.sure;
  if (std::ssize(parents) != drafts)
    return Invalid("parents: got ", parents.size(), ", needs one for each of ", drafts, " drafts");
  for (const Member& member : step.members) {
    const std::span<const int32_t> own = TakeParents(member, parents);
    for (int32_t node = FirstDraftOf(member); const int32_t parent : own) {
      KVCACHE_RETURN_IF_ERROR(CheckRange("parents", parent, FirstDraftOf(member) - 1, node - 1));
      ++node;
    }
    if (Branches(member, own)) KVCACHE_RETURN_IF_ERROR(CheckTree(state, member));
  }
  return absl::OkStatus();
}

void MakeTreeMask(OpenStep& step, std::span<const int32_t> parents) {
  std::vector<int64_t>& masks = step.tree_mask;
  size_t offset = 0;
  for (const Member& member : step.members) {
    const std::span<const int32_t> own = TakeParents(member, parents);
    if (Branches(member, own)) {
      masks.resize(offset, kNoMask);
      for (int32_t node = 0; node < TokensOf(member); ++node) {
        const int32_t parent =
            node < FirstDraftOf(member) ? node - 1 : own[node - FirstDraftOf(member)];
        masks.push_back((parent < 0 ? 0 : masks[offset + parent]) | int64_t{1} << node);
      }
    }
    offset += TokensOf(member);
  }
  if (!masks.empty()) masks.resize(offset, kNoMask);
}

absl::Status RefuseBranches(const OpenStep& step, std::span<const int64_t> accepted) {
  int64_t offset = 0;
  for (size_t i = 0; i < step.members.size(); ++i) {
    const Member& member = step.members[i];
    const int64_t count = accepted.empty() ? TokensOf(member) : accepted[i];
    for (int32_t node = FirstDraftOf(member); node < count; ++node) {
      if (ParentOf(step, offset, node) == node - 1) continue;
      return Invalid("accepted: got ", count, " tokens for the sequence at index ", i,
                     ", but they branch; needs the nodes of one branch");
    }
    offset += TokensOf(member);
  }
  return absl::OkStatus();
}

}  // namespace internal

absl::StatusOr<const RowMoves*> PageAllocator::CommitNodes(StepId step,
                                                           std::span<const int32_t> nodes,
                                                           int64_t width) {
  return internal::CatchNoMemory(
      [&] { return internal::CommitNodes(*state_, step, nodes, width); });
}

}  // namespace kvcache
