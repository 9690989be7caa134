#include "compress/cpu.h"

#include <array>
#include <cstring>

#include "compress/pool.h"
#include "rows/run.h"

namespace kvcache::internal {
namespace {

absl::Status Explain(const char* table, const Span& span, Found found) {
  return OutOfRange(
      table, ": got ",
      found.problem == Problem::kPage ? "a page past the end, " : "no page for position ",
      found.index, ", in sequence ", span.sequence);
}

absl::Status CheckSpan(const CompressJob& job, const Span& span) {
  if (!span.valid) {
    return OutOfRange("offsets: got ", job.offsets.At(0, span.sequence), " to ",
                      job.offsets.At(0, span.sequence + 1), " from position ",
                      job.starts.At(0, span.sequence), " for sequence ", span.sequence,
                      ", needs rising rows up to ", job.tokens, " and positions from 0 to 2^31");
  }
  for (uint32_t entry = job.WindowOf(span.start); entry < job.WindowOf(span.end); ++entry) {
    const Found target = job.FindEntry(span, entry);
    if (target.is_bad()) return Explain("page_table", span, target);
    if (!target.is_row) continue;
    if (!job.shaping.Covers(job.RopePosition(entry))) {
      return PastRopeTable(job.RopePosition(entry), job.shaping);
    }
    for (uint32_t index = 0; index < job.items(); ++index) {
      Item item{};
      if (const Found found = job.FindItem(span, entry, index, item); found.is_bad()) {
        return Explain("state_page_table", span, found);
      }
    }
  }
  for (uint32_t position = job.FirstKept(span); job.paged && position < span.end; ++position) {
    if (const Found found = job.state_table.Translate(span.sequence, position); found.is_bad()) {
      return Explain("state_page_table", span, found);
    }
  }
  return absl::OkStatus();
}

void PoolSegment(const CompressJob& job, const Span& span, uint32_t entry, uint32_t first,
                 std::span<Pooled> totals) {
  std::array<Item, kSegmentItems> items{};
  for (uint32_t i = 0; i < kSegmentItems; ++i) job.FindItem(span, entry, first + i, items[i]);
  for (size_t column = 0; column < totals.size(); ++column) {
    std::array<float, kSegmentItems> values{};
    std::array<float, kSegmentItems> gates{};
    gates.fill(-INFINITY);
    for (uint32_t i = 0; i < kSegmentItems; ++i) {
      if (items[i].kv == nullptr) continue;
      values[i] = LoadValue(items[i].kv + column * SizeOf(job.dtype), job.dtype);
      gates[i] = LoadValue(items[i].gate + column * SizeOf(job.dtype), job.dtype);
      if (job.bias.rows.data != nullptr) {
        gates[i] += LoadValue(items[i].bias + column * SizeOf(job.bias.dtype), job.bias.dtype);
      }
    }
    const Pooled segment = Pooled::Of<1>(values.data(), gates.data());
    totals[column] = first == 0 ? segment : totals[column].MergedWith(segment);
  }
}

void KeepState(const CompressJob& job, const Span& span) {
  for (uint32_t position = job.FirstKept(span); position < span.end; ++position) {
    const Found found = job.state_table.Translate(span.sequence, position);
    if (!found.is_row) continue;
    const Item from = job.InputRow(span, position);
    const Item to = job.StateRow(found.index);
    std::memmove(to.kv, from.kv, job.row_bytes());
    std::memmove(to.gate, from.gate, job.row_bytes());
  }
}

}  // namespace

absl::Status CheckOnCpu(const CompressJob& job) {
  for (uint32_t i = 0; i < job.sequences; ++i) {
    KVCACHE_RETURN_IF_ERROR(CheckSpan(job, job.SpanOf(i)));
  }
  return absl::OkStatus();
}

void CompressOnCpu(const CompressJob& job) {
  std::vector<Pooled> totals(job.coding.dim);
  std::vector<float> row(job.coding.dim);
  for (uint32_t sequence = 0; sequence < job.sequences; ++sequence) {
    const Span span = job.SpanOf(sequence);
    for (uint32_t entry = job.WindowOf(span.start); entry < job.WindowOf(span.end); ++entry) {
      const Found target = job.FindEntry(span, entry);
      if (!target.is_row) continue;
      for (uint32_t first = 0; first < job.items(); first += kSegmentItems) {
        PoolSegment(job, span, entry, first, totals);
      }
      for (size_t column = 0; column < row.size(); ++column) row[column] = totals[column].Mean();
      ShapeRow(row, job.shaping, job.RopePosition(entry));
      EncodeRow(row, job.coding,
                {job.EntryAddress(target.index), 0, job.coding.scale.At(0), nullptr});
    }
    if (job.paged) KeepState(job, span);
  }
}

}  // namespace kvcache::internal
