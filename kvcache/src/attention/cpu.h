#pragma once

#include "absl/status/status.h"
#include "attention/job.h"

namespace kvcache::internal::attention {

// It refuses bad offsets, lengths and page ids, and allocates, before it writes.
absl::Status AttendOnCpu(const AttentionJob& job);

}  // namespace kvcache::internal::attention
