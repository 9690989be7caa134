#include "kvcache/layout.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "errors.h"
#include "fingerprint.h"
#include "paged/pages.h"
#include "rounding.h"
#include "tensor_checks.h"

namespace kvcache {
namespace {

using internal::Invalid;
using internal::RoundUp;
using internal::Text;

// Planes in one run are interleaved row by row. Runs follow one another.
std::vector<std::vector<PlaneKind>> RunsOf(const Packing& packing) {
  using enum PlaneKind;
  if (packing.inline_scales) return {{kCodes, kBlockScales, kTail}, {kRowScales}, {kRefinement}};
  return {{kCodes, kTail}, {kBlockScales}, {kRowScales}, {kRefinement}};
}

}  // namespace

absl::StatusOr<HeadOrder> ParseHeadOrder(std::string_view name) {
  if (name == Name(HeadOrder::kNhd)) return HeadOrder::kNhd;
  if (name == Name(HeadOrder::kHnd)) return HeadOrder::kHnd;
  return Invalid("head_order: got \"", name, "\", needs NHD or HND");
}

absl::StatusOr<PageLayout> PageLayout::Create(LayoutSpec spec) try {
  if (spec.dim == 0 && static_cast<size_t>(spec.format) < kFormats.size()) {
    spec.dim = InfoOf(spec.format).packing.dim;
  }
  PageLayout layout;
  layout.spec_ = spec;
  KVCACHE_ASSIGN_OR_RETURN(layout.plane_rows_, PlaneRowsOf(spec.format, spec.dim));
  if (spec.heads < 1 || spec.heads > kMaxPageBytes) {
    return Invalid("heads: got ", spec.heads, ", needs at least 1, and a page of at most 1 GiB");
  }
  if (spec.rows_per_page < 1 || spec.rows_per_page > kMaxPageBytes / layout.bytes_per_token()) {
    return Invalid("rows_per_page: got ", spec.rows_per_page, " of ", layout.bytes_per_token(),
                   " bytes, needs at least 1, and a page of at most 1 GiB");
  }
  layout.PlacePlanes();
  layout.fingerprint_ =
      internal::FingerprintOf(absl::StrCat(Text(spec.format), "/", spec.dim, "/", spec.heads, "/",
                                           spec.rows_per_page, "/", Text(spec.head_order)));
  return layout;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

void PageLayout::PlacePlanes() {
  const Packing& packing = InfoOf(spec_.format).packing;
  const bool head_major = spec_.head_order == HeadOrder::kHnd;
  const int64_t major = head_major ? spec_.heads : spec_.rows_per_page;
  const int64_t minor = head_major ? spec_.rows_per_page : spec_.heads;
  int64_t end = 0;
  for (const std::vector<PlaneKind>& run : RunsOf(packing)) {
    int64_t run_bytes = 0;
    for (const PlaneKind kind : run) run_bytes += plane_rows_[kind].bytes();
    int64_t offset = RoundUp(end, SizeOf(plane_rows_[run.front()].dtype));
    end = offset + major * minor * run_bytes;
    for (const PlaneKind kind : run) {
      const PlaneRow& row = plane_rows_[kind];
      if (row.width == 0) continue;
      const int64_t stride = run_bytes / SizeOf(row.dtype);
      Plane plane{kind, row.dtype, offset, {major, minor}, {minor * stride, stride}};
      if (kind != PlaneKind::kRowScales) {
        plane.shape.push_back(row.width);
        plane.strides.push_back(1);
      }
      planes_.push_back(std::move(plane));
      places_[kind] = {static_cast<uint32_t>(offset),
                       static_cast<uint32_t>(head_major ? run_bytes : minor * run_bytes),
                       head_major ? minor * run_bytes : run_bytes};
      offset += row.bytes();
    }
  }
  page_bytes_ = RoundUp(end, packing.page_multiple);
  rows_per_page_ = codec::Divider(static_cast<uint32_t>(spec_.rows_per_page));
}

int64_t PageLayout::bytes_per_token() const {
  int64_t bytes = 0;
  for (const PlaneRow& row : plane_rows_.items) bytes += row.bytes();
  return bytes * spec_.heads;
}

absl::StatusOr<const Plane*> PageLayout::Find(PlaneKind kind) const {
  const auto plane = std::ranges::find(planes_, kind, &Plane::kind);
  if (plane == planes_.end()) {
    return Invalid("plane: got ", kind, ", which ", spec_.format, " lacks");
  }
  return &*plane;
}

absl::StatusOr<int64_t> PageLayout::OffsetOf(int64_t slot, int64_t head, PlaneKind kind) const {
  KVCACHE_RETURN_IF_ERROR(Find(kind).status());
  if (slot < 0 || slot > internal::kMaxRows) {
    return Invalid("slot: got ", slot, ", needs 0 to ", internal::kMaxRows);
  }
  if (head < 0 || head >= spec_.heads) {
    return Invalid("head: got ", head, ", needs 0 to ", spec_.heads - 1);
  }
  const auto [page, row] = rows_per_page_.Divide(static_cast<uint32_t>(slot));
  return page * page_bytes_ + places_[kind].OffsetOf(row, static_cast<uint32_t>(head));
}

absl::StatusOr<TensorView> PageLayout::PlaneOf(const TensorView& pages, PlaneKind kind) const {
  KVCACHE_ASSIGN_OR_RETURN(const Plane* plane, Find(kind));
  KVCACHE_RETURN_IF_ERROR(internal::CheckPageBytes("pages", pages, page_bytes_, 2));
  TensorView view = pages.Slice(1, pages.shape[0] == 0 ? 0 : plane->offset, 0);
  view.dtype = plane->dtype;
  view.rank = 1 + static_cast<int>(plane->shape.size());
  view.strides[0] /= SizeOf(plane->dtype);
  std::ranges::copy(plane->shape, view.shape.begin() + 1);
  std::ranges::copy(plane->strides, view.strides.begin() + 1);
  return view;
}

absl::StatusOr<PageView> PageLayout::ViewOf(const TensorView& pages) const try {
  PageView view{static_cast<char*>(pages.data), 0, rows_per_page_, 0, places_};
  if (pages.rank == 4 && planes_.size() == 1) {
    KVCACHE_ASSIGN_OR_RETURN(view.planes[PlaneKind::kCodes],
                             internal::PlaceOfCodes(pages, planes_.front(), spec_.head_order));
  } else {
    KVCACHE_RETURN_IF_ERROR(internal::CheckPageBytes("pages", pages, page_bytes_, 2));
  }
  if (pages.shape[0] > internal::kMaxRows / spec_.rows_per_page) {
    return Invalid("pages: got ", pages.shape[0], " of ", spec_.rows_per_page,
                   " rows, needs at most ", internal::kMaxRows, " slots");
  }
  view.page_stride = pages.shape[0] > 1 ? pages.strides[0] * SizeOf(pages.dtype) : 0;
  view.slots = static_cast<uint32_t>(pages.shape[0] * spec_.rows_per_page);
  return view;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

std::string PageLayout::ToJson() const {
  std::vector<std::string> planes;
  planes.reserve(planes_.size());
  for (const Plane& plane : planes_) {
    planes.push_back(absl::StrFormat(
        R"({"name": "%s", "dtype": "%s", "offset": %d, "shape": [%s], "strides": [%s]})",
        Text(plane.kind), Text(plane.dtype), plane.offset, absl::StrJoin(plane.shape, ", "),
        absl::StrJoin(plane.strides, ", ")));
  }
  return absl::StrFormat(
      R"({"format": "%s", "dim": %d, "heads": %d, "rows_per_page": %d, "head_order": "%s", )"
      R"("page_bytes": %d, "bytes_per_token": %d, "fingerprint": "%016x", "planes": [%s]})",
      Text(spec_.format), spec_.dim, spec_.heads, spec_.rows_per_page, Text(spec_.head_order),
      page_bytes_, bytes_per_token(), Fingerprint(), absl::StrJoin(planes, ", "));
}

uint64_t PageLayout::Fingerprint() const { return fingerprint_; }

}  // namespace kvcache
