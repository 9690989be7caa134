#pragma once

// Checks the caller's tensors, and turns them into what kernels take. `name` is the argument's.

#include <optional>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "kvcache/quant/options.h"
#include "rows/grid.h"
#include "rows/values.h"
#include "tensor_checks.h"

namespace kvcache::internal {

enum class Access : uint8_t { kRead, kWrite };

// The axes that come before a row's own, in every tensor of one call. Head axes that hold one head
// in all may be left out. The spans point into the caller's arguments.
struct RowShape {
  std::span<const int64_t> tokens;
  std::span<const int64_t> heads;
  Device device;
};

absl::StatusOr<RowGrid> GridOf(const RowShape& shape);

absl::StatusOr<Indices> IndicesOf(std::string_view name, const TensorView& tensor, Device device);

absl::StatusOr<ValueRows> ValueRowsOf(std::string_view name, const TensorView& tensor,
                                      const RowShape& shape, int64_t dim, Access access);

// Input rows for a kernel that has no slower path: on a GPU they must be vectorized.
absl::StatusOr<ValueRows> VectorRowsOf(std::string_view name, const TensorView& tensor,
                                       const RowShape& shape, int64_t dim);

// Rows of a plane, contiguous in their last axis. A one-byte dtype may be given as uint8. A plane
// of row scales has no last axis.
absl::StatusOr<StridedRows> PlaneOf(std::string_view name, const TensorView& tensor,
                                    const RowShape& shape, PlaneRow row, bool has_width,
                                    Access access);

// Exactly the planes that `rows` lists.
absl::StatusOr<PerPlane<StridedRows>> PlanesOf(const Planes& planes, const RowShape& shape,
                                               const PerPlane<PlaneRow>& rows, Access access);

}  // namespace kvcache::internal
