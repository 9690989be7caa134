#pragma once

// The latent kernel's shared memory, and the order of a row's values in it.
//
// A tile is 64 rows of bf16, in 9 panels. A run is 32 values, or 4 pieces. Pair c of piece t of run
// 8h + j is in panel 4h + c, chunk j, word t. So a lane that decodes a run stores whole chunks with
// no bank conflict, and a lane of a product with panels 4h to 4h + 3 gets whole pieces. The last
// panel has the 64 further values of a wide key, a piece in each chunk.

#include "attention/barrier.cuh"
#include "attention/latent/bf16_pairs.cuh"
#include "attention/latent/plan.h"
#include "attention/token_line.cuh"
#include "cuda/wgmma.cuh"

namespace kvcache::internal::attention::latent {

inline constexpr uint32_t kStages = 2;
inline constexpr uint32_t kFinders = 3;
inline constexpr uint32_t kHalfDim = kValueDim / 2;

struct alignas(1024) Tile {
  char panels[kWideKeyDim / 64][cuda::kPanelBytes];

  __device__ __forceinline__ void StoreRun(uint32_t row, uint32_t half, uint32_t j,
                                           const Pairs (&pieces)[4]) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      codec::Store(
          panels[4 * half + c] + cuda::InPanel(row, j),
          Pairs{{pieces[0].word[c], pieces[1].word[c], pieces[2].word[c], pieces[3].word[c]}});
    }
  }
  // Piece j of the values from 64 * group.
  __device__ __forceinline__ void StorePiece(uint32_t row, uint32_t group, uint32_t j,
                                             const Pairs& piece) {
    if (group == 8) {
      codec::Store(panels[8] + cuda::InPanel(row, j), piece);
      return;
    }
    const uint32_t at = cuda::InPanel(row, group % 4 * 2 + j / 4) + j % 4 * 4;
#pragma unroll
    for (int c = 0; c < 4; ++c) codec::Store(panels[group / 4 * 4 + c] + at, piece.word[c]);
  }
};

// A warp fills 16 rows in four passes, with 8 lanes to a row. A pass takes every other row, which
// keeps the stores of pieces in different banks.
__device__ __forceinline__ uint32_t RowOf(uint32_t thread, uint32_t pass) {
  return thread / 32 % 4 * 16 + thread % 32 / 8 * 2 + pass % 2 + pass / 2 * 8;
}

struct alignas(16) RowPlace {
  const char* codes;
  int32_t to_block_scales;
  int32_t to_refinement;
};

struct alignas(8) RowTerms {
  float scale;  // A value is this times what the tile holds.
  float bias;   // 0, or -infinity for a row that takes no part.
};

struct FoundRows {
  RowPlace places[kStepRows];
  RowTerms terms[kStepRows];
  RowCoding coding;
};

// The weights that a lane of the scoring warpgroup hands to the same lane of the other. They lie in
// the last panel of the step's tile, which is free once the scores are made.
__device__ __forceinline__ Pairs& HandedWeights(Tile& tile, uint32_t i) {
  return reinterpret_cast<Pairs*>(
      tile.panels[8])[i * cuda::kWarpgroup + threadIdx.x % cuda::kWarpgroup];
}

struct Shared {
  Tile queries;
  Tile rows[kStages];
  alignas(16) RowTerms terms[kStages][kStepRows];
  float kept[kStages][kBlockHeads];  // What a step leaves of each head's earlier sums.
  // After a segment's last step. The scoring warps wait for its stage before they write more.
  Denominator denominators[kBlockHeads];
  FoundRows found_rows[kFinders];
  // Barriers, in the order that a step passes them.
  uint64_t found[kFinders];
  uint64_t taken[kFinders];
  uint64_t filled[kStages];
  uint64_t weighed[kStages];
  uint64_t emptied[kStages];
  TokenLine line;
};
static_assert(sizeof(Shared) <= 227 << 10);

// Where the block's `count`-th step is in a ring.
template <uint32_t kSize>
struct RingTurn {
  uint32_t count = 0;

  __device__ __forceinline__ uint32_t stage() const { return count % kSize; }
  __device__ __forceinline__ uint32_t parity() const { return count / kSize % 2; }
  __device__ __forceinline__ Barrier Of(const uint64_t (&barriers)[kSize]) const {
    return {SharedAddress(&barriers[stage()])};
  }
};
using Turn = RingTurn<kStages>;
using FinderTurn = RingTurn<kFinders>;

}  // namespace kvcache::internal::attention::latent
