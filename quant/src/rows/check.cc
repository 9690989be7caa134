#include "rows/check.h"

#include <algorithm>
#include <vector>

#include "errors.h"
#include "tensor_checks.h"

namespace kvcache::internal {
namespace {

absl::Status Unmergeable(std::string_view name, const TensorView& tensor) {
  return Invalid(name, ": got ", tensor, " with strides ", StridesOf(tensor),
                 ", needs leading axes that merge into two; make it contiguous");
}

// `width` is the size of the last axis, or empty if there is none.
absl::StatusOr<StridedRows> RowsOf(std::string_view name, const TensorView& tensor,
                                   const RowShape& shape, std::span<const int64_t> width,
                                   Access access) {
  KVCACHE_RETURN_IF_ERROR(CheckTensor(name, tensor, shape.device));
  const int token_axes = static_cast<int>(shape.tokens.size());
  const int row_axes = tensor.rank - static_cast<int>(width.size());
  const std::span<const int64_t> sizes = tensor.sizes();
  const bool fits = row_axes >= token_axes &&
                    std::ranges::equal(sizes.first(token_axes), shape.tokens) &&
                    std::ranges::equal(sizes.subspan(row_axes), width) &&
                    (std::ranges::equal(sizes.first(row_axes).subspan(token_axes), shape.heads) ||
                     (row_axes == token_axes && Product(shape.heads) == 1));
  if (!fits) {
    std::vector<int64_t> needed(shape.tokens.begin(), shape.tokens.end());
    if (Product(shape.heads) != 1) {
      needed.insert(needed.end(), shape.heads.begin(), shape.heads.end());
    }
    needed.insert(needed.end(), width.begin(), width.end());
    return Invalid(name, ": got ", tensor, ", needs shape ", std::span<const int64_t>(needed));
  }
  if (tensor.elements() == 0) return StridedRows{};
  for (int axis = 0; access == Access::kWrite && axis < tensor.rank; ++axis) {
    if (tensor.strides[axis] == 0 && tensor.shape[axis] > 1) {
      return Invalid(name, ": got strides ", StridesOf(tensor),
                     ", needs an output that is not broadcast");
    }
  }
  const int split = std::max(token_axes - 1, 0);
  const auto outer = MergedStride(tensor, 0, split);
  const auto inner = MergedStride(tensor, split, token_axes);
  const auto head = MergedStride(tensor, token_axes, row_axes);
  if (!outer || !inner || !head) return Unmergeable(name, tensor);
  return StridedRows{static_cast<char*>(tensor.data), *outer, *inner, *head};
}

}  // namespace

absl::StatusOr<RowGrid> GridOf(const RowShape& shape) {
  const int64_t heads = Product(shape.heads);
  const int64_t rows = Product(std::array{Product(shape.tokens), heads});
  if (rows < 0 || rows > kMaxRows) {
    return Invalid("rows: got tokens ", shape.tokens, " of ", heads, " heads, needs at most ",
                   kMaxRows, " rows in a call");
  }
  if (rows == 0) return RowGrid{};
  const int64_t inner = shape.tokens.empty() ? 1 : shape.tokens.back();
  return RowGrid{static_cast<uint32_t>(rows), codec::Divider(static_cast<uint32_t>(inner)),
                 codec::Divider(static_cast<uint32_t>(heads))};
}

absl::StatusOr<Indices> IndicesOf(std::string_view name, const TensorView& tensor, Device device) {
  if (tensor.dtype != DType::kInt32 && tensor.dtype != DType::kInt64) {
    return Invalid(name, ": got ", tensor.dtype, ", needs int32 or int64");
  }
  KVCACHE_ASSIGN_OR_RETURN(const StridedRows rows,
                           RowsOf(name, tensor, {tensor.sizes(), {}, device}, {}, Access::kRead));
  return Indices{rows.data, rows.outer, rows.inner, tensor.dtype == DType::kInt64 ? 4U : 0U};
}

absl::StatusOr<ValueRows> ValueRowsOf(std::string_view name, const TensorView& tensor,
                                      const RowShape& shape, int64_t dim, Access access) {
  KVCACHE_RETURN_IF_ERROR(CheckFloat(name, tensor));
  KVCACHE_ASSIGN_OR_RETURN(const StridedRows rows, RowsOf(name, tensor, shape, {&dim, 1}, access));
  const int64_t stride = tensor.elements() == 0 ? 1 : tensor.strides[tensor.rank - 1];
  return ValueRows{rows, stride * SizeOf(tensor.dtype), tensor.dtype,
                   stride == 1 && rows.AlignedTo(16)};
}

absl::StatusOr<ValueRows> VectorRowsOf(std::string_view name, const TensorView& tensor,
                                       const RowShape& shape, int64_t dim) {
  KVCACHE_ASSIGN_OR_RETURN(const ValueRows rows,
                           ValueRowsOf(name, tensor, shape, dim, Access::kRead));
  if (shape.device.is_cuda() ? rows.vectorized : rows.value_stride == SizeOf(rows.dtype)) {
    return rows;
  }
  return Invalid(name, ": got ", tensor, " with strides ", StridesOf(tensor),
                 ", needs contiguous rows, aligned to 16 bytes on a GPU");
}

absl::StatusOr<StridedRows> PlaneOf(std::string_view name, const TensorView& tensor,
                                    const RowShape& shape, PlaneRow row, bool has_width,
                                    Access access) {
  const bool as_bytes = SizeOf(row.dtype) == 1 && tensor.dtype == DType::kUint8;
  if (tensor.dtype != row.dtype && !as_bytes) {
    const bool either = SizeOf(row.dtype) == 1 && row.dtype != DType::kUint8;
    return Invalid(name, ": got ", tensor.dtype, ", needs ", row.dtype, either ? " or uint8" : "");
  }
  KVCACHE_ASSIGN_OR_RETURN(const StridedRows rows,
                           RowsOf(name, tensor, shape, {&row.width, has_width ? 1U : 0U}, access));
  if (row.width > 1 && tensor.elements() != 0 && tensor.strides[tensor.rank - 1] != 1) {
    return Invalid(name, ": got strides ", StridesOf(tensor), ", needs 1 in the last axis");
  }
  return rows;
}

absl::StatusOr<PerPlane<StridedRows>> PlanesOf(const Planes& planes, const RowShape& shape,
                                               const PerPlane<PlaneRow>& rows, Access access) {
  PerPlane<StridedRows> result;
  for (int i = 0; i < kPlaneKinds; ++i) {
    const auto kind = static_cast<PlaneKind>(i);
    const std::optional<TensorView>& plane = planes[kind];
    if (!plane.has_value()) {
      if (rows[kind].width == 0) continue;
      return Invalid(kind, ": got no tensor, but the format has this plane");
    }
    if (rows[kind].width == 0) {
      return Invalid(kind, ": got a tensor, but the format has no such plane");
    }
    KVCACHE_ASSIGN_OR_RETURN(result[kind], PlaneOf(Name(kind), *plane, shape, rows[kind],
                                                   kind != PlaneKind::kRowScales, access));
  }
  return result;
}

}  // namespace kvcache::internal
