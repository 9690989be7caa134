#pragma once

// The warps that find each step's rows, and start them on their way to L2. They take the block's
// steps in turn, so each has several steps' time to wait for its indices.

#include "attention/latent/tiles.cuh"
#include "attention/segments.cuh"

namespace kvcache::internal::attention::latent {

__device__ __forceinline__ VisibleRows RowsInReach(const QueryJob& queries, const SourceJob& source,
                                                   const SequenceQueries& sequence,
                                                   uint32_t token) {
  if (source.sparse) return VisibleRows::All(source.table.tokens);
  VisibleRows rows = queries.RowsSeen(source, source.LengthOf(sequence.index), sequence.first,
                                      sequence.end, token);
  rows.Clip(static_cast<int32_t>(source.table.tokens));
  return rows;
}

__device__ __forceinline__ uint32_t StepsOf(const VisibleRows& rows) {
  return cuda::CeilDiv(rows.count(), kStepRows);
}

// What a row that takes no part is decoded from, in any format.
__device__ const codec::Words<4> kZeroRow[2 * kWideKeyDim / 16] = {};

// For a slot, or -1. The row scale is still loading on return.
__device__ __forceinline__ RowPlace PlaceRow(const StoredRows& rows, int32_t slot,
                                             RowTerms& terms) {
  using enum PlaneKind;
  terms = {StaticScaleOrZero(rows.coding, 0), slot < 0 ? -INFINITY : 0};
  if (slot < 0) return {reinterpret_cast<const char*>(kZeroRow)};
  const codec::RowAddress row = rows.pages.Address(slot);
  const char* codes = row.planes[kCodes];
  if (rows.row_bytes[kRowScales] != 0) terms.scale = codec::Load<float>(row.planes[kRowScales]);
  if (rows.row_bytes[kBlockScales] != 0) PrefetchToL2(row.planes[kBlockScales]);
  if (rows.row_bytes[kRefinement] != 0) {
    PrefetchToL2(row.planes[kRefinement]);
    PrefetchToL2(row.planes[kRefinement] + 64);
  }
  // A tail comes soon after the codes.
  const uint32_t bytes = rows.row_bytes[kCodes] + rows.row_bytes[kTail];
#pragma unroll 1
  for (uint32_t at = 0; at < bytes; at += 64) PrefetchToL2(codes + at);
  return {codes, static_cast<int32_t>(row.planes[kBlockScales] - codes),
          static_cast<int32_t>(row.planes[kRefinement] - codes)};
}

// By one warp, for the `count`-th step of the block. A lane has two rows.
__device__ __forceinline__ void FindStep(const LatentRound& round, uint32_t s, uint32_t sequence,
                                         uint32_t token, const VisibleRows& rows, uint32_t step,
                                         uint32_t count, Shared& shared) {
  const SourceJob& source = round.job.sources[s];
  const uint32_t lane = threadIdx.x % 32;
  // Both rows' slots or page ids load together.
  const Indices& indices = source.table.entries;
  Indices::Halves loading[2];
  uint32_t rows_in_page[2];
#pragma unroll
  for (uint32_t y = 0; y < 2; ++y) {
    const uint32_t i = step * kStepRows + 32 * y + lane;
    const auto [entry, row] = source.table.rows_per_page.Divide(rows.At(i));
    rows_in_page[y] = row;
    loading[y] = {-1, -1};
    if (i < rows.count() && rows.Sees(rows.At(i)))
      loading[y] = indices.Begin(source.sparse ? token : sequence, entry);
  }
  RowTerms terms[2];
  RowPlace places[2];
#pragma unroll
  for (uint32_t y = 0; y < 2; ++y) {
    const Found found = Found::Within(indices.Value(loading[y]), source.table.num_pages);
    if (found.is_bad() && blockIdx.y == 0) round.job.queries.faults.BadIndex(found.index);
    const uint32_t slot =
        static_cast<uint32_t>(found.index) * source.table.rows_per_page.divisor() + rows_in_page[y];
    places[y] = PlaceRow(source.keys, found.is_row ? static_cast<int32_t>(slot) : -1, terms[y]);
  }
  const FinderTurn turn{count};
  turn.Of(shared.taken).Wait(turn.parity() ^ 1);
  FoundRows& found = shared.found_rows[turn.stage()];
#pragma unroll
  for (uint32_t y = 0; y < 2; ++y) {
    found.places[32 * y + lane] = places[y];
    found.terms[32 * y + lane] = terms[y];
  }
  if (lane == 0) found.coding = round.codings[s];
  turn.Of(shared.found).Arrive();
}

// A token's steps are those of each source in turn. A finder has few registers, so it keeps only
// its place among the segments from one step to the next.
__device__ __forceinline__ void FindSteps(const LatentRound& round, uint32_t finder,
                                          Shared& shared) {
  const AttentionJob& job = round.job;
  uint32_t from_token = 0;
  uint32_t earlier_steps = 0;  // Of the segments before that token.
#pragma unroll 1
  for (uint32_t count = finder;;) {
    const TokenSegment segment = shared.line.SegmentFrom(from_token);
    if (segment.steps == 0) return;
    if (count - earlier_steps >= segment.steps) {
      earlier_steps += segment.steps;
      from_token = segment.token + 1;
      continue;
    }
    const uint32_t token = round.first_token + segment.token;
    uint32_t step = segment.first_step + count - earlier_steps;
    uint32_t s = 0;
    VisibleRows rows;
#pragma unroll 1
    for (;; step -= StepsOf(rows), ++s) {
      rows =
          RowsInReach(job.queries, job.sources[s], job.queries.QueriesOf(segment.sequence), token);
      if (step < StepsOf(rows)) break;
    }
    FindStep(round, s, segment.sequence, token, rows, step, count, shared);
    count += kFinders;
  }
}

}  // namespace kvcache::internal::attention::latent
