#pragma once

// Paged store and dense quantize, with a row for each thread.

#include "rows/choice.h"
#include "rows/encode_steps.cuh"
#include "rows/usual_lane.cuh"

namespace kvcache::internal {

template <class Spec, EncodeMode kMode>
inline constexpr int kChunksPerLane = ChunksPerLane(Spec::kTraits, Spec::kPacking, kMode);

// Keeping a tail's NaNs would cost a plain lane of two chunks over 64 registers, and tables a
// shaped one over 80. 0 leaves it to nvcc.
template <class Spec, EncodeMode kMode>
constexpr int LeastBlocks() {
  if (kMode == EncodeMode::kShaped) return 3;
  const bool has_tail = Spec::kPacking.tail != 0;
  return kMode == EncodeMode::kPlain && kChunksPerLane<Spec, kMode> == 2 && has_tail ? 4 : 0;
}

template <EncodeMode kMode, int kValues, bool kKeepNan>
__device__ __forceinline__ void LoadLane(const ValueRows& source, const char* row, uint32_t column,
                                         const Rotator& rotator, float* x) {
  if constexpr (kMode == EncodeMode::kHadamard && kValues == 32) {
    if (rotator.size == 128 && source.dtype == DType::kBf16) {
      return Hadamard128<DType::kBf16>(row + 2 * column, rotator, x);
    }
    if (rotator.size == 128 && source.dtype == DType::kFp16) {
      return Hadamard128<DType::kFp16>(row + 2 * column, rotator, x);
    }
  }
  LoadValues<kValues, kMode == EncodeMode::kGeneral, kKeepNan>(source, row, column, x);
  if constexpr (kMode == EncodeMode::kHadamard) Hadamard<kValues>(x, rotator);
}

template <class Spec, class Locator, EncodeMode kMode>
__global__ void __launch_bounds__(kMaxThreads, LeastBlocks<Spec, kMode>())
    EncodeKernel(const __grid_constant__ EncodeArguments<Tiling, Locator> arguments,
                 cuda::Release release) {
  using Row = codec::Row<Spec>;
  constexpr bool kGeneral = kMode == EncodeMode::kGeneral;
  constexpr bool kShapes = kGeneral || kMode == EncodeMode::kShaped;
  constexpr bool kInWarps = kMode == EncodeMode::kOddChunks;
  constexpr int kChunks = kChunksPerLane<Spec, kMode>;
  constexpr int kValues = Lane<kChunks>::kValues;
  const auto& [tiling, job] = arguments.parts[Locator::kMostJobs == 1 ? 0 : blockIdx.z];
  const Coding& coding = job.coding;
  const Seat seat(tiling, job.grid, kInWarps);
  const char* source = job.source.rows.At(seat.id);

  if (StartsEarly(tiling)) {
    job.target.Prefetch(seat.id);
    PrefetchToL2(source + min(seat.lane * kValues, coding.dim - 1) * job.source.value_stride);
  }
  cuda::AwaitPreviousKernel(release);
  const auto ticket = job.target.Begin(seat.id);
  const float static_scale = Row::kHasStaticScale ? coding.scale.At(seat.id.head) : 1;
  Indices::Halves position_ticket{};
  if (kShapes && job.shaping.has_rope()) {
    position_ticket = job.positions.Begin(seat.id.outer, seat.id.inner);
  }

  // These modes have too few loads in flight to wait for DRAM, so a later block's come from L2.
  if constexpr (kMode == EncodeMode::kShaped || kInWarps) {
    if (tiling.tokens_ahead < job.grid.inner.divisor() - seat.id.inner) {
      const RowId ahead{seat.id.outer, seat.id.inner + tiling.tokens_ahead, seat.id.head};
      PrefetchToL2(source + tiling.tokens_ahead * job.source.rows.inner +
                   min(seat.lane * kValues, coding.dim - 1) * job.source.value_stride);
      if (kShapes && job.shaping.has_rope()) {
        job.target.Prefetch(ahead);
        PrefetchToL2(job.positions.AddressOf(ahead.outer, ahead.inner));
      }
    }
  }

  // A scale that spans tiles makes each of them read the others first, and its own last.
  Lane<kChunks> lane;
  float own_max = 0;
  uint32_t column = 0;
  int64_t position = 0;
  bool usable_channels = true;
  const uint32_t passes = kGeneral && Row::kSpansRow ? tiling.tiles : 1;
  for (uint32_t pass = passes; pass-- > 0;) {
    const uint32_t tile =
        blockIdx.y + pass - (blockIdx.y + pass >= tiling.tiles ? tiling.tiles : 0);
    column = (tile * seat.lanes + seat.lane) * kValues;
    const bool in_row = column < coding.dim;
    LoadLane<kMode, kValues, Row::kKeepsNan>(job.source, source, in_row ? column : 0,
                                             coding.rotator, lane.x);
    if constexpr (kShapes) {
      position = job.positions.Value(position_ticket);
      if constexpr (!kGeneral) PrefetchRope(job.shaping, position, coding.dim);
      ShapeLane<kChunks, kGeneral>(lane.x, job, source, column, position, seat);
      if constexpr (!kGeneral) AwaitRopePrefetch();
    }
    if constexpr (kGeneral) {
      usable_channels = !in_row || !job.channels.given() ||
                        job.channels.template Apply<kValues, false>(lane.x, seat.id.head, column);
      Rotate<kValues, false>(lane.x, coding.rotator);
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      lane.block_max[i] =
          codec::MaxMagnitude<codec::kChunkValues>(lane.x + i * codec::kChunkValues);
      if (in_row) own_max = codec::MaxMagnitude(own_max, lane.block_max[i]);
    }
  }
  ShareBlockMax<Spec>(lane, Row::BlockShift(coding.block_shift));
  lane.row_max = 0;
  if constexpr (Row::kSpansRow) {
    lane.row_max = kInWarps ? MaxInWarpRow(own_max, seat) : MaxInRow(own_max, seat);
  }

  const Found found = job.target.Finish(ticket);
  if (!seat.has_row || column >= coding.dim) return;
  if (!found.is_row) {
    if (found.is_bad() && seat.reports() && job.reports_indices) {
      coding.faults.BadIndex(found.index);
    }
    return;
  }
  if (kShapes && !job.shaping.Covers(position)) {
    if (seat.reports()) coding.faults.BadIndex(position);
    return;
  }
  if (!usable_channels) coding.faults.BadScale();
  char* clip_mask = kGeneral && job.clip_mask.data != nullptr ? job.clip_mask.At(seat.id) : nullptr;
  const LaneTarget target{job.target.Address(found.index, seat.id), column, static_scale,
                          clip_mask};
  if constexpr (kInWarps) {
    if (StoreAsUsual<Spec>(lane, coding, target) == 0) return;
  }
  EncodeLane<Spec, kGeneral>(lane, coding, target);
}

}  // namespace kvcache::internal
