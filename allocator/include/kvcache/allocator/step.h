#pragma once

// What a scheduler asks of the allocator for a step, and the work that comes back.

#include <cstdint>
#include <vector>

namespace kvcache {

// A plain integer, because page tables go to kernels as they are. -1 is no page.
using PageId = int32_t;

// Names a sequence of the allocator that made it. It is never valid again after Release, and the
// zero value never is.
enum class SequenceId : uint64_t {};

enum class StepId : uint64_t {};

struct Growth {
  SequenceId sequence{};
  int64_t tokens = 0;  // 0 only puts the sequence in the page tables.
  int64_t drafts = 0;  // How many of the last of them may be rejected.
};

// What a step would take of one group's pool.
struct PageNeed {
  int64_t pages = 0;
  int64_t shortfall = 0;  // How many of them are not free.

  friend bool operator==(const PageNeed&, const PageNeed&) = default;
};

// Numbers the Transfers of one allocator, from 1. 0 is none.
using Ticket = uint64_t;

// A reserved step. Its vectors follow the order of the batch.
struct StepPlan {
  struct Sequence {
    SequenceId id{};
    int32_t index = 0;  // Small, and no other live sequence's: for arrays of your own.
    int32_t start = 0;  // The position of the first new token.
    int32_t length = 0;
    // For CompressBatch: the drafts, or the tokens since the first block boundary that is to be a
    // checkpoint.
    int32_t unsettled = 0;
  };

  // In a recurrent group it has only the step's own pages: pages[j] is to get the state after the
  // token at position written_from + j. That is one page, and one more for each draft.
  struct Table {
    const PageId* pages = nullptr;  // Position p is on pages[p / (rows_per_page * ratio)].
    // The window has left the entries before this one. They are -1, but for those of its
    // `keep_first` rows, which may have changed since the last plan.
    int32_t first = 0;
    int32_t end = 0;
    int32_t changed = 0;  // Entries from `first` to here are as in the sequence's last plan.
    int32_t rows = 0;
    int32_t written_from = 0;  // The first position that may be written, past `keep_first`.
  };

  struct Group {
    std::vector<Table> tables;
    // To do first, in every layer. No page is in two of the lists.
    std::vector<PageId> clears;
    std::vector<PageId> copy_from;
    std::vector<PageId> copy_to;
    // In a recurrent group, the page with each sequence's state before the step. A sequence with no
    // tokens so far gets a cleared one, or -1 if it gains none.
    std::vector<PageId> reads{};
  };

  StepId id{};
  std::vector<Sequence> sequences;
  std::vector<Group> groups;
  int64_t tokens = 0;
  Ticket after = 0;  // These transfers must end before the step starts,
  Ticket loads = 0;  // and these must have filled a layer before the step uses it.
  // Empty unless some drafts branch. It has a mask for each new token, as attention takes it: -1,
  // or a bit for itself and each ancestor. Those bits, less one, are its position past `start`.
  std::vector<int64_t> tree_mask{};
};

// The rows that a commit moves, in every layer, so that an accepted branch has no gaps. The moves
// in [offsets[i], offsets[i + 1]) are one sequence's, and must be done in order. Do all of them as
// the last of the step's work.
struct RowMoves {
  struct Group {
    std::vector<int64_t> from;  // Slots. A recurrent group has none.
    std::vector<int64_t> to;
  };

  std::vector<int32_t> offsets;
  std::vector<Group> groups;
};

// Page copies that one call needs. Run them in the order of their tickets, after the steps that
// have ended, and within one in the order of the lists below.
struct Transfers {
  struct Move {
    PageId device = -1;
    // A page of the host pool. For exports and imports, a place among the entries' pages of this
    // group: the entry's index times PagesInEntry, plus the page's.
    int32_t far = 0;
  };

  struct Group {
    std::vector<Move> offloads;
    std::vector<Move> exports;
    std::vector<Move> onloads;
    std::vector<Move> imports;
  };

  Ticket ticket = 0;  // 0 if there is nothing to do.
  std::vector<Group> groups;
};

}  // namespace kvcache
