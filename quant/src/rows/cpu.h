#pragma once

// The CPU back end of the row kernels. It runs on the calling thread.

#include <algorithm>
#include <span>
#include <vector>

#include "rows/encode_lane.h"

namespace kvcache::internal {

// `row` holds a whole row. Encoding may overwrite it.
void LoadRow(const ValueRows& source, RowId id, std::span<float> row);
void StoreRow(const ValueRows& target, RowId id, std::span<const float> row);
void ShapeRow(std::span<float> row, const Shaping& shaping, int64_t position);
void MapChannels(std::span<float> row, const ChannelMap& channels, uint32_t head, bool undo);
void RotateRow(std::span<float> row, const Rotator& rotator, bool undo);
void EncodeRow(std::span<float> row, const Coding& coding, const LaneTarget& target);
void DecodeRow(const codec::RowAddress& source, const Coding& coding, float static_scale,
               std::span<float> row);

// For widths that are no multiple of 16. A row that is not `readable` decodes to zeros.
void EncodeAnyWidth(const ValueRows& source, RowId id, const Coding& coding,
                    const LaneTarget& target);
void DecodeAnyWidth(const codec::RowAddress& source, bool readable, const Coding& coding,
                    const ValueRows& target, RowId id);

template <class Locator>
Found Find(const Locator& locator, RowId id) {
  if constexpr (requires { locator.Find(id); }) {
    return locator.Find(id);
  } else {
    return locator.Finish(locator.Begin(id));
  }
}

// It allocates before it writes, so running out of memory changes nothing.
template <class Locator>
void EncodeOnCpu(std::span<const EncodeJob<Locator>> jobs) {
  std::vector<float> buffer(std::max(jobs.front().coding.dim, jobs.back().coding.dim));
  for (const EncodeJob<Locator>& job : jobs) {
    const std::span<float> values = std::span(buffer).first(job.coding.dim);
    for (uint32_t row = 0; row < job.grid.rows; ++row) {
      const RowId id = job.grid.Split(row);
      const Found found = Find(job.target, id);
      if (!found.is_row) continue;
      const LaneTarget target{job.target.Address(found.index, id), 0, job.coding.scale.At(id.head),
                              job.clip_mask.At(id)};
      if (!IsWholeChunks(job.coding.dim)) {
        EncodeAnyWidth(job.source, id, job.coding, target);
        continue;
      }
      LoadRow(job.source, id, values);
      ShapeRow(values, job.shaping, job.PositionOf(id));
      MapChannels(values, job.channels, id.head, false);
      EncodeRow(values, job.coding, target);
    }
  }
}

template <class Locator>
void DecodeOnCpu(const DecodeJob<Locator>& job) {
  std::vector<float> values(job.coding.dim);
  for (uint32_t row = 0; row < job.grid.rows; ++row) {
    const RowId id = job.grid.Split(row);
    const Found found = Find(job.source, id);
    const auto source = found.is_row ? job.source.Address(found.index, id) : codec::RowAddress();
    if (!IsWholeChunks(job.coding.dim)) {
      DecodeAnyWidth(source, found.is_row, job.coding, job.target, id);
      continue;
    }
    if (found.is_row) {
      DecodeRow(source, job.coding, job.coding.scale.At(id.head), values);
      MapChannels(values, job.channels, id.head, true);
    } else {
      values.assign(values.size(), 0);
    }
    StoreRow(job.target, id, values);
  }
}

}  // namespace kvcache::internal
