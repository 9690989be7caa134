#pragma once

// The store kernel for channel tables and scale searches, with any Hadamard rotation. A thread
// walks two tokens a step, and its arithmetic is the CPU's, in the same order.
//
// Instructions limit it, and it has few warps. So the loop is nearly straight, and what is rare is
// done in rolled loops on shared memory, which cost the usual path no registers.

#include "rows/choice.h"
#include "rows/shared_row.cuh"
#include "rows/transposer.cuh"
#include "rows/usual_lane.cuh"

namespace kvcache::internal {

// A thread's 16 channels. There are no registers for the offsets, so they are in shared memory.
class ChannelDividers {
 public:
  __device__ __forceinline__ ChannelDividers(const ChannelRun<codec::kChunkValues>& run,
                                             float static_scale) {
    // Under a moderate scale, a value that Divide may miss by an ulp is far below the least code.
    usual_ = IsModerate(static_scale);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      usual_ = usual_ & IsModerate(run.scales[i]) & codec::IsFinite(run.offsets[i]);
      scales_[i] = run.scales[i];
      reciprocals_[i] = Reciprocal(run.scales[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) Offsets(i) = QuadOf(run.offsets, i);
  }

  // Whether Apply gives what ChannelMap::Apply would.
  __device__ __forceinline__ bool usual() const { return usual_; }

  // On a chunk of each of two tokens.
  __device__ __forceinline__ void Apply(float* x) const {
    float offsets[kCount];
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) SetQuad(offsets, i, Offsets(i));
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      x[i] = Divide(x[i] - offsets[i % kCount], scales_[i % kCount], reciprocals_[i % kCount]);
    }
  }

 private:
  static constexpr int kCount = codec::kChunkValues;

  __device__ __forceinline__ static float4& Offsets(int quad) {
    __shared__ float4 quads[kCount / 4][kWalkThreads];
    return quads[quad][threadIdx.x];
  }

  float scales_[kCount];
  float reciprocals_[kCount];
  bool usual_;
};

template <class Row>
inline constexpr uint32_t kFindsPerLane = FindsPerLane(Row::Codec::kTraits);

// Finds the rows of the thread's run, together with the other lanes of its group, and reports bad
// indices. The result is indexed by step, up to `length`. The whole warp calls this.
template <class Row, class Locator>
__device__ __forceinline__ const SharedRow<Row>* FindRun(const EncodeJob<Locator>& job,
                                                         const Walk::Run& run, uint32_t length) {
  constexpr uint32_t kFinds = kFindsPerLane<Row>;
  constexpr uint32_t kAtOnce = 4;
  __shared__ SharedRow<Row> rows[kWalkThreads * kFinds];
  const uint32_t group = EncodeGroupLanes(job.coding.dim);
  const uint32_t member = threadIdx.x & (group - 1);
  SharedRow<Row>* own = rows + (threadIdx.x - member) * kFinds;
  bool any_bad = false;
#pragma unroll 1
  for (uint32_t first = 0; first < length; first += kAtOnce * group) {
    decltype(job.target.Begin(run.first)) tickets[kAtOnce]{};
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      const uint32_t step = first + member + i * group;
      if (step < run.tokens) tickets[i] = job.target.Begin(run.RowAt(step));
    }
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      const uint32_t step = first + member + i * group;
      const Found found = job.target.Finish(tickets[i]);
      own[step] = SharedRow<Row>::Of(job.target.Address(found.index, run.RowAt(step)),
                                     found.is_row & (step < run.tokens));
      any_bad |= found.is_bad();
    }
  }
  if (any_bad && run.lane < group && run.first.head == 0 && job.reports_indices) {
#pragma unroll 1
    for (uint32_t step = member; step < run.tokens; step += group) {
      const Found found = job.target.Finish(job.target.Begin(run.RowAt(step)));
      if (found.is_bad()) job.coding.faults.BadIndex(found.index);
    }
  }
  return own;
}

// In the place of ChannelDividers::Apply, for channels that are not usual. `rows` are the tokens'.
template <class Row, class Locator>
__device__ __forceinline__ void MapUnusualChannels(float* x, const EncodeJob<Locator>& job,
                                                   const Walk& walk, const SharedRow<Row>* rows) {
  constexpr uint32_t kChunk = codec::kChunkValues;
  const Walk::Run run = walk.RunOf(job.grid, blockIdx.x * kWalkThreads + threadIdx.x);
  const Transposer transposer;
  transposer.PutOwn(x);
  bool usable = true;
#pragma unroll 1
  for (uint32_t i = 0; i < 2 * kChunk; ++i) {
    usable &= job.channels.template Apply<1, false>(transposer.Own(i / kChunk, i % kChunk),
                                                    run.first.head, run.lane * kChunk + i % kChunk);
    if (i % kChunk == kChunk - 1 && !usable && rows[i / kChunk].is_row()) {
      job.coding.faults.BadScale();
    }
  }
  transposer.GetOwn(x);
}

