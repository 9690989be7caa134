#pragma once

// Where a layer's recurrent state lies in its page: the tensors in order, each aligned.

#include "kvcache/cache.h"

namespace kvcache::internal {

// Refuses a recurrent group that has fields for rows, and gives it the layout of its pages.
absl::Status CompleteRecurrentGroup(CacheGroup& group);

// One tensor of every page: [num_pages, shape...]. `pages` is uint8 [num_pages, page_bytes].
TensorView StateTensorIn(const TensorView& pages, std::span<const StateTensor> state, size_t index);

}  // namespace kvcache::internal
