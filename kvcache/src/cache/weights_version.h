#pragma once

#include <atomic>
#include <memory>

#include "kvcache/cache.h"

namespace kvcache::internal {

// The weights that a cache serves from one Invalidate to the next. Any thread may ask, and it may
// outlive the cache.
class WeightsVersion {
 public:
  explicit WeightsVersion(const Cache& cache);

  bool IsCurrent() const { return *invalidations_ == seen_; }

 private:
  std::shared_ptr<const std::atomic<uint64_t>> invalidations_;
  uint64_t seen_;
};

}  // namespace kvcache::internal
