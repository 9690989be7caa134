#pragma once

// Paged and dense dequantize, with a row for each thread. A lane decodes kPieces runs of 8 values,
// a row's width of lanes apart, so that each store of a warp is contiguous.

#include "rows/choice.h"
#include "rows/rotate.cuh"
#include "rows/tiling.cuh"

namespace kvcache::internal {

template <DecodeMode kMode>
inline constexpr int kPiecesPerLane = PiecesPerLane(kMode);

// For cold pages, a load whose result is dropped measures faster than a prefetch instruction.
__device__ __forceinline__ void Touch(const char* address) {
  asm volatile("{ .reg .b32 unused; ld.volatile.global.u8 unused, [%0]; }" ::"l"(address));
}

// Pulls a lane's share of a row into L2.
template <class Row>
__device__ __forceinline__ void WarmUp(const codec::RowAddress& row, uint32_t lane,
                                       uint32_t column) {
  if (lane % 2 == 0) {
    Touch(Row::InTail(column) ? Row::Tail(row, column) : Row::Codes(row, column));
  }
  if (lane != 0) return;
  if (Row::kHasBlocks) Touch(Row::BlockScale(row, 0));
  if (Row::kHasRowScale) Touch(row.planes[PlaneKind::kRowScales]);
}

template <class Spec, class Locator, DecodeMode kMode>
__global__ void __launch_bounds__(kMaxThreads)
    DecodeKernel(const __grid_constant__ DecodeArguments<Tiling, Locator> arguments,
                 cuda::Release release) {
  using Row = codec::Row<Spec>;
  constexpr bool kGeneral = kMode == DecodeMode::kGeneral;
  constexpr int kPieces = kPiecesPerLane<kMode>;
  const auto& [tiling, job] = arguments;
  const Coding& coding = job.coding;
  const Seat seat(tiling, job.grid);
  char* target = job.target.rows.At(seat.id);
  const uint32_t step = seat.lanes * codec::kPieceValues;
  const uint32_t first_column = blockIdx.y * kPieces * step + seat.lane * codec::kPieceValues;

  if (StartsEarly(tiling)) {
    const uint32_t column = (blockIdx.y * seat.lanes + seat.lane) * kPieces * codec::kPieceValues;
    if (const Found guess = job.source.Guess(seat.id); guess.is_row && column < coding.dim) {
      WarmUp<Row>(job.source.Address(guess.index, seat.id), seat.lane, column);
    }
  }
  cuda::AwaitPreviousKernel(release);
  const Found found = job.source.Find(seat.id);
  const float static_scale = Row::kHasStaticScale ? coding.scale.At(seat.id.head) : 1;
  const bool readable = found.is_row && IsUsableScale(static_scale);

  // Zero bits decode to zeros in every format, so padding needs no path of its own.
  typename Row::Loaded loaded[kPieces];
  float scale = 0;
  if (readable) {
    const codec::RowAddress row = job.source.Address(found.index, seat.id);
    scale = Row::LoadOuterScale(row, static_scale);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint32_t column = min(first_column + i * step, coding.dim - codec::kPieceValues);
      loaded[i] = Row::LoadPiece(row, column, coding.block_shift);
    }
  } else if (found.is_bad()) {
    if (seat.reports()) coding.faults.BadIndex(found.index);
  } else if (found.is_row && seat.has_row && first_column == 0) {
    coding.faults.BadScale();
  }

#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const uint32_t column = first_column + i * step;
    float values[codec::kPieceValues];
    Row::Decode(loaded[i], column, scale, values);
    if constexpr (kGeneral) Rotate<codec::kPieceValues, true>(values, coding.rotator);
    if (!seat.has_row || column >= coding.dim) continue;
    if constexpr (kGeneral) {
      if (readable && job.channels.given() &&
          !job.channels.template Apply<codec::kPieceValues, true>(values, seat.id.head, column)) {
        coding.faults.BadScale();
      }
    }
    if (Row::InTail(column)) {
      StoreValues<codec::kPieceValues, kGeneral, true>(job.target, target, column, values);
    } else {
      StoreValues<codec::kPieceValues, kGeneral, !Row::kScaled>(job.target, target, column, values);
    }
  }
}

}  // namespace kvcache::internal
