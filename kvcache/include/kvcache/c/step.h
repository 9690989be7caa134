#ifndef KVCACHE_C_STEP_H_
#define KVCACHE_C_STEP_H_

/* What a scheduler asks of the allocator for a step, and the work that comes back. */

#include "kvcache/c/base.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct {
  uint64_t sequence;
  int64_t tokens;
  int64_t drafts;
} kvcache_growth;

typedef struct {
  uint64_t id;
  int32_t index, start, length, unsettled;
} kvcache_planned_sequence;

typedef struct {
  const int32_t* pages;
  int32_t first, end, changed, rows, written_from;
} kvcache_planned_table;

/* A StepPlan, with one of its groups. */
typedef struct {
  size_t size;
  uint64_t step;
  uint64_t after;
  uint64_t loads;
  size_t count;
  const kvcache_planned_sequence* sequences;
  const kvcache_planned_table* tables;
  size_t clear_count;
  const int32_t* clears;
  size_t copy_count;
  const int32_t* copy_from;
  const int32_t* copy_to;
  const int32_t* reads;     /* `count` of them in a recurrent group, and else null. */
  const int64_t* tree_mask; /* One for each new token, or null unless some drafts branch. */
} kvcache_step_plan;

typedef struct {
  int64_t pages, shortfall;
} kvcache_page_need;

/* RowMoves, with one of its groups. */
typedef struct {
  size_t size;
  size_t branch_count;
  const int32_t* offsets; /* One more than that. */
  size_t count;
  const int64_t* from;
  const int64_t* to;
} kvcache_row_moves;

typedef struct {
  int32_t device, far;
} kvcache_move;

/* Transfers, with one of its groups. */
typedef struct {
  size_t size;
  uint64_t ticket;
  size_t offload_count;
  const kvcache_move* offloads;
  size_t export_count;
  const kvcache_move* exports;
  size_t onload_count;
  const kvcache_move* onloads;
  size_t import_count;
  const kvcache_move* imports;
} kvcache_transfers;

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_STEP_H_ */
