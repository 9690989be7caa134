#pragma once

#if KVCACHE_HAS_CUDA && __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define KVCACHE_HAS_NVTX 1
#endif

namespace kvcache::internal {

// Shows a scope in Nsight. With no profiler attached it costs a branch.
class TraceRange {
 public:
#ifdef KVCACHE_HAS_NVTX
  explicit TraceRange(const char* name) { nvtxRangePushA(name); }
  ~TraceRange() { nvtxRangePop(); }
#else
  explicit TraceRange(const char*) {}
  ~TraceRange() = default;
#endif
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
};

}  // namespace kvcache::internal
