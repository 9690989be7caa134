#pragma once

// The dequantize kernel that undoes a Hadamard rotation and channel tables, in the CPU's order.
//
// A group of 4 or 8 lanes covers 64 or 128 columns. Each lane has a piece in both halves of those,
// so a store of the group is contiguous and the widest butterfly needs no shuffle. Each lane also
// finds one of the group's tokens for all, and starts that row on its way to L2.

#include "rows/choice.h"
#include "rows/rotate.cuh"

namespace kvcache::internal {

// `x` is a lane's two pieces.
template <uint32_t kGroup>
__device__ __forceinline__ void UndoHadamard(float* x, const Rotator& rotator) {
  constexpr uint32_t kPiece = codec::kPieceValues;
#pragma unroll
  for (int distance = 1; distance < kPiece; distance *= 2) Butterflies<2 * kPiece>(x, distance);
  if (rotator.size == 2 * kPiece * kGroup) {
#pragma unroll
    for (int distance = 1; distance < kGroup; distance *= 2) {
      ButterfliesAcrossLanes<2 * kPiece>(x, distance);
    }
    Butterflies<2 * kPiece>(x, kPiece);
  } else {
#pragma unroll 1
    for (int distance = 1; distance * kPiece < rotator.size; distance *= 2) {
      ButterfliesAcrossLanes<2 * kPiece>(x, distance);
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kPiece; ++i) x[i] *= rotator.hadamard_scale;
}

// Where a group's columns are in one stored row. Padding has no codes.
struct alignas(16) GroupPlanes {
  char* codes;
  char* block_scales;
  float outer_scale;
};

template <DType kType, uint32_t kGroup>
__device__ __forceinline__ void StorePieces(char* first, const float* x) {
  constexpr int kPiece = codec::kPieceValues;
  StoreVector<kType, kPiece, false>(first, x);
  StoreVector<kType, kPiece, false>(first + kGroup * kPiece * SizeOf(kType), x + kPiece);
}

template <class Spec, class Locator, uint32_t kGroup>
__global__ void __launch_bounds__(kWalkThreads, 5)
    WalkingDecodeKernel(const __grid_constant__ DecodeArguments<Walk, Locator> arguments,
                        cuda::Release release) {
  using Row = codec::Row<Spec>;
  static_assert(!Row::kHasTail && !Row::kRefined && !Row::kMicroscaled);
  constexpr int kPiece = codec::kPieceValues;
  const auto& [walk, job] = arguments;
  const Coding& coding = job.coding;
  const Walk::Run run = walk.RunOf(job.grid, blockIdx.x * kWalkThreads + threadIdx.x);
  const uint32_t head = run.first.head;
  const uint32_t member = threadIdx.x % kGroup;
  const uint32_t group_column = run.lane / kGroup * (2 * kGroup * kPiece);
  const uint32_t columns[2] = {group_column + member * kPiece,
                               group_column + (member + kGroup) * kPiece};
  char* target = job.target.rows.At(run.first) + columns[0] * job.target.value_stride;

  cuda::AwaitPreviousKernel(release);
  const float static_scale = Row::kHasStaticScale ? coding.scale.At(head) : 1;
  const ChannelRun<kPiece> channels[2] = {job.channels.template Load<kPiece>(head, columns[0]),
                                          job.channels.template Load<kPiece>(head, columns[1])};
  Found found{};
  if (member < run.tokens) found = job.source.Find(run.RowAt(member));
  const bool readable = found.is_row && IsUsableScale(static_scale);
  const codec::RowAddress own_row = job.source.Address(found.index, run.RowAt(member));
  __shared__ GroupPlanes found_rows[kWalkThreads];
  GroupPlanes own{};
  if (readable) {
    own = {Row::Codes(own_row, group_column),
           Row::BlockScale(own_row, group_column >> Row::kBlockShift),
           Row::LoadOuterScale(own_row, static_scale)};
    PrefetchToL2(own.codes);
    if (Row::kCodeBits == 8 && kGroup == 8) PrefetchToL2(own.codes + 64);
    if (Row::kHasBlocks) PrefetchToL2(own.block_scales);
  } else if (found.is_row && group_column == 0) {
    coding.faults.BadScale();
  } else if (found.is_bad() && group_column + head == 0) {
    coding.faults.BadIndex(found.index);
  }
  found_rows[threadIdx.x] = own;
  __syncwarp();
  const bool usable_channels = channels[0].Usable() && channels[1].Usable();

  // Zero bits decode to zeros in every format, so padding needs no path of its own.
  typename Row::Loaded pieces[2];
  float scale = 0;
  bool has_row = false;
  const auto load = [&](uint32_t step) {
    const GroupPlanes planes = found_rows[threadIdx.x - member + step];
    const codec::RowAddress row{{{planes.codes, planes.block_scales}}, own_row.tile_gap};
    has_row = planes.codes != nullptr;
    scale = planes.outer_scale;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pieces[i] = has_row ? Row::LoadPiece(row, (threadIdx.x % kGroup + i * kGroup) * kPiece)
                          : typename Row::Loaded{};
    }
  };

  load(0);
#pragma unroll 1
  for (uint32_t step = 0; step < walk.length; ++step, target += job.target.rows.inner) {
    float x[2 * kPiece];
#pragma unroll
    for (int i = 0; i < 2; ++i) Row::Decode(pieces[i], columns[i], scale, x + i * kPiece);
    const bool has_channels = has_row && job.channels.given();
    if (step + 1 < walk.length) load(step + 1);
    if (coding.rotator.size != 0) UndoHadamard<kGroup>(x, coding.rotator);
    if (has_channels && usable_channels) {
#pragma unroll
      for (int i = 0; i < 2 * kPiece; ++i) {
        x[i] = channels[i / kPiece].template Map<true>(x[i], i % kPiece);
      }
    } else if (has_channels) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (!job.channels.template ApplySlowly<kPiece, true>(x + i * kPiece, head, columns[i])) {
          coding.faults.BadScale();
        }
      }
    }
    if (step >= run.tokens) continue;
    if (job.target.dtype == DType::kBf16) {
      StorePieces<DType::kBf16, kGroup>(target, x);
    } else if (job.target.dtype == DType::kFp16) {
      StorePieces<DType::kFp16, kGroup>(target, x);
    } else {
      StorePieces<DType::kFp32, kGroup>(target, x);
    }
  }
}

}  // namespace kvcache::internal
