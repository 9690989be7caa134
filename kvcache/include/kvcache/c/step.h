#ifndef KVCACHE_C_STEP_H_
#define KVCACHE_C_STEP_H_

/**
 * @file
 * What a scheduler asks of the allocator for a step, which is one forward pass, and the work that
 * comes back. A cache carries out plans, row moves and transfers itself, so you need those only
 * with a standalone allocator.
 */

#include "kvcache/c/base.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/** One sequence's part in a step. */
typedef struct {
  /** A sequence's id, as from `kvcache_add_sequence`. A batch has each id once. */
  uint64_t sequence;
  /** The new tokens, drafts included. 0 only puts the sequence in the step's page tables. */
  int64_t tokens;
  /**
   * How many of the last new tokens are speculative, and so may be rejected at the commit. With
   * recurrent state it is at most 63.
   */
  int64_t drafts;
} kvcache_growth;

/** Where one sequence's new tokens are in a reserved step. */
typedef struct {
  /** The sequence's id. */
  uint64_t id;
  /** A small number that no other live sequence has, for indexing your own arrays. */
  int32_t index;
  /** The position of the first new token. */
  int32_t start;
  /** The sequence's length with the new tokens. */
  int32_t length;
  /**
   * For `kvcache_compress_batch`: the drafts, or the tokens since the first block boundary that
   * is to be a checkpoint.
   */
  int32_t unsettled;
} kvcache_planned_sequence;

/**
 * One sequence's page table in one group, for a reserved step.
 *
 * In a recurrent group it has only the step's own pages: one, and one more for each draft. There,
 * `pages[j]` is to get the state after the token at position `written_from + j`.
 */
typedef struct {
  /** The page ids. Position `p` is on `pages[p / (rows_per_page * ratio)]`. */
  const int32_t* pages;
  /**
   * The first item of `pages` that the window still covers. Earlier items are -1, except those of
   * the window's `keep_first` rows, which may have changed since the last plan.
   */
  int32_t first;
  /** The number of items in `pages`. */
  int32_t end;
  /** The items from `first` up to this one are the same as in the sequence's last plan. */
  int32_t changed;
  /** The sequence's length in rows: its tokens over the group's ratio. */
  int32_t rows;
  /** The first position that the step may write, apart from the `keep_first` rows. */
  int32_t written_from;
} kvcache_planned_table;

/**
 * One group's part of a reserved step, from `kvcache_reserve`. Only the tables, clears, copies and
 * reads differ between groups. The arrays are on the host and belong to the allocator. They are
 * valid until it next changes, or until `kvcache_dry_run`.
 *
 * Do the clears and the copies before the step's kernels, in every layer of the group. No page is
 * in two of those lists.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The step's id, for `kvcache_commit` or `kvcache_abort`. */
  uint64_t step;
  /** The ticket of the `kvcache_transfers` that must end before the step starts. 0 for none. */
  uint64_t after;
  /**
   * The ticket of the `kvcache_transfers` that must have filled a layer before the step uses that
   * layer. 0 for none.
   */
  uint64_t loads;
  /** The number of sequences in the batch. */
  size_t count;
  /** `count` sequences, in the order of the batch. */
  const kvcache_planned_sequence* sequences;
  /** `count` page tables of this group, in the order of the batch. */
  const kvcache_planned_table* tables;
  /** The number of pages in `clears`. */
  size_t clear_count;
  /** The new pages to zero, as with `kvcache_clear_pages`. */
  const int32_t* clears;
  /** The number of pages in each of `copy_from` and `copy_to`. */
  size_t copy_count;
  /** The pages to copy, such as shared ones that the step is about to write to. */
  const int32_t* copy_from;
  /** The destination of each page in `copy_from`. */
  const int32_t* copy_to;
  /**
   * In a recurrent group, `count` pages with each sequence's state before the step. A sequence with
   * no tokens so far gets a cleared page, or -1 if it gains no token. Null in other groups.
   */
  const int32_t* reads;
  /**
   * Null unless some drafts branch. Otherwise a mask for each new token, as attention takes it: -1,
   * or a bit for the token and for each of its ancestors. The number of those bits, less one, is
   * then the token's position past its sequence's `start`.
   */
  const int64_t* tree_mask;
} kvcache_step_plan;

/** What a step would take of one group's pool, from `kvcache_dry_run`. */
typedef struct {
  int64_t pages, /**< The pages that the step would take. */
      shortfall; /**< How many of those pages the pool lacks. 0 if the step fits. */
} kvcache_page_need;

/**
 * The rows of one group that `kvcache_commit_nodes` asks you to move, so that each accepted branch
 * of drafts has no gaps. Move them in every layer, as the last of the step's work. The arrays are
 * on the host and belong to the allocator, and are valid until it next changes.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The number of runs of moves. Each run is one sequence's. */
  size_t branch_count;
  /**
   * `branch_count + 1` items: run `i` has the moves from `offsets[i]` up to `offsets[i + 1]`, which
   * must be done in order.
   */
  const int32_t* offsets;
  /** The number of slots in each of `from` and `to`. It is 0 in a recurrent group. */
  size_t count;
  /** The slot that each row is in. */
  const int64_t* from;
  /** The slot that each row goes to. */
  const int64_t* to;
} kvcache_row_moves;

/** One page to copy between the device's pool and the host's pool or your own buffer. */
typedef struct {
  /** The page's id in the device's pool. */
  int32_t device;
  /**
   * The page's id in the host's pool. For an export or an import, its place among the entries'
   * pages of this group: the entry's index times `kvcache_pages_in_entry`, plus the page's
   * index in the entry.
   */
  int32_t far;
} kvcache_move;

/**
 * The page copies that one call needs in one group, from `kvcache_latest_transfers`. Run transfers
 * in the order of their tickets, and after the steps that have ended. Within a ticket, do offloads,
 * exports, onloads and imports in that order. The arrays belong to the allocator, and are valid
 * until it next changes.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** Numbers the allocator's transfers, from 1. It is 0 if no group has anything to copy. */
  uint64_t ticket;
  /** The number of moves in `offloads`. */
  size_t offload_count;
  /** Copies from the device's pool to the host's. */
  const kvcache_move* offloads;
  /** The number of moves in `exports`. */
  size_t export_count;
  /** Copies from the device's pool to your buffer. */
  const kvcache_move* exports;
  /** The number of moves in `onloads`. */
  size_t onload_count;
  /** Copies from the host's pool to the device's. */
  const kvcache_move* onloads;
  /** The number of moves in `imports`. */
  size_t import_count;
  /** Copies from your buffer to the device's pool. */
  const kvcache_move* imports;
} kvcache_transfers;

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_STEP_H_ */
