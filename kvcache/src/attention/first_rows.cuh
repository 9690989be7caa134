#pragma once

// The bus is idle while the prepare kernel runs. So a spare warp of each block guesses where the
// block will start, and prefetches those rows into L2. The guess is right for any lengths, if each
// sequence has one span. It reads before the wait, so it may see stale indices, and is only a hint.

#include "attention/kernels.h"
#include "cuda/launch.cuh"

namespace kvcache::internal::attention {

__device__ __forceinline__ void PrefetchFirstRows([[maybe_unused]] const TunedRound& tuned) {
#if __CUDA_ARCH__ >= 900
  const auto& [queries, source, round] = tuned.work;
  const Tiling& tiling = round.tiling;
  const PageTable& table = source.table;
  const RowFilter& filter = source.filter;
  if (tuned.stage.guessed_rows == 0) return;
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t step_shift = __ffs(tiling.step_rows) - 1;
  const auto first_row_of = [&](uint32_t length) {
    const uint32_t seen = filter.window - filter.recent + queries.tokens_each - 1;
    const uint32_t first = filter.window != 0 && length > seen ? length - seen : 0;
    return max(first, filter.first) & ~(tiling.row_alignment - 1);
  };
  const auto cost_of = [&](uint32_t length) {
    const uint32_t rows = length - first_row_of(length) + tiling.step_rows - 1;
    return length > filter.first ? tiling.span_steps + (rows >> step_shift) : 0;
  };

  // A lane has a run of sequences. Their lengths leave out the recent rows that it skips.
  constexpr uint32_t kMostEach = kMostRoundTokens / 32;
  const uint32_t each = cuda::CeilDiv(queries.sequences, 32);
  uint32_t lengths[kMostEach];
#pragma unroll
  for (uint32_t i = 0; i < kMostEach; ++i) {
    const uint32_t sequence = lane * each + i;
    const bool exists = i < each && sequence < queries.sequences;
    lengths[i] = exists ? Indices::LoadHalf<true>(source.lengths.AddressOf(0, sequence)) : 0;
  }
  uint32_t own_cost = 0;
#pragma unroll
  for (uint32_t i = 0; i < kMostEach && i < each; ++i) {
    lengths[i] -= min(lengths[i], filter.recent);
    own_cost += cost_of(lengths[i]);
  }
  uint32_t end = own_cost;
  for (uint32_t distance = 1; distance < 32; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(cuda::kFullWarp, end, distance);
    if (lane >= distance) end += earlier;
  }
  const uint32_t line_length = __shfl_sync(cuda::kFullWarp, end, 31);
  const uint32_t from = blockIdx.x * InWholeSpans(cuda::CeilDiv(line_length, tiling.blocks),
                                                  line_length, queries.sequences);
  const uint32_t owners = __ballot_sync(cuda::kFullWarp, end > from);
  if (owners == 0) return;

  uint32_t sequence = lane * each;
  uint32_t into_span = from - (end - own_cost);
  uint32_t length = lengths[0];
#pragma unroll
  for (uint32_t i = 1; i < kMostEach && i < each && into_span >= cost_of(length); ++i) {
    into_span -= cost_of(length);
    length = lengths[i];
    ++sequence;
  }
  const uint32_t steps = into_span - min(into_span, tiling.span_steps);
  const auto of_owner = [&](uint32_t value) {
    return __shfl_sync(cuda::kFullWarp, value, __ffs(owners) - 1);
  };
  const uint32_t first = of_owner(first_row_of(length) + (steps << step_shift));
  sequence = of_owner(sequence);
  length = min(of_owner(length), table.tokens);

  // A lane has one plane of one of the first three pages.
  const uint32_t page_rows = table.rows_per_page.divisor();
  const uint32_t entry = table.rows_per_page.Divide(first).quotient + lane / (2 * kPlaneKinds);
  const uint32_t from_row = max(first, entry * page_rows);
  const uint32_t to_row = min(first + tuned.stage.guessed_rows, (entry + 1) * page_rows);
  const StoredRows& rows = lane % 2 == 0 ? source.keys : source.values;
  const PlanePlace place = rows.pages.planes.items[lane / 2 % kPlaneKinds];
  if (from_row >= min(to_row, length) || place.row_stride == 0 || sequence >= table.sequences)
    return;
  const uint32_t page = Indices::LoadHalf<true>(table.entries.AddressOf(sequence, entry));
  if (page >= table.num_pages) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                   rows.pages.PageAt(page) + place.OffsetOf(from_row - entry * page_rows, 0)),
               "r"((to_row - from_row) * place.row_stride));
#endif
}

}  // namespace kvcache::internal::attention
