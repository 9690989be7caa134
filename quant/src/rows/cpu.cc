#include "rows/cpu.h"

#include <algorithm>
#include <array>

#include "rows/any_width.h"

namespace kvcache::internal {
namespace {

constexpr size_t kLargestRotation = 128;

// The butterflies are in the kernels' order, so both back ends round alike.
void Hadamard(std::span<float> run, float scale) {
  for (size_t distance = 1; distance < run.size(); distance *= 2) {
    for (size_t start = 0; start < run.size(); start += 2 * distance) {
      for (size_t i = start; i < start + distance; ++i) {
        const float sum = run[i] + run[i + distance];
        run[i + distance] = run[i] - run[i + distance];
        run[i] = sum;
      }
    }
  }
  for (float& value : run) value *= scale;
}

void MultiplyByMatrix(std::span<float> run, const Rotator& rotator, bool undo) {
  std::array<float, kLargestRotation> result{};
  for (uint32_t row = 0; row < rotator.size; ++row) {
    for (uint32_t first = 0; first < rotator.size; first += codec::kChunkValues) {
      std::array<float, codec::kChunkValues> weights{};
      LoadVector<codec::kChunkValues>(rotator.matrix, row * rotator.size + first, rotator.dtype,
                                      weights.data());
      for (uint32_t i = 0; i < weights.size(); ++i) {
        result[undo ? row : first + i] += run[undo ? first + i : row] * weights[i];
      }
    }
  }
  std::copy_n(result.begin(), run.size(), run.begin());
}

float MaxOf(std::span<const float> values) {
  uint32_t max = 0;
  for (const float value : values) max = std::max(max, codec::BitsOf(value) & ~codec::kSignBit);
  return codec::FloatOf(max);
}

template <class Spec>
void EncodeRotated(std::span<const float> row, const Coding& coding, LaneTarget target) {
  using Row = codec::Row<Spec>;
  const float row_max = Row::kSpansRow ? MaxOf(row) : 0;
  const size_t block = size_t{1} << Row::BlockShift(coding.block_shift);
  float block_max = 0;
  for (; target.column < row.size(); target.column += codec::kChunkValues) {
    if (Row::kHasBlocks && target.column % block == 0 && !Row::InTail(target.column)) {
      block_max = MaxOf(row.subspan(target.column, block));
    }
    Lane<1> lane{{}, {block_max}, row_max};
    std::copy_n(&row[target.column], codec::kChunkValues, lane.x);
    EncodeLane<Spec, true>(lane, coding, target);
  }
}

}  // namespace

void LoadRow(const ValueRows& source, RowId id, std::span<float> row) {
  const char* address = source.rows.At(id);
  for (uint32_t column = 0; column < row.size(); column += codec::kChunkValues) {
    LoadValues<codec::kChunkValues, true, true>(source, address, column, &row[column]);
  }
}

void StoreRow(const ValueRows& target, RowId id, std::span<const float> row) {
  char* address = target.rows.At(id);
  for (uint32_t column = 0; column < row.size(); column += codec::kChunkValues) {
    StoreValues<codec::kChunkValues, true, true>(target, address, column, &row[column]);
  }
}

void ShapeRow(std::span<float> row, const Shaping& shaping, int64_t position) {
  const auto dim = static_cast<uint32_t>(row.size());
  const uint32_t chunks = dim / codec::kChunkValues;
  const auto column = [](uint32_t chunk) { return chunk * codec::kChunkValues; };
  if (shaping.has_norm()) {
    std::array<float, kMaxNormDim / codec::kChunkValues> sums{};
    for (uint32_t i = 0; i < chunks; ++i) sums[i] = Shaping::SumOfSquares(&row[column(i)]);
    for (uint32_t distance = 1; distance < chunks; distance *= 2) {
      for (uint32_t i = 0; i < chunks; i += 2 * distance) sums[i] += sums[i + distance];
    }
    const float inverse_rms = shaping.InverseRms(sums[0], dim);
    for (uint32_t i = 0; i < chunks; ++i)
      shaping.Normalize(&row[column(i)], column(i), inverse_rms);
  }
  for (uint32_t i = 0; shaping.has_rope() && i < chunks; ++i) {
    shaping.ApplyRope(&row[column(i)], column(i), position);
  }
  for (uint32_t first = 0; first < shaping.rope_half; first += codec::kPieceValues) {
    const uint32_t second = shaping.PartnerOf(first);
    std::array<float, codec::kPieceValues> before{};
    std::copy_n(&row[first], before.size(), before.begin());
    shaping.ApplyRopeToHalf(&row[first], &row[second], first, position);
    shaping.ApplyRopeToHalf(&row[second], before.data(), second, position);
  }
}

void MapChannels(std::span<float> row, const ChannelMap& channels, uint32_t head, bool undo) {
  if (!channels.given()) return;
  for (uint32_t column = 0; column < row.size(); column += codec::kChunkValues) {
    if (undo) {
      channels.Apply<codec::kChunkValues, true>(&row[column], head, column);
    } else {
      channels.Apply<codec::kChunkValues, false>(&row[column], head, column);
    }
  }
}

void RotateRow(std::span<float> row, const Rotator& rotator, bool undo) {
  if (rotator.size == 0) return;
  for (size_t start = 0; start < row.size(); start += rotator.size) {
    const std::span<float> run = row.subspan(start, rotator.size);
    if (rotator.matrix == nullptr) {
      Hadamard(run, rotator.hadamard_scale);
    } else {
      MultiplyByMatrix(run, rotator, undo);
    }
  }
}

void EncodeRow(std::span<float> row, const Coding& coding, const LaneTarget& target) {
  RotateRow(row, coding.rotator, false);
  VisitFormat(coding.format, [&]<class Spec>(Spec) { EncodeRotated<Spec>(row, coding, target); });
}

void DecodeRow(const codec::RowAddress& source, const Coding& coding, float static_scale,
               std::span<float> row) {
  VisitFormat(coding.format, [&]<class Spec>(Spec) {
    using Row = codec::Row<Spec>;
    const float scale = Row::LoadOuterScale(source, static_scale);
    for (uint32_t column = 0; column < row.size(); column += codec::kPieceValues) {
      Row::Decode(Row::LoadPiece(source, column, coding.block_shift), column, scale, &row[column]);
    }
  });
  RotateRow(row, coding.rotator, true);
}

void EncodeAnyWidth(const ValueRows& source, RowId id, const Coding& coding,
                    const LaneTarget& target) {
  constexpr uint32_t kStep = codec::kChunkValues;
  const char* row = source.rows.At(id);
  VisitFormat(coding.format, [&]<class Spec>(Spec) {
    using Row = codec::Row<Spec>;
    if constexpr (!Row::kHasBlocks) {
      const float row_max = Row::kSpansRow ? MaxOfChunks(source, row, coding.dim, 0, kStep) : 0;
      EncodeChunks<Spec>(source, row, row_max, coding, target, kStep);
    }
  });
}

void DecodeAnyWidth(const codec::RowAddress& source, bool readable, const Coding& coding,
                    const ValueRows& target, RowId id) {
  VisitFormat(coding.format, [&]<class Spec>(Spec) {
    if constexpr (!codec::Row<Spec>::kHasBlocks) {
      DecodeChunks<Spec>(source, readable, coding.scale.At(id.head), target, target.rows.At(id),
                         coding.dim, 0, codec::kChunkValues);
    }
  });
}

}  // namespace kvcache::internal
