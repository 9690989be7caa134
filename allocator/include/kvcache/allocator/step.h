#pragma once

/// @file
/// What a scheduler asks of the allocator for a step, which is one forward pass, and the plans of
/// work that it gets back.

#include <cstdint>
#include <vector>

namespace kvcache {

/// A page's index in its group's pool, or -1 for no page. It is a plain integer because page tables
/// go to kernels as they are.
using PageId = int32_t;

/// Names a sequence of the allocator that made it. An id is never valid again after its `Release`,
/// and the zero value is never valid.
enum class SequenceId : uint64_t {};

/// Names an open step, from the call that reserves it to the call that commits or undoes it.
enum class StepId : uint64_t {};

/// One sequence's part in a step.
struct Growth {
  /// The sequence to lengthen. A batch may list it only once.
  SequenceId sequence{};
  /// How many tokens to add, drafts included. With 0, the sequence only appears in the page tables.
  int64_t tokens = 0;
  /// How many of the last new tokens are speculative drafts, which the commit may reject. From 0 to
  /// `tokens`, and at most `PageAllocator::kMaxStateDrafts` if a group has recurrent state.
  int64_t drafts = 0;
};

/// What a step would take from one group's pool.
struct PageNeed {
  /// The new pages that the step needs.
  int64_t pages = 0;
  /// How many of `pages` the pool could not supply, even by evicting. It is 0 if the step fits.
  int64_t shortfall = 0;

  /// Compares every field.
  friend bool operator==(const PageNeed&, const PageNeed&) = default;
};

/// The serial number of one `Transfers`, counted from 1 in each allocator. 0 means no transfer.
using Ticket = uint64_t;

/// All that the caller needs to run a reserved step. The allocator owns the plan, which is valid
/// until the allocator's next non-const call.
struct StepPlan {
  /// One sequence of the step.
  struct Sequence {
    /// The id that the batch gave.
    SequenceId id{};
    /// A small number that no other live sequence has, for indexing the caller's own arrays. It is
    /// reused after the sequence is released.
    int32_t index = 0;
    /// The position of the first new token.
    int32_t start = 0;
    /// The sequence's length with all its new tokens.
    int32_t length = 0;
    /// The value for `CompressBatch::unsettled`: how many of the last tokens a later step may start
    /// before. They are the drafts, or all tokens past the step's first block boundary that is to
    /// be a checkpoint.
    int32_t unsettled = 0;
  };

  /// One sequence's page table in one group.
  ///
  /// In a recurrent group it lists only the pages that the step writes: one for each length that
  /// the commit may keep. There `pages[j]` must receive the state after the token at position
  /// `written_from + j`.
  struct Table {
    /// The table, with `end` elements. Position `p` is on `pages[p / (rows_per_page * ratio)]`.
    const PageId* pages = nullptr;
    /// The first element that the window still covers, or 0 with no window. Earlier elements are
    /// -1, except those of the `Window::keep_first` rows, which may differ from the last plan's.
    int32_t first = 0;
    /// The number of elements in `pages`.
    int32_t end = 0;
    /// Elements in `[first, changed)` are the same as in the sequence's last plan, so a copy of the
    /// table needs only those in `[changed, end)`.
    int32_t changed = 0;
    /// The sequence's length in rows after the step. In a recurrent group it equals `end`.
    int32_t rows = 0;
    /// The first position that the step may write, apart from the `Window::keep_first` rows. It is
    /// past `Sequence::start` where a tail-only window skips rows.
    int32_t written_from = 0;
  };

  /// The step's tables and preparatory work in one group. Do the clears and copies in every layer
  /// before the step runs. No page is in more than one of `clears`, `copy_from` and `copy_to`.
  struct Group {
    /// One table for each sequence, in the order of the batch.
    std::vector<Table> tables;
    /// New pages to fill with zeros.
    std::vector<PageId> clears;
    /// The sources of the copy-on-write copies: `copy_from[i]` goes to `copy_to[i]`.
    std::vector<PageId> copy_from;
    /// The destinations of the copy-on-write copies, one for each of `copy_from`.
    std::vector<PageId> copy_to;
    /// In a recurrent group, the page with each sequence's state before the step. An empty sequence
    /// gets a cleared page, or -1 if the step adds no token to it. Other groups leave this empty.
    std::vector<PageId> reads{};
  };

  /// The id with which to commit or undo the step.
  StepId id{};
  /// The step's sequences, in the order of the batch.
  std::vector<Sequence> sequences;
  /// The tables and the work of each group, in the allocator's order of groups.
  std::vector<Group> groups;
  /// The new tokens of all sequences together.
  int64_t tokens = 0;
  /// The transfers up to this ticket must end before the step starts, since they use pages that the
  /// step clears, copies or writes. It is 0 if there are none.
  Ticket after = 0;
  /// The transfers up to this ticket load pages that the step reads. They must have filled a layer
  /// before the step uses that layer. It is 0 if there are none.
  Ticket loads = 0;
  /// The attention mask of each new token of the batch, or empty if no drafts branch.
  ///
  /// A mask is -1 in a sequence whose drafts do not branch. Otherwise it has the bits of the
  /// token's own node and of each ancestor, and the token's position is `Sequence::start` plus the
  /// number of set bits, less one.
  std::vector<int64_t> tree_mask{};
};

/// The rows that must move after `PageAllocator::CommitNodes`, so that each accepted branch is
/// contiguous. Move them in every layer, as the last of the step's work.
struct RowMoves {
  /// The moves in one group, as slots: `page * rows_per_page + row`. A recurrent group has none.
  struct Group {
    std::vector<int64_t> from;  ///< The slot that each move reads.
    std::vector<int64_t> to;    ///< The slot that each move writes.
  };

  /// The moves in `[offsets[i], offsets[i + 1])` belong to one sequence, and must be done in order.
  /// A sequence with nothing to move has no range.
  std::vector<int32_t> offsets;
  /// The moves of each group, in the allocator's order of groups.
  std::vector<Group> groups;
};

/// The page copies to and from the device that one allocator call needs.
///
/// Run transfers in the order of their tickets, and after the work of every step that has ended.
/// Within one transfer, do the offloads, then the exports, the onloads and the imports.
struct Transfers {
  /// The copy of one page, in every layer of its group.
  struct Move {
    /// The page on the device.
    PageId device = -1;
    /// The other end of the copy. For an offload or an onload it is a page of the host pool. For an
    /// export or an import it is a place among this group's pages in the caller's buffer: the
    /// entry's index times `PageAllocator::PagesInEntry`, plus the page's index in the entry.
    int32_t far = 0;
  };

  /// The copies in one group.
  struct Group {
    std::vector<Move> offloads;  ///< From the device to the host pool.
    std::vector<Move> exports;   ///< From the device to the caller's buffer.
    std::vector<Move> onloads;   ///< From the host pool to the device.
    std::vector<Move> imports;   ///< From the caller's buffer to the device.
  };

  /// The number by which `StepPlan::after` and `StepPlan::loads` refer to this transfer, or 0 if
  /// there is nothing to copy.
  Ticket ticket = 0;
  /// The copies of each group, in the allocator's order of groups.
  std::vector<Group> groups;
};

}  // namespace kvcache
