// The first blocks of the grid keep state, and each of the rest (or each cluster) makes one entry.
// The grid depends only on the shapes, so one captured graph serves every step.

#include <bit>

#include "compress/pool.cuh"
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
  if (!span.valid && share + threadIdx.x == 0)
    job.coding.faults.BadIndex(job.offsets.At(0, sequence + 1));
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

struct Assignment {
  Span span;
  uint32_t entry;
};

// Sequence s owns the places from first_row / ratio + s, which are enough for its entries and never
// meet the next one's. So no prefix sum is needed: each thread tries a sequence.
__device__ __forceinline__ bool Assign(const CompressJob& job, uint32_t place,
                                       Assignment& assignment) {
  __shared__ Assignment chosen;
  __shared__ uint32_t claims;
  if (threadIdx.x == 0) claims = 0;
  __syncthreads();
  for (uint32_t sequence = threadIdx.x; sequence < job.sequences; sequence += blockDim.x) {
    const Span span = job.SpanOf(sequence);
    const uint32_t nth = place - (job.WindowOf(span.first_row) + sequence);
    // Only offsets that fall, which are a fault, can give a place two claims.
    if (nth < job.WindowOf(span.end) - job.WindowOf(span.start) && atomicAdd(&claims, 1) == 0) {
      chosen = {span, job.WindowOf(span.start) + nth};
    }
  }
  __syncthreads();
  if (claims != 1) return false;
  assignment = chosen;
  return true;
}

// Fills `items`, and returns the entry's slot, or -1 if it cannot be made.
__device__ __forceinline__ int64_t Locate(const CompressJob& job, const Assignment& work,
                                          bool reports, Item* items) {
  __shared__ int64_t slot;
  Found lost{0};
  for (uint32_t i = threadIdx.x; i < cuda::RoundUp(job.items(), kSegmentItems); i += blockDim.x) {
    if (const Found found = job.FindItem(work.span, work.entry, i, items[i]); found.is_bad())
      lost = found;
  }
  // The last thread is the least likely to have waited for an item's page already.
  if (threadIdx.x == blockDim.x - 1) {
    Found target = job.FindEntry(work.span, work.entry);
    if (target.is_row && !job.shaping.Covers(job.RopePosition(work.entry))) {
      target = {job.RopePosition(work.entry), false, Problem::kPosition};
    }
    if (target.is_bad() && reports) job.coding.faults.BadIndex(target.index);
    slot = target.is_row ? target.index : -1;
  }
  if (__syncthreads_or(lost.is_bad()) == 0) return slot;
  if (lost.is_bad() && slot >= 0 && reports) job.coding.faults.BadIndex(lost.index);
  return -1;
}

// The last stage would otherwise wait for each of these in turn.
__device__ __forceinline__ void PrefetchTables(const Shaping& shaping, uint32_t dim,
                                               int64_t position) {
  const auto prefetch = [](const char* start, uint32_t bytes) {
    if (threadIdx.x * 32 < bytes)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(start + threadIdx.x * 32));
  };
  if (shaping.has_norm()) prefetch(shaping.weight, dim * SizeOf(shaping.weight_dtype));
  if (!shaping.has_rope() || !shaping.Covers(position)) return;
  const uint32_t bytes = (dim - shaping.rope_start) / 2 * SizeOf(shaping.table_dtype);
  prefetch(shaping.cos + position * shaping.table_stride, bytes);
  prefetch(shaping.sin + position * shaping.table_stride, bytes);
}

template <class Spec>
__device__ __forceinline__ void EncodeEntry(Lane<1>& lane, const RowLanes& seat, bool stores,
                                            const Coding& coding, const LaneTarget& target) {
  using Row = codec::Row<Spec>;
  const float own_max = stores ? lane.block_max[0] : 0;
  ShareBlockMax<Spec>(lane, Row::BlockShift(coding.block_shift));
  lane.row_max = Row::kSpansRow ? MaxInRow(own_max, seat) : 0;
  if (stores) EncodeLane<Spec, true>(lane, coding, target);
}

