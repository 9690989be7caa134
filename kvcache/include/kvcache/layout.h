#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvcache/device/page_view.h"
#include "kvcache/quant/options.h"

namespace kvcache {

// The order of a plane's axes: [rows, heads, ...] or [heads, rows, ...].
enum class HeadOrder : uint8_t { kNhd, kHnd };

constexpr std::string_view Name(HeadOrder order) {
  return order == HeadOrder::kNhd ? "NHD" : "HND";
}
KVCACHE_API absl::StatusOr<HeadOrder> ParseHeadOrder(std::string_view name);

struct LayoutSpec {
  Format format = Format::kFp8;
  int64_t dim = 0;  // Values in a row, which is one head of one token. 0 for a format's only one.
  int64_t heads = 1;
  int64_t rows_per_page = 64;
  HeadOrder head_order = HeadOrder::kNhd;

  friend bool operator==(const LayoutSpec&, const LayoutSpec&) = default;
};

// One part of every row of a page, as a strided array.
struct Plane {
  PlaneKind kind = PlaneKind::kCodes;
  DType dtype = DType::kUint8;
  int64_t offset = 0;            // In bytes from the start of the page.
  std::vector<int64_t> shape;    // Rows and heads in the layout's order, then the width if any.
  std::vector<int64_t> strides;  // In elements.
};

// Where every byte of a page is. Immutable. A slot is page * rows_per_page + row.
//
// Operations take `pages` as uint8 [num_pages, page_bytes], with a pointer and a page stride that
// are multiples of 16. For a format whose only plane is its codes, row operations also take that
// plane itself: [num_pages, plane shape...], with any strides that are multiples of 16 bytes. If
// `dim` is no multiple of 16, that plane's pointer and strides need not be either.
class KVCACHE_API PageLayout {
 public:
  static constexpr int64_t kMaxPageBytes = int64_t{1} << 30;

  static absl::StatusOr<PageLayout> Create(LayoutSpec spec);

  const LayoutSpec& spec() const { return spec_; }
  std::span<const Plane> planes() const { return planes_; }
  const PerPlane<PlaneRow>& plane_rows() const { return plane_rows_; }
  int64_t page_bytes() const { return page_bytes_; }
  // Over all heads, without the padding at the end of a page.
  int64_t bytes_per_token() const;

  // Of a row's part of a plane, in bytes from the first of contiguous pages.
  absl::StatusOr<int64_t> OffsetOf(int64_t slot, int64_t head = 0,
                                   PlaneKind kind = PlaneKind::kCodes) const;

  // One plane of all of `pages`: [num_pages, plane shape...].
  absl::StatusOr<TensorView> PlaneOf(const TensorView& pages, PlaneKind kind) const;

  // For a kernel that reads `pages` in place.
  absl::StatusOr<PageView> ViewOf(const TensorView& pages) const;

  std::string ToJson() const;

  // Equal for equal layouts, on every machine and in every release.
  uint64_t Fingerprint() const;

  friend bool operator==(const PageLayout& a, const PageLayout& b) { return a.spec_ == b.spec_; }

 private:
  PageLayout() = default;

  void PlacePlanes();
  absl::StatusOr<const Plane*> Find(PlaneKind kind) const;

  LayoutSpec spec_;
  PerPlane<PlaneRow> plane_rows_;
  PerPlane<PlanePlace> places_;
  codec::Divider rows_per_page_;
  std::vector<Plane> planes_;
  int64_t page_bytes_ = 0;
  uint64_t fingerprint_ = 0;
};

}  // namespace kvcache
