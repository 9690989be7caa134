#pragma once

// Which rows make each entry, and where it goes: what the two back ends of the compressor share.

#include "dense/locator.h"
#include "paged/locators.h"
#include "rows/jobs.h"

namespace kvcache::internal {

inline constexpr int kMaxRatio = 256;
inline constexpr int64_t kMaxCompressSequences = 4096;

// A sequence's tokens in this call.
struct Span {
  uint32_t sequence;
  uint32_t first_row;
  uint32_t start;
  uint32_t end;
  bool valid;

  KVCACHE_HD bool Equals(const Span& other) const {
    return first_row == other.first_row && start == other.start && end == other.end;
  }
};

// One token's share of an entry. It is absent if `kv` is null.
struct Item {
  char* kv;
  char* gate;
  const char* bias;
};

struct CompressJob {
  StridedRows kv;
  StridedRows gate;
  DType dtype = DType::kFp32;
  uint32_t tokens = 0;
  codec::Divider ratio;
  bool overlap = false;
  ValueRows bias;
  Coding coding;
  Shaping shaping;

  // One whole sequence to `dense`, or a batch to pages.
  bool paged = false;
  DenseLocator dense;
  uint32_t sequences = 1;
  Indices offsets;
  Indices starts;
  Indices unsettled;
  PageView entry_pages;
  PageTable entry_table;
  PageView state_pages;
  PageTable state_table;

  KVCACHE_HD uint32_t items() const { return ratio.divisor() * (overlap ? 2 : 1); }
  KVCACHE_HD uint32_t half_bytes() const { return coding.dim * SizeOf(dtype); }
  KVCACHE_HD uint32_t row_bytes() const { return half_bytes() * (overlap ? 2 : 1); }
  KVCACHE_HD uint32_t WindowOf(uint32_t position) const { return ratio.Divide(position).quotient; }

  // With kGuess, this and the Find functions read indices as a locator's Guess does.
  template <bool kGuess = false>
  KVCACHE_HD Span SpanOf(uint32_t sequence) const {
    if (!paged) return {0, 0, 0, tokens, true};
    const auto first_ticket = offsets.Begin<kGuess>(0, sequence);
    const auto last_ticket = offsets.Begin<kGuess>(0, sequence + 1);
    const auto start = static_cast<uint64_t>(starts.At<kGuess>(0, sequence));
    const auto first = static_cast<uint64_t>(offsets.Value(first_ticket));
    const auto last = static_cast<uint64_t>(offsets.Value(last_ticket));
    // A sequence with no tokens is padding, whatever its start.
    const bool valid =
        first <= last && last <= tokens && (first == last || start <= INT32_MAX - (last - first));
    const auto position = static_cast<uint32_t>(valid && first != last ? start : 0);
    return {sequence, static_cast<uint32_t>(first), position,
            position + static_cast<uint32_t>(valid ? last - first : 0), valid};
  }

  KVCACHE_HD Item InputRow(const Span& span, uint32_t position) const {
    const RowId id{0, span.first_row + (position - span.start), 0};
    return {kv.At(id), gate.At(id)};
  }

  KVCACHE_HD Item StateRow(int64_t slot) const {
    return {state_pages.Address(slot, 0).planes[PlaneKind::kCodes],
            state_pages.Address(slot, 1).planes[PlaneKind::kCodes]};
  }

  // With overlap, the previous window's items come first. The result is bad if the row is lost.
  template <bool kGuess = false>
  KVCACHE_HD Found FindItem(const Span& span, uint32_t entry, uint32_t index, Item& item) const {
    const uint32_t back = overlap ? ratio.divisor() : 0;
    item = {nullptr, nullptr, BiasOf(index < items() ? index : 0)};
    if (index >= items() || (entry == 0 && index < back)) return {-1};
    const uint32_t position = entry * ratio.divisor() + index - back;
    Item row{};
    if (position >= span.start) {
      row = InputRow(span, position);
    } else if (const Found found = state_table.Translate<kGuess>(span.sequence, position);
               found.is_row) {
      row = StateRow(found.index);
    } else {
      return found.is_bad() ? found : Found{position, false, Problem::kPosition};
    }
    const uint32_t skipped = overlap && index >= back ? half_bytes() : 0;
    item = {row.kv + skipped, row.gate + skipped, item.bias};
    return {position, true};
  }

  // The item's row of the bias, from its first column.
  KVCACHE_HD const char* BiasOf(uint32_t index) const {
    const bool second = index >= ratio.divisor();
    return bias.rows.At({0, second ? index - ratio.divisor() : index, 0}) +
           (second ? coding.dim * bias.value_stride : 0);
  }

  KVCACHE_HD int64_t RopePosition(uint32_t entry) const { return int64_t{entry} * ratio.divisor(); }

  template <bool kGuess = false>
  KVCACHE_HD Found FindEntry(const Span& span, uint32_t entry) const {
    return paged ? entry_table.Translate<kGuess>(span.sequence, entry) : Found{entry, true};
  }

  KVCACHE_HD codec::RowAddress EntryAddress(int64_t index) const {
    return paged ? entry_pages.Address(index)
                 : dense.Address(0, {0, static_cast<uint32_t>(index), 0});
  }

  // The first of the span's positions that a later call can need.
  KVCACHE_HD uint32_t FirstKept(const Span& span) const {
    const int64_t unsure = unsettled.data != nullptr ? unsettled.At(0, span.sequence) : 0;
    const uint32_t sure =
        unsure >= span.end ? 0 : span.end - static_cast<uint32_t>(unsure > 0 ? unsure : 0);
    const uint32_t window = WindowOf(sure);
    const uint32_t first = (overlap && window > 0 ? window - 1 : window) * ratio.divisor();
    return first > span.start ? first : span.start;
  }
};

}  // namespace kvcache::internal
