// The first blocks of the grid keep state, and each of the rest (or each cluster) makes one entry.
// The grid depends only on the shapes, so one captured graph serves every step.

#include "compress/assign.cuh"
#include "compress/pool.cuh"
#include "compress/prefetch.cuh"
#include "rows/encode_steps.cuh"

namespace kvcache::internal {
namespace {

struct CompressArguments {
  CompressJob job;
  uint32_t lanes;  // That encode a row: a power of two.
  uint32_t state_blocks;
  codec::Divider state_blocks_per_sequence;
};

__device__ __forceinline__ void KeepState(const CompressArguments& arguments) {
  const CompressJob& job = arguments.job;
  const auto [sequence, share] = arguments.state_blocks_per_sequence.Divide(blockIdx.x);
  if (sequence >= job.sequences) return;
  const Span span = job.SpanOf(sequence);
  if (!span.valid && share + threadIdx.x == 0) {
    job.coding.faults.BadIndex(job.offsets.At(0, sequence + 1));
  }
  for (uint32_t position = job.FirstKept(span) + share; position < span.end;
       position += arguments.state_blocks_per_sequence.divisor()) {
    const Item from = job.InputRow(span, position);
    const uint32_t step = blockDim.x * sizeof(uint4);
    for (uint32_t first = threadIdx.x * sizeof(uint4); first < job.row_bytes(); first += 2 * step) {
      // The row and its page are loaded together.
      uint4 held[2][2]{};
#pragma unroll
      for (uint32_t i = 0; i < 2; ++i) {
        if (first + i * step >= job.row_bytes()) break;
        held[i][0] = codec::Load<uint4>(from.kv + first + i * step);
        held[i][1] = codec::Load<uint4>(from.gate + first + i * step);
      }
      const Found found = job.state_table.Translate(sequence, position);
      if (found.is_bad() && first == 0) job.coding.faults.BadIndex(found.index);
      if (!found.is_row) break;
      const Item to = job.StateRow(found.index);
#pragma unroll
      for (uint32_t i = 0; i < 2; ++i) {
        if (first + i * step >= job.row_bytes()) break;
        codec::Store(to.kv + first + i * step, held[i][0]);
        codec::Store(to.gate + first + i * step, held[i][1]);
      }
    }
  }
}

template <class Spec, bool kAllOptions>
__device__ __forceinline__ void EncodeEntry(Lane<1>& lane, const RowLanes& seat, bool stores,
                                            const Coding& coding, const LaneTarget& target) {
  using Row = codec::Row<Spec>;
  const float own_max = stores ? lane.block_max[0] : 0;
  ShareBlockMax<Spec>(lane, Row::BlockShift(coding.block_shift));
  lane.row_max = Row::kSpansRow ? MaxInRow(own_max, seat) : 0;
  if (stores) EncodeLane<Spec, kAllOptions>(lane, coding, target);
}

// Without kAllOptions there is no scale search and no matrix of the caller's.
// The format is chosen at run time: this stage is small beside the pooling, which every format
// shares.
template <bool kAllOptions>
__device__ __forceinline__ void FinishEntry(const CompressArguments& arguments, const float* row,
                                            const Shaping& shaping, int64_t position,
                                            const codec::RowAddress& address) {
  const CompressJob& job = arguments.job;
  const Coding& coding = job.coding;
  const RowLanes seat{arguments.lanes, threadIdx.x & (arguments.lanes - 1),
                      threadIdx.x >> (__ffs(arguments.lanes) - 1)};
  const uint32_t column = threadIdx.x * codec::kChunkValues;
  const bool stores = column < coding.dim;
  Lane<1> lane;
  LoadVector<DType::kFp32, codec::kChunkValues, true>(
      reinterpret_cast<const char*>(row + (stores ? column : 0)), lane.x);
  TransformChunk<kAllOptions>(lane.x, column, position, seat, shaping, coding);
  lane.block_max[0] = codec::MaxMagnitude<codec::kChunkValues>(lane.x);
  const LaneTarget target{address, column, coding.scale.At(0), nullptr};
  switch (coding.format) {
#define KVCACHE_CASE(id, name, codec_type, packing) \
  case Format::id:                                  \
    return EncodeEntry<FormatSpec<Format::id>, kAllOptions>(lane, seat, stores, coding, target);
    KVCACHE_FORMATS(KVCACHE_CASE)
#undef KVCACHE_CASE
  }
}

using Mode = CompressMode;

// Shared memory holds the row, the tables, the items, and a cluster's segments.
template <Mode kMode>
__global__ void __launch_bounds__(kMaxThreads + (kMode == Mode::kGuessing ? 32 : 0), 2)
    CompressKernel(const __grid_constant__ CompressArguments arguments, cuda::Release release) {
  constexpr uint32_t kBlocks = kMode == Mode::kClustered ? kClusterBlocks : 1;
  extern __shared__ __align__(16) float row[];
  __shared__ Assignment work;
  const CompressJob& job = arguments.job;
  auto* items = reinterpret_cast<Item*>(row + job.coding.dim + TableFloats(job.coding.dim));
  const SharedTables tables(row + job.coding.dim, job.coding.dim);
  const bool keeps_state = blockIdx.x < arguments.state_blocks;
  const bool first_of_cluster = blockIdx.x % kBlocks == 0;
  const uint32_t place = (blockIdx.x - arguments.state_blocks) / kBlocks;
  const uint32_t pooling_threads = blockDim.x - (kMode == Mode::kGuessing ? 32 : 0);

  if (job.paged && threadIdx.x < job.sequences) {
    PrefetchToL2(job.offsets.AddressOf(0, threadIdx.x + 1));
    PrefetchToL2(job.starts.AddressOf(0, threadIdx.x));
  }

  bool guessed =
      kMode == Mode::kGuessing && !keeps_state && Assign<true>(job, place, false, work, items);
  if (guessed) PrefetchEntry(job, work.entry, items);
  cuda::AwaitPreviousKernel(release);
  if (keeps_state) return KeepState(arguments);

  // At most twice: once on a guess, and once if there was none or it was wrong.
  for (bool wrong = true; wrong; guessed = false) {
    if (!guessed) {
      if (kMode == Mode::kGuessing) __syncthreads();  // Some threads may still be reading `work`.
      if (!Assign<false>(job, place, first_of_cluster, work, items)) return AwaitAsyncCopies();
    }
    const bool pools = threadIdx.x < pooling_threads;
    if (kMode != Mode::kBulk && first_of_cluster && pools) {
      tables.Start(job.shaping, job.RopePosition(work.entry), pooling_threads);
    }
    VisitFloat(job.dtype, [&]<DType kType>() {
      if constexpr (kMode == Mode::kClustered) {
        PoolInCluster<kType>(
            job, items, row,
            reinterpret_cast<Pooled*>(items + cuda::RoundUp(job.items(), kSegmentItems)));
      } else if (pools) {
        PoolInBlock<kType, ChannelsPerThread(kMode), kMode == Mode::kGuessing>(
            job, items, pooling_threads, row);
      }
    });
    const bool changed = guessed && !pools && !StillHolds(job, work, items);
    AwaitAsyncCopies();
    wrong = __syncthreads_or(changed) != 0;
  }
  // A row of more than one warp meets at barriers, which need the whole block.
  if (!first_of_cluster || (threadIdx.x >= 32 && arguments.lanes <= 32)) return;
  if constexpr (kMode == Mode::kBulk) {
    FinishEntry<true>(arguments, row, job.shaping, job.RopePosition(work.entry), work.Address());
  } else {
    FinishEntry<false>(arguments, row, tables.Of(job.shaping), 0, work.Address());
  }
}

}  // namespace

bool CompressHasClusters() { return cuda::IsHopperCode<CompressKernel<Mode::kClustered>>(); }

int LaunchCompress(const CompressJob& job, const CompressChoice& choice, cuda::Queue queue) {
  const CompressArguments arguments{job, choice.lanes, choice.state_blocks,
                                    codec::Divider(choice.state_blocks_per_sequence)};
  switch (choice.mode) {
    case Mode::kClustered:
      return cuda::Launch<CompressKernel<Mode::kClustered>>(choice.shape, queue, arguments);
    case Mode::kGuessing:
      return cuda::Launch<CompressKernel<Mode::kGuessing>>(choice.shape, queue, arguments);
    default:
      return cuda::Launch<CompressKernel<Mode::kBulk>>(choice.shape, queue, arguments);
  }
}

}  // namespace kvcache::internal
