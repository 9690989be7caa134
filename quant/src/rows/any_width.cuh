#pragma once

// Store and dequantize for rows whose width is no multiple of 16. A row stays inside one block.

#include "rows/any_width.h"
#include "rows/tiling.cuh"

namespace kvcache::internal {

template <class Spec, class Locator>
__global__ void __launch_bounds__(kMaxThreads)
    AnyWidthEncodeKernel(const __grid_constant__ EncodeArguments<Tiling, Locator> arguments,
                         cuda::Release release) {
  const auto& [tiling, job] = arguments.parts[Locator::kMostJobs == 1 ? 0 : blockIdx.z];
  const Coding& coding = job.coding;
  const Seat seat(tiling, job.grid);
  const char* source = job.source.rows.At(seat.id);
  const uint32_t first = seat.lane * codec::kChunkValues;
  const uint32_t step = seat.lanes * codec::kChunkValues;

  cuda::AwaitPreviousKernel(release);
  const auto ticket = job.target.Begin(seat.id);
  float row_max = 0;
  if constexpr (codec::Row<Spec>::kSpansRow) {
    row_max = MaxInRow(MaxOfChunks(job.source, source, coding.dim, first, step), seat);
  }
  const Found found = job.target.Finish(ticket);
  if (found.is_bad() && seat.reports() && job.reports_indices) coding.faults.BadIndex(found.index);
  if (!seat.has_row || !found.is_row) return;
  const LaneTarget target{job.target.Address(found.index, seat.id), first,
                          coding.scale.At(seat.id.head), nullptr};
  EncodeChunks<Spec>(job.source, source, row_max, coding, target, step);
}

template <class Spec, class Locator>
__global__ void __launch_bounds__(kMaxThreads)
    AnyWidthDecodeKernel(const __grid_constant__ DecodeArguments<Tiling, Locator> arguments,
                         cuda::Release release) {
  const auto& [tiling, job] = arguments;
  const Coding& coding = job.coding;
  const Seat seat(tiling, job.grid);

  cuda::AwaitPreviousKernel(release);
  if (!seat.has_row) return;
  const Found found = job.source.Find(seat.id);
  const float static_scale = coding.scale.At(seat.id.head);
  const bool readable = found.is_row && IsUsableScale(static_scale);
  if (found.is_bad() && seat.reports()) coding.faults.BadIndex(found.index);
  if (found.is_row && !readable && seat.lane == 0) coding.faults.BadScale();
  const codec::RowAddress row = job.source.Address(readable ? found.index : 0, seat.id);
  DecodeChunks<Spec>(row, readable, static_scale, job.target, job.target.rows.At(seat.id),
                     coding.dim, seat.lane * codec::kChunkValues, seat.lanes * codec::kChunkValues);
}

}  // namespace kvcache::internal
