#pragma once

// Shares a round's steps among the blocks of one kernel. Every block lays out the same line, so no
// kernel need come before it. Of two layouts it takes the one with the shorter stretch:
//
//   packed   tokens  |.- 0 -|.------- 1 -------|.- 2 -|    Each dot is the cost of a start.
//            blocks  |--- 0 ---|--- 1 ---|--- 2 ---|--- 3
//
//   aligned  tokens  |----- 0 -----   |----- 1 -----   |    No block has two tokens.
//            blocks  |-- 0 --|-- 1 ---|-- 2 --|-- 3 ---|

#include "attention/offsets.cuh"
#include "attention/schedule.h"
#include "cuda/launch.cuh"

namespace kvcache::internal::attention {

struct alignas(16) TokenPlace {
  int64_t start;
  uint32_t steps;
  uint32_t sequence;
};

// A block's part of one token's steps.
struct TokenSegment {
  uint32_t token;  // Within the round.
  uint32_t sequence;
  uint32_t first_step;
  uint32_t steps;
  bool whole;
};

// It lives in shared memory.
class TokenLine {
 public:
  // By the whole block, of at least kMostRoundTokens threads. Thread i gives token i's steps.
  __device__ __forceinline__ void LayOut(const SequenceQueries& sequence, uint32_t steps,
                                         uint32_t start_cost) {
    const uint32_t warp = threadIdx.x / 32;
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t busy = __ballot_sync(cuda::kFullWarp, steps != 0);
    const uint32_t longest = __reduce_max_sync(cuda::kFullWarp, steps);
    int64_t end = steps != 0 ? steps + start_cost : 0;
#pragma unroll
    for (uint32_t distance = 1; distance < 32; distance *= 2) {
      const int64_t earlier = __shfl_up_sync(cuda::kFullWarp, end, distance);
      if (lane >= distance) end += earlier;
    }
    if (lane == 31 && warp < kWarps) {
      warps_[warp] = {end, static_cast<uint32_t>(__popc(busy)), longest};
    }
    if (threadIdx.x == 0) {
      first_token_ = kMostRoundTokens;
      end_token_ = 0;
    }
    __syncthreads();

    if (warp < kWarps) {
      Totals all{};
      uint32_t rank = __popc(busy & ((1U << lane) - 1));
#pragma unroll
      for (uint32_t i = 0; i < kWarps; ++i) {
        const Totals one = warps_[i];
        all = {all.cost + one.cost, all.tokens + one.tokens, max(all.longest, one.longest)};
        end += i < warp ? one.cost : 0;
        rank += i < warp ? one.tokens : 0;
      }
      auto stretch = static_cast<int64_t>((all.cost + gridDim.x - 1) / uint64_t{gridDim.x});
      int64_t start = end - steps;
      if (const uint32_t parts = gridDim.x / max(all.tokens, 1U); parts != 0) {
        if (const uint32_t part = cuda::CeilDiv(all.longest, parts); part <= stretch) {
          stretch = part;
          start = stretch * parts * rank;
        }
      }
      places[threadIdx.x] = {start, steps, sequence.index};
      if (threadIdx.x == 0) block_steps = stretch;
      const int64_t from = blockIdx.x * stretch;
      if (max(start, from) < min(start + steps, from + stretch)) {
        atomicMin(&first_token_, threadIdx.x);
        atomicMax(&end_token_, threadIdx.x + 1);
      }
    }
    __syncthreads();
  }

  // This block's first segment of a token from that one on. Past its last, one with no steps.
  __device__ __forceinline__ TokenSegment SegmentFrom(uint32_t token) const {
    for (token = max(token, first_token_); token < end_token_; ++token) {
      const TokenPlace place = places[token];
      if (place.steps == 0) continue;
      const int64_t from = blockIdx.x * block_steps - place.start;
      const auto first = static_cast<uint32_t>(max(from, int64_t{0}));
      const auto end = static_cast<uint32_t>(min(from + block_steps, int64_t{place.steps}));
      return {token, place.sequence, first, end - first, end - first == place.steps};
    }
    return {};
  }

  template <class Visitor>
  __device__ __forceinline__ void ForEachSegment(const Visitor& visit) const {
    for (TokenSegment at = SegmentFrom(0); at.steps != 0; at = SegmentFrom(at.token + 1)) visit(at);
  }

  TokenPlace places[kMostRoundTokens];
  int64_t block_steps;

 private:
  static constexpr uint32_t kWarps = kMostRoundTokens / 32;
  struct alignas(16) Totals {
    int64_t cost;
    uint32_t tokens;  // That have steps.
    uint32_t longest;
  };

  Totals warps_[kWarps];
  uint32_t first_token_;
  uint32_t end_token_;
};

}  // namespace kvcache::internal::attention