template <class Spec, class Locator, ScaleSearch kSearch>
__global__ void __launch_bounds__(kWalkThreads, 4)
    WalkingEncodeKernel(const __grid_constant__ EncodeArguments<Walk, Locator> arguments,
                        cuda::Release release) {
  using Row = codec::Row<Spec>;
  constexpr int kChunk = codec::kChunkValues;
  const auto& [walk, job] = arguments.parts[Locator::kMostJobs == 1 ? 0 : blockIdx.z];
  const Coding& coding = job.coding;
  const Walk::Run run = walk.RunOf(job.grid, blockIdx.x * kWalkThreads + threadIdx.x);

  cuda::AwaitPreviousKernel(release);
  const uint32_t length = __reduce_max_sync(cuda::kFullWarp, run.tokens);
  if (length == 0) return;
  codec::Words<kChunk / 2> packed[2]{};
  const char* source = job.source.rows.At(run.first) + run.lane * sizeof(packed[0]);
  const auto load = [&](uint32_t step) {
#pragma unroll
    for (int i = 0; i < 2; ++i, source += job.source.rows.inner) {
      if (step + i < run.tokens) packed[i] = codec::Load<codec::Words<kChunk / 2>>(source);
    }
  };
  load(0);
  const float static_scale = Row::kHasStaticScale ? coding.scale.At(run.first.head) : 1;
  const auto tables = job.channels.template Load<kChunk>(run.first.head, run.lane * kChunk);
  const SharedRow<Row>* own_rows = FindRun<Row>(job, run, length) + threadIdx.x % 2;
  const uint32_t tile_gap = job.target.Address(0, run.first).tile_gap;
  const ChannelDividers channels(tables, static_scale);
  const Transposer transposer;

  // The common case has a loop of its own, with nothing to look up or branch on.
  const auto walk_run = [&]<bool kCommon>() {
    constexpr float kInverseRootOf128 = 0.08838834764831845F;
    const float hadamard_scale = kCommon ? kInverseRootOf128 : coding.rotator.hadamard_scale;
#pragma unroll 1
    for (uint32_t step = 0; step < length; step += 2) {
      Lane<2> lane;
      if (kCommon || job.source.dtype == DType::kBf16) {
        codec::Unpack<DType::kBf16, kChunk, false>(packed[0].word, lane.x);
        codec::Unpack<DType::kBf16, kChunk, false>(packed[1].word, lane.x + kChunk);
      } else {
        codec::Unpack<DType::kFp16, kChunk, false>(packed[0].word, lane.x);
        codec::Unpack<DType::kFp16, kChunk, false>(packed[1].word, lane.x + kChunk);
      }
      // nvcc would unpack after the next loads, and copy each register to keep it until then.
#pragma unroll
      for (float& value : lane.x) asm volatile("" : "+f"(value)::"memory");
      load(step + 2);

      __syncwarp();
      if (kCommon || channels.usual()) {
        channels.Apply(lane.x);
      } else {
        MapUnusualChannels(lane.x, job, walk, own_rows - threadIdx.x % 2 + step);
      }
      transposer.Rotate(lane.x, kCommon ? 128 : coding.rotator.size);
      transposer.Get(0, hadamard_scale, lane);
      lane.row_max = Row::kSpansRow ? codec::MaxMagnitude<2>(lane.block_max) : 0;
      for (uint32_t distance = 2; Row::kSpansRow && distance < walk.row_lanes.divisor();
           distance *= 2) {
        lane.row_max = codec::MaxMagnitude(
            lane.row_max, __shfl_xor_sync(cuda::kFullWarp, lane.row_max, distance));
      }

      const SharedRow<Row> row = own_rows[step];
      const LaneTarget target{row.Address(tile_gap), run.lane / 2 * Lane<2>::kValues, static_scale,
                              nullptr};
      // A thorough search has no registers for two chunks at once.
      constexpr bool kByChunk = kSearch == ScaleSearch::kThorough;
      uint32_t left = row.is_row() ? 0b11 : 0;
      if constexpr (!kByChunk) {
        left = StoreAsUsual<Spec, kSearch>(lane, coding, target, row.is_row());
      }
#pragma unroll 1
      for (; left != 0; left &= left - 1) {
        const uint32_t which = 1 - left % 2;
        const LaneTarget own{target.row, target.column + which * kChunk, static_scale, nullptr};
        Lane<1> chunk{.row_max = lane.row_max};
        transposer.Get(which, hadamard_scale, chunk);
        if (kByChunk && StoreAsUsual<Spec, kSearch>(chunk, coding, own) == 0) continue;
        EncodeLane<Spec, kSearch != ScaleSearch::kNone>(chunk, coding, own);
      }
    }
  };
  if constexpr (kSearch != ScaleSearch::kThorough && Row::kSearchable) {
    const bool common =
        job.source.dtype == DType::kBf16 && coding.rotator.size == 128 && channels.usual();
    if (__all_sync(cuda::kFullWarp, common)) return walk_run.template operator()<true>();
  }
  walk_run.template operator()<false>();
}

}  // namespace kvcache::internal
