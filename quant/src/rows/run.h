#pragma once

// Sends a checked job to the back end that its device names.

#include "cuda/runtime.h"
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
