#pragma once

#include "absl/status/status.h"
#include "compress/job.h"

namespace kvcache::internal {

// The CPU refuses a call with any bad index, before it writes anything.
absl::Status CheckOnCpu(const CompressJob& job);

void CompressOnCpu(const CompressJob& job);

}  // namespace kvcache::internal
