#pragma once

// Which rows of its sequence a query sees in a source.

#include <cstdint>

#include "kvcache/quant/macros.h"

namespace kvcache::internal::attention {

// A causal source's window and what it keeps, skips or has alone, as in AttentionSource.
struct RowFilter {
  uint32_t window = 0;  // 0 for none.
  uint32_t keep_first = 0;
  // The rows at a sequence's two ends. The source has only those, or all but those.
  uint32_t first = 0;
  uint32_t recent = 0;  // At most the window.
  bool only_ends = false;

  KVCACHE_HD bool is_plain() const { return (keep_first | first | recent) == 0; }
  KVCACHE_HD bool may_leave_gap() const { return keep_first != 0 || (only_ends && first != 0); }
};

// One query's rows: [first, end) and [lead_first, lead_end), less those that a tree of drafts
// hides. The lead is empty, or lies before the rest with a gap between them.
struct VisibleRows {
  static constexpr uint32_t kMostTreeTokens = 64;

  int32_t first = 0;
  int32_t end = 0;
  int32_t lead_first = 0;
  int32_t lead_end = 0;
  int32_t tree_start = 0;  // The row of bit 0 of `hidden`. It may be negative.
  uint64_t hidden = 0;

  KVCACHE_HD static VisibleRows All(int64_t length) { return {0, Clamped(length)}; }

  // For query `index` of the sequence's `count`. A `tree_mask` of -1 is none, which it must be past
  // kMostTreeTokens queries.
  KVCACHE_HD static VisibleRows Causal(int64_t length, uint32_t count, uint32_t index,
                                       const RowFilter& filter, int64_t tree_mask) {
    const int64_t start = int64_t{Clamped(length)} - count;
    const int64_t end = start + index + 1;
    const uint64_t own_and_earlier = ~uint64_t{0} >> (index < 63 ? 63 - index : 0);
    const uint64_t hidden = ~static_cast<uint64_t>(tree_mask) & own_and_earlier;
    // Each hidden row among the latest makes them reach one row further back.
    const auto first_of_latest = [&](uint32_t rows) {
      int64_t first = end - rows;
      for (int64_t row = end - 1; hidden != 0 && row >= first && row >= start; --row) {
        first -= static_cast<int64_t>((hidden >> (row - start)) & 1);
      }
      return Clamped(first);
    };
    VisibleRows rows{.first = filter.window != 0 ? first_of_latest(filter.window) : 0,
                     .end = Clamped(end),
                     .tree_start = static_cast<int32_t>(start),
                     .hidden = hidden};
    if (!filter.is_plain()) rows.Split(filter, first_of_latest(filter.recent));
    return rows;
  }

  template <bool kMayHaveLead = true>
  KVCACHE_HD bool Sees(int32_t row) const {
    const uint32_t bit = static_cast<uint32_t>(row) - static_cast<uint32_t>(tree_start);
    return ((row >= first && row < end) || (kMayHaveLead && row >= lead_first && row < lead_end)) &&
           (bit >= kMostTreeTokens || ((hidden >> bit) & 1) == 0);
  }

  // Only the rows before `reach` exist.
  KVCACHE_HD void Clip(int32_t reach) {
    if (end > reach) end = reach;
    if (lead_end > reach) lead_end = reach;
    if (first > end) first = end;
    if (lead_first > lead_end) lead_first = lead_end;
  }
  // After Clip: the rows in order, the lead's first, and with those that a tree hides.
  KVCACHE_HD uint32_t count() const { return (lead_end - lead_first) + (end - first); }
  KVCACHE_HD int32_t At(uint32_t i) const {
    const int32_t past_lead = static_cast<int32_t>(i) - (lead_end - lead_first);
    return (past_lead < 0 ? lead_end : first) + past_lead;
  }

  KVCACHE_HD static int32_t Clamped(int64_t row) {
    return static_cast<int32_t>(row < 0 ? 0 : row < INT32_MAX ? row : INT32_MAX);
  }

 private:
  // From the window's rows to the filter's.
  KVCACHE_HD void Split(const RowFilter& filter, int32_t first_recent) {
    const auto first_rows = static_cast<int32_t>(filter.first);
    const auto kept = static_cast<int32_t>(filter.keep_first);
    int32_t from = first_rows;
    int32_t to = kept;
    if (filter.only_ends) {
      from = kept != 0 ? 0 : first;
      to = first_rows;
      first = first_recent;
    } else {
      if (first < first_rows) first = first_rows;
      end = first_recent;
    }
    if (to > end) to = end;
    if (from >= to) return;
    if (first >= end) {
      first = from;
      end = to;
    } else if (to >= first) {
      if (from < first) first = from;
    } else {
      lead_first = from;
      lead_end = to;
    }
  }
};

// The rows that some of a few neighbouring queries see: [first, end), less [gap_first, gap_end).
struct RowsInUse {
  int32_t first;
  int32_t end;
  int32_t gap_first;
  int32_t gap_end;

  // Before the first Add.
  KVCACHE_HD static RowsInUse None() { return {INT32_MAX, 0, 0, INT32_MAX}; }

  KVCACHE_HD void Add(const VisibleRows& rows) {
    if (rows.first >= rows.end) return;
    const int32_t from = rows.lead_end != 0 ? rows.lead_first : rows.first;
    if (from < first) first = from;
    if (rows.end > end) end = rows.end;
    if (rows.lead_end > gap_first) gap_first = rows.lead_end;
    if (rows.first < gap_end) gap_end = rows.first;
  }

  // After the last Add. Only the rows before `reach` exist. With no gap, both its ends are then 0.
  KVCACHE_HD void Close(int32_t reach) {
    if (end > reach) end = reach;
    if (gap_first != 0 && gap_first < gap_end) {
      if (gap_end < end) return;
      if (end > gap_first) end = gap_first;
    }
    gap_first = gap_end = 0;
  }

  KVCACHE_HD bool InGap(int32_t row) const { return row >= gap_first && row < gap_end; }
  // The row itself, or the end of its gap rounded down to `alignment`, a power of two.
  KVCACHE_HD int32_t PastGap(int32_t row, uint32_t alignment = 1) const {
    const int32_t past = gap_end & -static_cast<int32_t>(alignment);
    return row >= gap_first && row < past ? past : row;
  }
};

}  // namespace kvcache::internal::attention
