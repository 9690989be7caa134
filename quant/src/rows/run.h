#pragma once

// Sends a checked job to the back end that its device names.

#include "cuda/runtime.h"
#include "errors.h"
#include "rows/choice.h"
#include "rows/cpu.h"
#include "rows/plan.h"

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
int EnqueueEncode(std::span<const EncodeJob<Locator>> jobs, cuda::Queue queue) {
  const EncodeChoice choice = ChooseEncode(jobs, cuda::ResidentThreads());
  return VisitFormat(jobs[0].coding.format,
                     [&](auto spec) { return LaunchEncode(spec, jobs, choice, queue); });
}

// For one job, or for keys and values.
template <class Locator>
absl::Status RunEncode(Device device, const Launch& launch,
                       std::span<const EncodeJob<Locator>> jobs) {
  if (jobs[0].grid.rows == 0) return absl::OkStatus();
  if (!device.is_cuda()) {
    EncodeOnCpu(jobs);
    return absl::OkStatus();
  }
  return cuda::Run(device, [&] {
    if (ShareLaunch(jobs.front().coding, jobs.back().coding)) {
      return EnqueueEncode(jobs, QueueOf(launch));
    }
    const int error = EnqueueEncode(jobs.first(1), BeforeOwnKernel(launch));
    return error != 0 ? error : EnqueueEncode(jobs.last(1), QueueOf(launch));
  });
}

template <class Locator>
absl::Status RunDecode(Device device, const Launch& launch, const DecodeJob<Locator>& job) {
  if (job.grid.rows == 0) return absl::OkStatus();
  if (!device.is_cuda()) {
    DecodeOnCpu(job);
    return absl::OkStatus();
  }
  return cuda::Run(device, [&] {
    const DecodeChoice choice = ChooseDecode(job, cuda::ResidentThreads());
    return VisitFormat(job.coding.format,
                       [&](auto spec) { return LaunchDecode(spec, job, choice, QueueOf(launch)); });
  });
}

}  // namespace kvcache::internal
