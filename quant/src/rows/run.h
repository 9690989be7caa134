#pragma once

// Sends a checked job to the back end that its device names.

#include "cuda/runtime.h"
#include "errors.h"
#include "rows/cpu.h"

namespace kvcache::internal {

// The CPU refuses a call with a bad index before it writes anything. `explain(token, found)` makes
// the error.
template <class Locator, class Explain>
absl::Status RefuseBadIndices(Device device, const RowGrid& grid, const Locator& locator,
                              const Explain& explain) {
  if (device.is_cuda()) return absl::OkStatus();
  for (uint32_t token = 0; token < grid.tokens(); ++token) {
    const RowId id = grid.Split(token * grid.heads.divisor());
    if (const Found found = Find(locator, id); found.is_bad()) return explain(token, found);
  }
  return absl::OkStatus();
}

inline absl::Status PastRopeTable(int64_t position, const Shaping& shaping) {
  return OutOfRange("rope: got position ", position, ", needs one under the tables' ",
                    shaping.table_rows);
}

// Likewise for rope positions. Those of padding do not matter.
template <class Locator>
absl::Status RefuseBadPositions(Device device, const EncodeJob<Locator>& job) {
  if (device.is_cuda() || !job.shaping.has_rope()) return absl::OkStatus();
  for (uint32_t token = 0; token < job.grid.tokens(); ++token) {
    const RowId id = job.grid.Split(token * job.grid.heads.divisor());
    if (Find(job.target, id).is_row && !job.shaping.Covers(job.PositionOf(id))) {
      return PastRopeTable(job.PositionOf(id), job.shaping);
    }
  }
  return absl::OkStatus();
}

template <class Locator>
absl::Status RunEncode(Device device, Stream stream, const EncodeJob<Locator>* jobs, int count) {
  if (jobs[0].grid.rows == 0) return absl::OkStatus();
  if (device.is_cuda()) return cuda::Run(device, [&] { return LaunchEncode(jobs, count, stream); });
  for (int i = 0; i < count; ++i) EncodeOnCpu(jobs[i]);
  return absl::OkStatus();
}

template <class Locator>
absl::Status RunDecode(Device device, Stream stream, const DecodeJob<Locator>& job) {
  if (job.grid.rows == 0) return absl::OkStatus();
  if (device.is_cuda()) return cuda::Run(device, [&] { return LaunchDecode(job, stream); });
  DecodeOnCpu(job);
  return absl::OkStatus();
}

}  // namespace kvcache::internal
