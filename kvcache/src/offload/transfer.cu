// Each warp takes tiles in turn, and never waits for another.

#include <algorithm>

#include "cuda/launch.cuh"
#include "offload/tiles.h"
#include "rows/rotate.cuh"
#include "rows/tiling.cuh"

namespace kvcache::internal {
namespace {

constexpr uint32_t kWarpLanes = 32;
constexpr uint32_t kWarpStepBytes = kWarpLanes * kBusVectorBytes;
constexpr uint32_t kTransferWarps = 8;
constexpr uint32_t kTransferThreads = kTransferWarps * kWarpLanes;

// These keep the bus full. More would only wait for it, on multiprocessors that the model needs.
constexpr uint32_t kCopyBlocks = 8;
constexpr uint32_t kTranscodeBlocks = 64;

// Calls move(tile, block) for each of this warp's items.
template <class Move>
__device__ __forceinline__ void ForEachTile(const BlockTransfer& transfer, const Move& move) {
  for (uint32_t item = blockIdx.x * kTransferWarps + threadIdx.x / kWarpLanes;
       item < transfer.items(); item += gridDim.x * kTransferWarps) {
    const auto [block, tile] = transfer.tiles_per_block.Divide(item);
    move(transfer.tiles[tile], block);
  }
}

// Copies a tile's bytes between `near` and the host, with kInFlight loads at a time in each lane.
template <Toward kToward, uint32_t kInFlight>
__device__ __forceinline__ void CrossBus(const BlockTransfer& transfer, const BlockTile& tile,
                                         uint32_t block, char* near) {
  const uint32_t bytes = tile.staged_bytes();
  for (uint32_t first = threadIdx.x % kWarpLanes * kBusVectorBytes; first < bytes;
       first += kInFlight * kWarpStepBytes) {
    uint4 held[kInFlight];
#pragma unroll
    for (uint32_t i = 0, at = first; i < kInFlight; ++i, at += kWarpStepBytes) {
      if (at >= bytes) break;
      held[i] = codec::Load<uint4>(kToward == Toward::kHost ? near + at
                                                            : transfer.OnHost(tile, block, at));
    }
#pragma unroll
    for (uint32_t i = 0, at = first; i < kInFlight; ++i, at += kWarpStepBytes) {
      if (at >= bytes) break;
      codec::Store(kToward == Toward::kHost ? transfer.OnHost(tile, block, at) : near + at,
                   held[i]);
    }
  }
}

template <Toward kToward>
__global__ void __launch_bounds__(kTransferThreads)
    CopyBlocksKernel(const __grid_constant__ BlockTransfer transfer, cuda::Release release) {
  cuda::AwaitPreviousKernel(release);
  ForEachTile(transfer, [&](const BlockTile tile, uint32_t block) {
    CrossBus<kToward, kExactTileBytes / kWarpStepBytes>(transfer, tile, block,
                                                        transfer.InEngine(tile, block));
  });
}

// A lane's chunk of one pass over a tile.
struct ChunkSeat {
  uint32_t lanes;  // Of its row.
  uint32_t row;
  uint32_t column;
  bool filled;
};

// The whole warp makes every pass, since rows are rotated by shuffles.
template <class Pass>
__device__ __forceinline__ void ForEachChunk(const BlockTile& tile, const Pass& pass) {
  const uint32_t lanes = LanesOfRow(tile.dim);
  const uint32_t lane = threadIdx.x % kWarpLanes;
  const uint32_t column = lane % lanes * codec::kChunkValues;
  for (uint32_t first = 0; first < tile.rows; first += kWarpLanes / lanes) {
    const uint32_t row = first + lane / lanes;
    pass(ChunkSeat{lanes, row, column, row < tile.rows && column < tile.dim});
  }
}

__device__ __forceinline__ char* StagingOfWarp(const BlockTransfer& transfer) {
  extern __shared__ uint4 tile_staging[];
  return reinterpret_cast<char*>(tile_staging) + threadIdx.x / kWarpLanes * transfer.staging_bytes;
}

template <class Spec>
__global__ void __launch_bounds__(kTransferThreads)
    CompressBlocksKernel(const __grid_constant__ BlockTransfer transfer, cuda::Release release) {
  constexpr codec::Rules kRules = RulesOnHost(Spec::kTraits);
  constexpr bool kRotated = IsRotatedOnHost(Spec::kTraits);
  char* staging = StagingOfWarp(transfer);
  cuda::AwaitPreviousKernel(release);
  ForEachTile(transfer, [&](const BlockTile& tile, uint32_t block) {
    const char* rows = transfer.InEngine(tile, block);
    ForEachChunk(tile, [&](const ChunkSeat& seat) {
      Lane<1> lane{};
      if (seat.filled) tile.LoadChunk(rows, seat.row, seat.column, lane.x);
      if constexpr (kRotated) Hadamard<codec::kChunkValues>(lane.x, tile.rotator());
      lane.block_max[0] = codec::MaxMagnitude<codec::kChunkValues>(lane.x);
      lane.row_max = MaxInGroup(lane.block_max[0], seat.lanes);
      if (!seat.filled) return;
      EncodeLane<Spec, true>(lane, {.rules = kRules},
                             {tile.StagedRow<Spec>(staging, seat.row), seat.column, 1, nullptr});
    });
    __syncwarp();
    CrossBus<Toward::kHost, 1>(transfer, tile, block, staging);
    __syncwarp();
  });
}

template <class Spec>
__global__ void __launch_bounds__(kTransferThreads)
    ExpandBlocksKernel(const __grid_constant__ BlockTransfer transfer, cuda::Release release) {
  using Row = codec::Row<Spec>;
  constexpr bool kRotated = IsRotatedOnHost(Spec::kTraits);
  constexpr uint32_t kLoadsInFlight = 5;  // A whole tile of nvfp4.
  char* staging = StagingOfWarp(transfer);
  cuda::AwaitPreviousKernel(release);
  ForEachTile(transfer, [&](const BlockTile& tile, uint32_t block) {
    CrossBus<Toward::kEngine, kLoadsInFlight>(transfer, tile, block, staging);
    __syncwarp();
    char* rows = transfer.InEngine(tile, block);
    ForEachChunk(tile, [&](const ChunkSeat& seat) {
      float x[codec::kChunkValues]{};
      if (seat.filled) {
        const codec::RowAddress staged = tile.StagedRow<Spec>(staging, seat.row);
        const float scale = Row::LoadOuterScale(staged, 1);
#pragma unroll
        for (uint32_t i = 0; i < codec::kChunkValues; i += codec::kPieceValues) {
          Row::Decode(Row::LoadPiece(staged, seat.column + i), seat.column + i, scale, x + i);
        }
      }
      if constexpr (kRotated) Hadamard<codec::kChunkValues>(x, tile.rotator());
      const float row_max =
          tile.row_scales != 0 ? MaxInGroup(codec::MaxMagnitude<codec::kChunkValues>(x), seat.lanes)
                               : 0;
      if (seat.filled) tile.StoreChunk(rows, seat.row, seat.column, x, row_max);
    });
    __syncwarp();
  });
}

template <auto kKernel>
int LaunchWarps(const BlockTransfer& transfer, cuda::Queue queue) {
  const uint32_t blocks = std::min(transfer.staging_bytes == 0 ? kCopyBlocks : kTranscodeBlocks,
                                   cuda::CeilDiv(transfer.items(), kTransferWarps));
  return cuda::Launch<kKernel>(
      {{blocks}, kTransferThreads, kTransferWarps * transfer.staging_bytes}, queue, transfer);
}

}  // namespace

int LaunchTransfer(const BlockTransfer& transfer, Toward toward, cuda::Queue queue) {
  if (transfer.staging_bytes == 0) {
    return toward == Toward::kHost
               ? LaunchWarps<CopyBlocksKernel<Toward::kHost>>(transfer, queue)
               : LaunchWarps<CopyBlocksKernel<Toward::kEngine>>(transfer, queue);
  }
  return VisitHostFormat(transfer.format, [&]<class Spec>(Spec) {
    return toward == Toward::kHost ? LaunchWarps<CompressBlocksKernel<Spec>>(transfer, queue)
                                   : LaunchWarps<ExpandBlocksKernel<Spec>>(transfer, queue);
  });
}

}  // namespace kvcache::internal
