#pragma once

// How a block crosses between an engine's layers and host pages, for both back ends.
//
// A block's payload is its layers' pages in turn, each as it is or compressed. It is cut into
// tiles, and a warp moves one at a time. A compressed tile is staged in shared memory, so that only
// whole, adjacent vectors cross the bus.

#include "cuda/launch.h"
#include "rows/encode_lane.h"

namespace kvcache::internal {

inline constexpr uint32_t kBusVectorBytes = 16;
inline constexpr uint32_t kExactTileBytes = 4096;
inline constexpr uint32_t kCompressedTileChunks = 256;
// So a tile has 16 rows, and each plane whole vectors.
inline constexpr uint32_t kMaxTileDim = 256;
inline constexpr int kTilePlanes = 4;  // Every PlaneKind but the tail.

// The lanes that share a row, a chunk for each. Those past its end hold zeros.
KVCACHE_HD constexpr uint32_t LanesOfRow(uint32_t dim) {
  return 1U << codec::Log2(2 * dim / codec::kChunkValues - 1);
}

// Some adjacent rows of one layer's page, or some bytes of it.
struct BlockTile {
  char* data = nullptr;  // In block 0.
  int64_t block_stride = 0;
  // The planes are adjacent in staging, and apart in the payload. An exact tile is one plane.
  uint32_t staged_end[kTilePlanes]{};
  uint32_t payload_start[kTilePlanes]{};

  // The rest are for a compressed tile.
  uint32_t rows = 0;
  uint32_t dim = 0;
  uint32_t row_scales = 0;  // Of the engine's rows, in bytes from `data`. 0 if they have none.
  uint32_t rotation = 0;
  float hadamard_scale = 1;
  DType dtype = DType::kBf16;  // Of the engine's codes.
  bool power_of_two_scales = false;

  KVCACHE_HD uint32_t staged_bytes() const { return staged_end[kTilePlanes - 1]; }
  KVCACHE_HD uint32_t StagedStart(int plane) const { return plane > 0 ? staged_end[plane - 1] : 0; }
  KVCACHE_HD Rotator rotator() const {
    return {.size = rotation, .hadamard_scale = hadamard_scale};
  }

  KVCACHE_HD uint32_t PayloadOffsetOf(uint32_t staged) const {
    uint32_t shift = payload_start[0];
    KVCACHE_UNROLL
    for (int plane = 1; plane < kTilePlanes; ++plane) {
      if (staged >= StagedStart(plane)) shift = payload_start[plane] - StagedStart(plane);
    }
    return staged + shift;
  }

  template <class Spec>
  KVCACHE_HD codec::RowAddress StagedRow(char* staging, uint32_t row) const {
    const uint32_t bytes[kTilePlanes] = {dim / 8 * Spec::kTraits.code_bits,
                                         dim / codec::kChunkValues, sizeof(float), dim / 4};
    codec::RowAddress address;
    KVCACHE_UNROLL
    for (int plane = 0; plane < kTilePlanes; ++plane) {
      address.planes.items[plane] = staging + (StagedStart(plane) + row * bytes[plane]);
    }
    return address;
  }

  // `rows_at` is `data` in the block at hand. FP8 codes with a static scale count as they are:
  // every compressed format scales a row by its own maximum.
  KVCACHE_HD void LoadChunk(const char* rows_at, uint32_t row, uint32_t column, float* x) const {
    const uint32_t first = row * dim + column;
    if (dtype != DType::kE4m3) return LoadVector<codec::kChunkValues>(rows_at, first, dtype, x);
    const float scale = row_scales != 0 ? codec::Load<float>(rows_at + row_scales + 4 * row) : 1;
    const auto codes = codec::Load<codec::Words<4>>(rows_at + first);
    codec::Fp8::Decode({{{codes.word[0], codes.word[1]}}}, scale, x);
    codec::Fp8::Decode({{{codes.word[2], codes.word[3]}}}, scale, x + codec::kPieceValues);
  }

  // `row_max` is needed only with row scales.
  KVCACHE_HD void StoreChunk(char* rows_at, uint32_t row, uint32_t column, const float* x,
                             float row_max) const {
    const uint32_t first = row * dim + column;
    if (dtype != DType::kE4m3) {
      return StoreValues<codec::kChunkValues, false, false>({.dtype = dtype}, rows_at, first, x);
    }
    float scale = 1;
    if (row_scales != 0) {
      scale = power_of_two_scales ? codec::Fp8Pow2::RowScale(row_max, {})
                                  : codec::Fp8::RowScale(row_max, {});
      if (column == 0) codec::Store(rows_at + row_scales + 4 * row, scale);
    }
    codec::Store(rows_at + first, codec::Fp8::Encode(x, 0, scale, {}).codes);
  }
};

// Records depend on these two. FP8 is not rotated, since that harms keys with a large bias.
KVCACHE_HD constexpr bool IsRotatedOnHost(const CodecTraits& traits) {
  return traits.code_bits == 4;
}
KVCACHE_HD constexpr codec::Rules RulesOnHost(const CodecTraits& traits) {
  return {.search = traits.searchable ? ScaleSearch::kQuick : ScaleSearch::kNone};
}

// Returns visit(FormatSpec<format>{}), for a format that a pool compresses to.
template <class Visitor>
decltype(auto) VisitHostFormat(Format format, const Visitor& visit) {
  if (format == Format::kNvfp4) return visit(FormatSpec<Format::kNvfp4>{});
  if (format == Format::kNvfp4Refined) return visit(FormatSpec<Format::kNvfp4Refined>{});
  return visit(FormatSpec<Format::kFp8>{});
}

enum class Toward : uint8_t { kHost, kEngine };

// One launch: the same tiles of several blocks. The ids travel as the kernel's parameters, so they
// need no memory that must outlive the call.
struct BlockTransfer {
  static constexpr uint32_t kMostIds = 960;

  const BlockTile* tiles = nullptr;
  codec::Divider tiles_per_block;
  uint32_t staging_bytes = 0;  // The most that a tile needs, or 0 if they are exact.
  Format format = Format::kFp8;
  char* host = nullptr;
  codec::Divider page_bytes;
  uint32_t ids_per_block = 0;
  uint32_t blocks = 0;
  int32_t ids[kMostIds]{};  // For each block: its number, and then its host pages.

  KVCACHE_HD uint32_t items() const { return blocks * tiles_per_block.divisor(); }

  KVCACHE_HD char* InEngine(const BlockTile& tile, uint32_t block) const {
    return tile.data + ids[block * ids_per_block] * tile.block_stride;
  }
  KVCACHE_HD char* OnHost(const BlockTile& tile, uint32_t block, uint32_t staged) const {
    const auto [page, offset] = page_bytes.Divide(tile.PayloadOffsetOf(staged));
    return host + (int64_t{ids[block * ids_per_block + 1 + page]} * page_bytes.divisor() + offset);
  }
};

void TransferOnCpu(const BlockTransfer& transfer, Toward toward);
// Returns a cudaError_t.
int LaunchTransfer(const BlockTransfer& transfer, Toward toward, cuda::Queue queue);

}  // namespace kvcache::internal
