#include <array>
#include <cstring>

#include "offload/tiles.h"
#include "rows/cpu.h"

namespace kvcache::internal {
namespace {

void CrossOnCpu(const BlockTransfer& transfer, const BlockTile& tile, uint32_t block, char* near,
                Toward toward) {
  for (uint32_t at = 0; at < tile.staged_bytes(); at += kBusVectorBytes) {
    char* far = transfer.OnHost(tile, block, at);
    std::memcpy(toward == Toward::kHost ? far : near + at,
                toward == Toward::kHost ? near + at : far, kBusVectorBytes);
  }
}

template <class Spec>
void TranscodeOnCpu(const BlockTransfer& transfer, const BlockTile& tile, uint32_t block,
                    Toward toward) {
  // A chunk takes at most a byte for each value, and a row's scale.
  alignas(kBusVectorBytes)
      std::array<char, kCompressedTileChunks*(codec::kChunkValues + sizeof(float))>
          staging{};
  std::array<float, kMaxTileDim> buffer{};
  const std::span<float> x = std::span(buffer).first(tile.dim);
  const Coding coding{.format = transfer.format,
                      .rules = RulesOnHost(Spec::kTraits),
                      .block_shift = codec::Row<Spec>::kBlockShift,
                      .rotator = tile.rotator()};
  char* rows = transfer.InEngine(tile, block);

  if (toward == Toward::kEngine) CrossOnCpu(transfer, tile, block, staging.data(), toward);
  for (uint32_t row = 0; row < tile.rows; ++row) {
    const codec::RowAddress staged = tile.StagedRow<Spec>(staging.data(), row);
    if (toward == Toward::kHost) {
      for (uint32_t column = 0; column < tile.dim; column += codec::kChunkValues) {
        tile.LoadChunk(rows, row, column, &x[column]);
      }
      EncodeRow(x, coding, {staged, 0, 1, nullptr});
      continue;
    }
    DecodeRow(staged, coding, 1, x);
    float row_max = 0;
    for (const float value : x) row_max = codec::MaxMagnitude(row_max, value);
    for (uint32_t column = 0; column < tile.dim; column += codec::kChunkValues) {
      tile.StoreChunk(rows, row, column, &x[column], row_max);
    }
  }
  if (toward == Toward::kHost) CrossOnCpu(transfer, tile, block, staging.data(), toward);
}

}  // namespace

void TransferOnCpu(const BlockTransfer& transfer, Toward toward) {
  for (uint32_t block = 0; block < transfer.blocks; ++block) {
    for (const BlockTile& tile : std::span(transfer.tiles, transfer.tiles_per_block.divisor())) {
      if (transfer.staging_bytes == 0) {
        CrossOnCpu(transfer, tile, block, transfer.InEngine(tile, block), toward);
      } else {
        VisitHostFormat(transfer.format, [&]<class Spec>(Spec) {
          TranscodeOnCpu<Spec>(transfer, tile, block, toward);
        });
      }
    }
  }
}

}  // namespace kvcache::internal
