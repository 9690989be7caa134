// Top-k by radix selection, with a block for each token, and the translation of positions to slots.
//
// Histograms of a rank's digits, from the highest, find the k-th best rank. One more pass then
// lists, in order, the entries above it and the first of those that equal it.

#include <cub/block/block_scan.cuh>

#include "attention/indexer/job.h"
#include "attention/offsets.cuh"
#include "cuda/launch.cuh"

namespace kvcache::internal::attention::indexer {
namespace {

constexpr uint32_t kThreads = 1024;
constexpr uint32_t kSweepEntries = 32 * kThreads;
constexpr uint32_t kDigitBits = 12;
constexpr uint32_t kBinsEach = (1 << kDigitBits) / kThreads;

using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// The k best are all those whose rank, shifted, is above `prefix`, and `wanted` that equal it.
struct Threshold {
  uint32_t prefix;
  uint32_t shift;
  uint32_t wanted;
  uint32_t equal;  // How many do.
};

struct Shared {
  alignas(16) uint32_t bins[kThreads * kBinsEach];
  int32_t chosen[kMostChosen];
  Scan::TempStorage scan;
  Threshold threshold;
};

// A thread's ranks in a sweep over a token's scores. A warp has 1,024 neighbouring entries, and its
// lanes take them in turn. Scores that fit in one sweep are loaded only once.
class Sweeps {
 public:
  __device__ __forceinline__ Sweeps(const float* scores, uint32_t count)
      : scores_(scores), count_(count) {}

  // Calls visit(ranks, the warp's first entry). Entries past the end have a rank of 0.
  template <class Visitor>
  __device__ __forceinline__ void ForEach(const Visitor& visit) {
#pragma unroll 1
    for (uint32_t start = 0; start < count_; start += kSweepEntries) {
      const uint32_t first = start + threadIdx.x / 32 * 1024;
      if (!loaded_) Load(first + threadIdx.x % 32);
      loaded_ = count_ <= kSweepEntries;
      visit(ranks_, first);
    }
  }

 private:
  __device__ __forceinline__ void Load(uint32_t entry) {
    const float* own = scores_ + entry;
    const auto left = static_cast<int32_t>(count_ - entry);
#pragma unroll
    for (int i = 0; i < 32; ++i) ranks_[i] = 32 * i < left ? codec::BitsOf(own[32 * i]) : 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) ranks_[i] = 32 * i < left ? RankOf(codec::FloatOf(ranks_[i])) : 0;
  }

