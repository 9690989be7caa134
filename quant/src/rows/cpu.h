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
      LoadRow(job.source, id, values);
      ShapeRow(values, job.shaping, job.PositionOf(id));
      MapChannels(values, job.channels, id.head, false);
      EncodeRow(values, job.coding,
                {job.target.Address(found.index, id), 0, job.coding.scale.At(id.head),
                 job.clip_mask.At(id)});
    }
  }
}

template <class Locator>
void DecodeOnCpu(const DecodeJob<Locator>& job) {
  std::vector<float> values(job.coding.dim);
  for (uint32_t row = 0; row < job.grid.rows; ++row) {
    const RowId id = job.grid.Split(row);
    if (const Found found = Find(job.source, id); found.is_row) {
      DecodeRow(job.source.Address(found.index, id), job.coding, job.coding.scale.At(id.head),
                values);
      MapChannels(values, job.channels, id.head, true);
    } else {
      values.assign(values.size(), 0);
    }
    StoreRow(job.target, id, values);
  }
}

}  // namespace kvcache::internal
