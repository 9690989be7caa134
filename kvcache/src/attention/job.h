#pragma once

// The checked arguments of attention, for both back ends. In their tensors a token is RowId::inner.

#include <cfloat>

#include "attention/visible_rows.h"
#include "paged/locators.h"
#include "rows/jobs.h"

namespace kvcache::internal::attention {

inline constexpr int kMostSources = 4;
inline constexpr int kMostMergedParts = 8;

// Queries are scaled to under this, so that a product with any finite key is finite.
inline constexpr float kPreparedQueryBound = 0x1p-11F;
// Sums of values are kept times this, which leaves room to add and rotate them.
inline constexpr float kPartialScale = 0x1p-8F;

// A NaN stays one.
KVCACHE_HD float Saturate(float value, float largest) {
#if defined(__CUDA_ARCH__)
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(largest));
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(-largest));
  return value;
#else
  return value > largest ? largest : value < -largest ? -largest : value;
#endif
}

// A source's keys or values.
struct StoredRows {
  PageView pages;
  Coding coding;
  ChannelMap channels;
  PerPlane<uint32_t> row_bytes;
};

struct SourceJob {
  StoredRows keys;
  StoredRows values;
  PageTable table;
  Indices lengths;
  uint32_t heads = 0;  // KV heads.
  RowFilter filter;
  bool causal = true;
  bool keys_are_values = false;
  // A sparse source is not causal. Its table is its slots: a row for each token, and pages of one.
  bool sparse = false;
  codec::Divider ratio;  // Tokens to a row.

  KVCACHE_HD int64_t LengthOf(uint32_t sequence) const {
    return sparse ? table.tokens : lengths.At(0, sequence);
  }
  KVCACHE_HD bool IsPastTable(int64_t length) const {
    return length >= (int64_t{table.tokens} + 1) * ratio.divisor();
  }
  // The rows that so many tokens have completed.
  KVCACHE_HD uint32_t RowsOf(int64_t tokens) const {
    return ratio.Divide(VisibleRows::Clamped(tokens)).quotient;
  }
  // The slot of a row that the query `token` sees.
  KVCACHE_HD Found Find(uint32_t sequence, uint32_t token, uint32_t row) const {
    return table.Translate(sparse ? token : sequence, row);
  }
};

// A sequence's queries are the tokens [first, end).
struct SequenceQueries {
  uint32_t index;
  uint32_t first;
  uint32_t end;
};

// The batch's queries, and what every source does with their scores.
struct QueryJob {
  ValueRows rows;
  uint32_t tokens = 0;
  uint32_t heads = 0;
  uint32_t sequences = 0;
  Indices offsets;           // No data if the sequences share the tokens equally.
  uint32_t tokens_each = 0;  // That share.
  Indices tree_mask;         // No data for none.
  float softmax_scale = 1;
  float softcap = 0;  // 0 for none.
  uint32_t max_splits = 0;
  FaultSink faults;

  // Where a sequence's queries start. Nothing has checked it.
  KVCACHE_HD int64_t Offset(uint32_t sequence) const {
    return offsets.data != nullptr ? offsets.At(0, sequence) : sequence * tokens_each;
  }

  // Once the offsets are known to be usable.
  KVCACHE_HD SequenceQueries QueriesOf(uint32_t sequence) const {
    return {sequence, static_cast<uint32_t>(Offset(sequence)),
            static_cast<uint32_t>(Offset(sequence + 1))};
  }

  // For the query `token`, of a sequence whose queries are [first, end) and of `length` tokens.
  KVCACHE_HD VisibleRows RowsSeen(const SourceJob& source, int64_t length, uint32_t first,
                                  uint32_t end, uint32_t token) const {
    if (!source.causal) return VisibleRows::All(source.RowsOf(length));
    if (source.ratio.divisor() != 1) {
      return VisibleRows::All(
          source.RowsOf(int64_t{VisibleRows::Clamped(length)} - (end - 1 - token)));
    }
    const bool in_tree = tree_mask.data != nullptr && end - first <= VisibleRows::kMostTreeTokens;
    return VisibleRows::Causal(length, end - first, token - first, source.filter,
                               in_tree ? tree_mask.At(0, token) : -1);
  }
};

struct AttentionOutput {
  ValueRows rows;
  StridedRows lse;  // No data for none.
  uint32_t dim = 0;

  // Takes sums times kPartialScale. A finite one saturates at the range of the rows' dtype.
  template <int kCount>
  KVCACHE_HD void Store(RowId id, uint32_t column, const float* sums) const {
    const float largest = rows.dtype == DType::kFp16   ? 65504
                          : rows.dtype == DType::kBf16 ? 0x1.FEp127F
                                                       : FLT_MAX;
    float values[kCount];
    KVCACHE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] =
          codec::IsFinite(sums[i]) ? Saturate(sums[i] * (1 / kPartialScale), largest) : sums[i];
    }
    StoreValues<kCount, true, false>(rows, rows.rows.At(id), column, values);
  }
};

struct SinkLogits {
  const char* data = nullptr;  // Null for none.
  DType dtype = DType::kFp32;

  KVCACHE_HD float At(uint32_t head) const {
    return data != nullptr ? LoadValue(data + head * SizeOf(dtype), dtype) : -INFINITY;
  }
};

struct AttentionJob {
  QueryJob queries;
  SourceJob sources[kMostSources];
  uint32_t source_count = 0;
  SinkLogits sinks;
  AttentionOutput out;
};

}  // namespace kvcache::internal::attention
