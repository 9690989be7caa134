#pragma once

// The ways to run a trace. Requests run one at a time, in order.

#include "readers/trace.h"
#include "report.h"

namespace kvcache::tools {

struct Outcome {
  Counters counters;
  int64_t checked_bytes = 0;
  int64_t store_hit_tokens = 0;  // Among the counters' hit_tokens.
  std::vector<Metric> store_metrics{};

  double ShareOfPrompts(int64_t tokens) const {
    return static_cast<double>(tokens) /
           static_cast<double>(std::max<int64_t>(counters.prompt_tokens, 1));
  }
};

// The allocator alone, on the whole pages of prompts in one group.
absl::StatusOr<Outcome> RunMetadata(const std::vector<Request>& requests, const CacheConfig& config,
                                    Progress& progress);

// Each request is read back whole, so a hit on the wrong page shows as wrong bytes.
absl::StatusOr<Outcome> RunBytes(const std::vector<Request>& requests, const CacheConfig& config,
                                 const std::shared_ptr<RecordStore>& store, Progress& progress);

// The allocator alone, on any groups, as a scheduler would: the prompt in chunks of at most
// `batch_tokens` that skip no checkpoint, and then the output.
absl::StatusOr<Outcome> RunModel(const std::vector<Request>& requests, const CacheConfig& config,
                                 int64_t batch_tokens, Progress& progress);

}  // namespace kvcache::tools
