#include "paged/pages.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "cuda/runtime.h"
#include "errors.h"
#include "rows/jobs.h"
#include "tensor_checks.h"

namespace kvcache::internal {
namespace {

// Rows are contiguous, aligned, and a whole row apart along every axis.
absl::Status CheckStrides(std::string_view name, const TensorView& pages, int alignment) {
  if (pages.elements() == 0) return absl::OkStatus();
  if (reinterpret_cast<uintptr_t>(pages.data) % alignment != 0) {
    return Invalid(name, ": got a misaligned pointer, needs a multiple of ", alignment);
  }
  const int last = pages.rank - 1;
  bool usable = pages.strides[last] == 1;
  for (int axis = 0; axis < last; ++axis) {
    if (pages.shape[axis] == 1) continue;
    usable = usable && pages.strides[axis] >= pages.shape[last] &&
             pages.strides[axis] * SizeOf(pages.dtype) % alignment == 0;
  }
  if (usable) return absl::OkStatus();
  return Invalid(name, ": got strides ", std::span<const int64_t>(pages.strides).first(pages.rank),
                 ", needs 1 in the last axis, and in the others at least ", pages.shape[last],
                 " and a multiple of ", alignment, " bytes");
}

}  // namespace

absl::Status CheckPageBytes(std::string_view name, const TensorView& pages, int64_t page_bytes,
                            int rank) {
  KVCACHE_RETURN_IF_ERROR(CheckTensor(name, pages, pages.device));
  if (pages.dtype != DType::kUint8 || pages.rank != rank || pages.shape[rank - 1] != page_bytes) {
    return Invalid(name, ": got ", pages, ", needs uint8[", rank == 3 ? "layers, " : "",
                   "num_pages, ", page_bytes, "]");
  }
  return CheckStrides(name, pages, kPageAlignment);
}

absl::Status CheckReachable(std::string_view name, const TensorView& pages, Device device) {
  if (!device.is_cuda() || pages.device.is_cuda() || pages.elements() == 0) return absl::OkStatus();
  KVCACHE_ASSIGN_OR_RETURN(const bool pinned,
                           cuda::OnDevice(device, [&] { return cuda::IsPinned(pages.data); }));
  if (pinned) return absl::OkStatus();
  return Invalid(name, ": got pageable host memory, needs it pinned or on ", device);
}

absl::StatusOr<PlanePlace> PlaceOfCodes(const TensorView& pages, const Plane& codes,
                                        HeadOrder order) {
  KVCACHE_RETURN_IF_ERROR(CheckTensor("pages", pages, pages.device));
  const bool as_bytes = SizeOf(codes.dtype) == 1 && pages.dtype == DType::kUint8;
  if ((pages.dtype != codes.dtype && !as_bytes) ||
      !std::ranges::equal(pages.sizes().subspan(1), codes.shape)) {
    return Invalid("pages: got ", pages, ", needs ", codes.dtype, "[num_pages, ",
                   absl::StrJoin(codes.shape, ", "), "]");
  }
  const int alignment = IsWholeChunks(codes.shape.back()) ? kPageAlignment : SizeOf(codes.dtype);
  KVCACHE_RETURN_IF_ERROR(CheckStrides("pages", pages, alignment));
  const int row_axis = order == HeadOrder::kNhd ? 1 : 2;
  const int head_axis = 3 - row_axis;
  const int64_t row_stride = MergedStride(pages, row_axis, row_axis + 1).value_or(0);
  if (row_stride * pages.shape[row_axis] > PageLayout::kMaxPageBytes) {
    return Invalid("pages: got rows ", row_stride,
                   " bytes apart, needs a page's to span at most 1 GiB");
  }
  return PlanePlace{0, static_cast<uint32_t>(row_stride),
                    MergedStride(pages, head_axis, head_axis + 1).value_or(0)};
}

}  // namespace kvcache::internal
