#pragma once

#include "absl/status/status.h"
#include "attention/indexer/job.h"

namespace kvcache::internal::attention::indexer {

// Each refuses bad indices, and allocates, before it writes.
absl::Status RunOnCpu(const ScoresJob& job);
absl::Status RunOnCpu(const TopJob& job);
absl::Status RunOnCpu(const SlotsJob& job);

}  // namespace kvcache::internal::attention::indexer
