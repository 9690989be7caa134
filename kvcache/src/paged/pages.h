#pragma once

// Checks the two forms that a `pages` argument can take.

#include "kvcache/layout.h"

namespace kvcache::internal {

inline constexpr int kPageAlignment = 16;

// uint8 [..., num_pages, page_bytes] with `rank` axes.
absl::Status CheckPageBytes(std::string_view name, const TensorView& pages, int64_t page_bytes,
                            int rank);

// Host memory must be pinned for a GPU's kernels to use it.
absl::Status CheckReachable(std::string_view name, const TensorView& pages, Device device);

// `pages` is a format's only plane, with strides of the caller's.
absl::StatusOr<PlanePlace> PlaceOfCodes(const TensorView& pages, const Plane& codes,
                                        HeadOrder order);

}  // namespace kvcache::internal