// The format is chosen at run time: this stage is small beside the pooling, which every format
// shares.
__device__ __forceinline__ void FinishEntry(const CompressArguments& arguments, const float* row,
                                            uint32_t entry, int64_t index) {
  const CompressJob& job = arguments.job;
  const Coding& coding = job.coding;
  const RowLanes seat{arguments.lanes, threadIdx.x & (arguments.lanes - 1),
                      threadIdx.x >> (__ffs(arguments.lanes) - 1)};
  const uint32_t column = threadIdx.x * codec::kChunkValues;
  const bool stores = column < coding.dim;
  Lane<1> lane;
  LoadVector<DType::kFp32, codec::kChunkValues, true>(
      reinterpret_cast<const char*>(row + (stores ? column : 0)), lane.x);
  TransformChunk(lane.x, column, job.RopePosition(entry), seat, job.shaping, coding);
  lane.block_max[0] = codec::MaxMagnitude<codec::kChunkValues>(lane.x);
  const LaneTarget target{job.EntryAddress(index), column, coding.scale.At(0), nullptr};
  switch (coding.format) {
#define KVCACHE_CASE(id, name, codec_type, record) \
  case Format::id:                                 \
    return EncodeEntry<FormatSpec<Format::id>>(lane, seat, stores, coding, target);
    KVCACHE_FORMATS(KVCACHE_CASE)
#undef KVCACHE_CASE
  }
}

// Shared memory holds the row, then the items, then a cluster's segments.
template <bool kClustered>
__global__ void __launch_bounds__(kMaxThreads, 2)
    CompressKernel(const __grid_constant__ CompressArguments arguments) {
  constexpr uint32_t kBlocks = kClustered ? kClusterBlocks : 1;
  extern __shared__ __align__(16) float row[];
  const CompressJob& job = arguments.job;
  auto* items = reinterpret_cast<Item*>(row + job.coding.dim);
  if (job.paged && threadIdx.x < job.sequences) {
    PrefetchToL2(job.offsets.AddressOf(0, threadIdx.x + 1));
    PrefetchToL2(job.starts.AddressOf(0, threadIdx.x));
  }
  cuda::AwaitPreviousKernel();
  if (blockIdx.x < arguments.state_blocks) return KeepState(arguments);

  const bool first_of_cluster = blockIdx.x % kBlocks == 0;
  Assignment work;
  if (!Assign(job, (blockIdx.x - arguments.state_blocks) / kBlocks, work)) return;
  if (first_of_cluster) PrefetchTables(job.shaping, job.coding.dim, job.RopePosition(work.entry));
  const int64_t slot = Locate(job, work, first_of_cluster, items);
  if (slot < 0) return;
  VisitFloat(job.dtype, [&]<DType kType>() {
    if constexpr (kClustered) {
      PoolInCluster<kType>(
          job, items, row,
          reinterpret_cast<Pooled*>(items + cuda::RoundUp(job.items(), kSegmentItems)));
    } else {
      PoolInBlock<kType>(job, items, row);
    }
  });
  // A row of more than one warp meets at barriers, which need the whole block.
  if (first_of_cluster && (threadIdx.x < 32 || arguments.lanes > 32))
    FinishEntry(arguments, row, work.entry, slot);
}

}  // namespace

int LaunchCompress(const CompressJob& job, Stream stream) {
  constexpr uint32_t kMostStateBlocks = 16;
  constexpr uint32_t kMostClusters = 256;
  constexpr uint32_t kMostSegmentBytes = 16384;
  const uint32_t dim = job.coding.dim;
  const uint32_t segments = cuda::CeilDiv(job.items(), kSegmentItems);
  const uint32_t places = job.WindowOf(job.tokens) + (job.paged ? job.sequences : 0);
  const uint32_t segment_bytes = segments * dim / kClusterBlocks * sizeof(Pooled);
  const bool clustered = segments >= 4 && job.WindowOf(job.tokens) <= kMostClusters &&
                         segment_bytes <= kMostSegmentBytes &&
                         dim % (kClusterBlocks * kQuad) == 0 &&
                         cuda::IsHopperCode<CompressKernel<true>>();
  const uint32_t blocks = clustered ? kClusterBlocks : 1;

  const uint32_t per_sequence = std::clamp(job.tokens / job.sequences, 1U, kMostStateBlocks);
  const CompressArguments arguments{
      job, std::bit_ceil(dim / codec::kChunkValues),
      job.paged ? cuda::RoundUp(job.sequences * per_sequence, blocks) : 0,
      codec::Divider(per_sequence)};
  const uint32_t quads = (clustered ? segments * dim / kClusterBlocks : dim) / kQuad;
  const uint32_t threads =
      std::clamp(std::max(std::bit_ceil(quads), arguments.lanes), 32U, kMaxThreads);
  const auto shared_bytes =
      static_cast<uint32_t>(dim * sizeof(float) + segments * kSegmentItems * sizeof(Item) +
                            (clustered ? segment_bytes : 0));
  const cuda::Shape shape{arguments.state_blocks + places * blocks, threads, shared_bytes, blocks};
  return clustered ? cuda::Launch<CompressKernel<true>>(shape, stream, arguments)
                   : cuda::Launch<CompressKernel<false>>(shape, stream, arguments);
}

}  // namespace kvcache::internal