  const float* scores_;
  uint32_t count_;
  bool loaded_ = false;
  uint32_t ranks_[32];
};

// By the whole block, for more than k entries.
__device__ __forceinline__ Threshold FindThreshold(Sweeps& sweeps, uint32_t k, Shared& shared) {
  Threshold threshold{0, 32, k, UINT32_MAX};
  // A thread's bins are the highest that the threads before it leave.
  auto& own_bins =
      reinterpret_cast<codec::Words<kBinsEach>*>(shared.bins)[kThreads - 1 - threadIdx.x];
#pragma unroll 1
  while (threshold.shift != 0 && threshold.equal != threshold.wanted) {
    const uint32_t bits = min(threshold.shift, kDigitBits);
    const uint32_t shift = threshold.shift - bits;
    const uint32_t first_bin = threshold.prefix << bits;
    own_bins = {};
    __syncthreads();
    sweeps.ForEach([&](const uint32_t (&ranks)[32], uint32_t /*first*/) {
#pragma unroll
      for (const uint32_t rank : ranks) {
        const uint32_t bin = (rank >> shift) - first_bin;
        if (bin < 1U << bits) atomicAdd(&shared.bins[bin], 1);
      }
    });
    __syncthreads();
    const codec::Words<kBinsEach> counts = own_bins;
    uint32_t above = 0;
#pragma unroll
    for (const uint32_t count : counts.word) above += count;
    Scan(shared.scan).ExclusiveSum(above, above);
#pragma unroll
    for (int i = kBinsEach - 1; i >= 0; above += counts.word[i--]) {
      if (above >= threshold.wanted || above + counts.word[i] < threshold.wanted) continue;
      const uint32_t bin = (kThreads - 1 - threadIdx.x) * kBinsEach + i;
      shared.threshold = {first_bin + bin, shift, threshold.wanted - above, counts.word[i]};
    }
    __syncthreads();
    threshold = shared.threshold;
  }
  return threshold;
}

// By the whole block, into shared.chosen.
__device__ __forceinline__ void ListChosen(Sweeps& sweeps, const Threshold& threshold,
                                           Shared& shared) {
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t least = threshold.prefix << threshold.shift;
  const uint32_t most = least | ((1U << threshold.shift) - 1);
  uint32_t listed = 0;
  uint32_t wanted = threshold.wanted;
  sweeps.ForEach([&](const uint32_t (&ranks)[32], uint32_t first) {
    // Votes give each lane a bit for each of 32 neighbouring entries.
    const auto mask_of = [&](const auto& test) {
      uint32_t mask = 0;
#pragma unroll
      for (uint32_t i = 0; i < 32; ++i) {
        const uint32_t votes = __ballot_sync(cuda::kFullWarp, test(ranks[i]));
        if (i == lane) mask = votes;
      }
      return mask;
    };
    uint32_t taken = mask_of([&](uint32_t rank) { return rank >= least; });
    uint32_t before = 0;
    uint32_t total = 0;
    if (threshold.equal != threshold.wanted) {
      uint32_t tied = taken & mask_of([&](uint32_t rank) { return rank <= most; });
      Scan(shared.scan).ExclusiveSum(__popc(tied), before, total);
      for (; tied != 0 && before < wanted; ++before) tied &= tied - 1;
      taken &= ~tied;
      wanted -= min(wanted, total);
      __syncthreads();
    }
    Scan(shared.scan).ExclusiveSum(__popc(taken), before, total);
    for (before += listed; taken != 0; taken &= taken - 1) {
      shared.chosen[before++] = static_cast<int32_t>(first + 32 * lane + __ffs(taken) - 1);
    }
    listed += total;
    __syncthreads();
  });
}

__global__ void __launch_bounds__(kThreads)
    TopKernel(const __grid_constant__ TopJob job, cuda::Release release) {
  __shared__ Shared shared;
  const QueryJob& queries = job.entries.queries;
  const uint32_t token = blockIdx.x;
  const uint32_t k = job.choices.count;
  cuda::AwaitPreviousKernel(release);
  const SequenceQueries sequence = SequenceOf(queries, token, token == 0);
  if (threadIdx.x == 0) job.entries.ReportLength(sequence, token);
  const uint32_t seen = job.entries.SeenBy(sequence, token);
  if (seen > k) {
    Sweeps sweeps(job.scores.Of(token), seen);
    ListChosen(sweeps, FindThreshold(sweeps, k, shared), shared);
  }
  for (uint32_t i = threadIdx.x; i < k; i += kThreads) {
    const int64_t position = seen > k ? shared.chosen[i] : i < seen ? int64_t{i} : -1;
    job.choices.Write(queries, sequence.index, token, i, position);
  }
}

__global__ void SlotsKernel(const __grid_constant__ SlotsJob job, cuda::Release release) {
  const uint32_t token = blockIdx.x;
  cuda::AwaitPreviousKernel(release);
  const SequenceQueries sequence = SequenceOf(job.queries, token, token == 0);
  for (uint32_t i = threadIdx.x; i < job.choices.count; i += blockDim.x) {
    job.choices.Write(job.queries, sequence.index, token, i,
                      sequence.end != 0 ? job.positions.At(token, i) : -1);
  }
}

}  // namespace

int LaunchTop(const TopJob& job, cuda::Queue queue) {
  return cuda::Launch<TopKernel>({{job.entries.queries.tokens}, kThreads}, queue, job);
}

int LaunchSlots(const SlotsJob& job, cuda::Queue queue) {
  const uint32_t threads = std::min(cuda::RoundUp(job.choices.count, 32), 512U);
  return cuda::Launch<SlotsKernel>({{job.queries.tokens}, threads}, queue, job);
}

}  // namespace kvcache::internal::attention::indexer
