#pragma once

// The one kernel family behind paged store and dense quantize.

#include "rows/choice.h"
#include "rows/encode_steps.cuh"

namespace kvcache::internal {

template <class Spec, EncodeMode kMode>
inline constexpr int kChunksPerLane = ChunksPerLane(Spec::kTraits, Spec::kPacking, kMode);

// Keeping a tail's NaNs would cost a lane of two chunks over 64 registers. 0 leaves it to nvcc.
template <class Spec, EncodeMode kMode>
inline constexpr int kLeastBlocks =
    kMode == EncodeMode::kPlain && kChunksPerLane<Spec, kMode> == 2 && Spec::kPacking.tail != 0 ? 4
                                                                                                : 0;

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

template <class Locator>
struct EncodeArguments {
  struct {
    Tiling tiling;
    EncodeJob<Locator> job;
  } parts[Locator::kMostJobs];  // By blockIdx.z.
};

template <class Spec, class Locator, EncodeMode kMode>
__global__ void __launch_bounds__(kMaxThreads, kLeastBlocks<Spec, kMode>)
    EncodeKernel(const __grid_constant__ EncodeArguments<Locator> arguments,
                 cuda::Release release) {
  using Row = codec::Row<Spec>;
  constexpr bool kGeneral = kMode == EncodeMode::kGeneral;
  constexpr int kChunks = kChunksPerLane<Spec, kMode>;
  constexpr int kValues = Lane<kChunks>::kValues;
  const auto& [tiling, job] = arguments.parts[Locator::kMostJobs == 1 ? 0 : blockIdx.z];
  const Coding& coding = job.coding;
  const Seat seat(tiling, job.grid);
  const char* source = job.source.rows.At(seat.id);

  if (StartsEarly(tiling)) {
    job.target.Prefetch(seat.id);
    PrefetchToL2(source + min(seat.lane * kValues, coding.dim - 1) * job.source.value_stride);
  }
  cuda::AwaitPreviousKernel(release);
  const auto ticket = job.target.Begin(seat.id);
  const float static_scale = Row::kHasStaticScale ? coding.scale.At(seat.id.head) : 1;

  const int64_t position = kGeneral ? job.PositionOf(seat.id) : 0;

  // A scale that spans tiles makes each of them read the others first, and its own last.
  Lane<kChunks> lane;
  float own_max = 0;
  uint32_t column = 0;
  bool usable_channels = true;
  const uint32_t passes = kGeneral && Row::kSpansRow ? tiling.tiles : 1;
  for (uint32_t pass = passes; pass-- > 0;) {
    const uint32_t tile =
        blockIdx.y + pass - (blockIdx.y + pass >= tiling.tiles ? tiling.tiles : 0);
    column = (tile * seat.lanes + seat.lane) * kValues;
    const bool in_row = column < coding.dim;
    LoadLane<kMode, kValues, Row::kKeepsNan>(job.source, source, in_row ? column : 0,
                                             coding.rotator, lane.x);
    if constexpr (kGeneral) {
      ShapeLane<kChunks, true>(lane.x, job, source, column, position, seat);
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
  lane.row_max = Row::kSpansRow ? MaxInRow(own_max, seat) : 0;

  const Found found = job.target.Finish(ticket);
  if (!seat.has_row || column >= coding.dim) return;
  if (!found.is_row) {
    if (found.is_bad() && seat.reports() && job.reports_indices) {
      coding.faults.BadIndex(found.index);
    }
    return;
  }
  if (kGeneral && !job.shaping.Covers(position)) {
    if (seat.reports()) coding.faults.BadIndex(position);
    return;
  }
  if (!usable_channels) coding.faults.BadScale();
  char* clip_mask = kGeneral && job.clip_mask.data != nullptr ? job.clip_mask.At(seat.id) : nullptr;
  EncodeLane<Spec, kGeneral>(
      lane, coding, {job.target.Address(found.index, seat.id), column, static_scale, clip_mask});
}

template <class Spec, class Locator>
int LaunchEncode(std::span<const EncodeJob<Locator>> jobs, const EncodeChoice& choice,
                 cuda::Queue queue) {
  using enum EncodeMode;
  EncodeArguments<Locator> arguments;
  for (size_t i = 0; i < std::min<size_t>(jobs.size(), Locator::kMostJobs); ++i) {
    arguments.parts[i] = {choice.tilings[i], jobs[i]};
  }
  if (choice.mode == kPlain) {
    return cuda::Launch<EncodeKernel<Spec, Locator, kPlain>>(choice.shape, queue, arguments);
  }
  if constexpr (codec::Row<Spec>::kScaled) {
    if (choice.mode == kHadamard) {
      return cuda::Launch<EncodeKernel<Spec, Locator, kHadamard>>(choice.shape, queue, arguments);
    }
  }
  return cuda::Launch<EncodeKernel<Spec, Locator, kGeneral>>(choice.shape, queue, arguments);
}

}  // namespace kvcache::internal
