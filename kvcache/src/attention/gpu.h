#pragma once

#include "absl/status/status.h"
#include "attention/job.h"
#include "kvcache/quant/options.h"

namespace kvcache::internal::attention {

// `workspace` has kWorkspaceBytesPerSource for each source.
absl::Status AttendOnGpu(const AttentionJob& job, Device device, const Launch& launch,
                         char* workspace);

}  // namespace kvcache::internal::attention
