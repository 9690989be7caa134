#pragma once

/// @file
/// Page layouts: where every byte of a page is, for a given format and shape.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvcache/device/page_view.h"
#include "kvcache/quant/options.h"

namespace kvcache {

/// The order of the token and head axes within each plane of a page.
enum class HeadOrder : uint8_t {
  kNhd,  ///< `[rows, heads, ...]`: the heads of one token are adjacent.
  kHnd   ///< `[heads, rows, ...]`: the tokens of one head are adjacent.
};

/// Returns "NHD" or "HND".
constexpr std::string_view Name(HeadOrder order) {
  return order == HeadOrder::kNhd ? "NHD" : "HND";
}

/// Parses "NHD" or "HND", in upper case. Any other name is `kInvalidArgument`.
KVCACHE_API absl::StatusOr<HeadOrder> ParseHeadOrder(std::string_view name);

/// The format and shape of a page of keys or of values, from which `PageLayout::Create` works out
/// its bytes.
struct LayoutSpec {
  Format format = Format::kFp8;  ///< How each row is coded.
  /// The values in a row, which is one head of one token. It may be 0 for a format that takes only
  /// one width.
  int64_t dim = 0;
  int64_t heads = 1;  ///< The KV heads of each token.
  /// The tokens in a page, or the entries for a compressor's pages. vLLM calls it the block size.
  int64_t rows_per_page = 64;
  HeadOrder head_order = HeadOrder::kNhd;  ///< Whether tokens or heads are the outer axis.

  /// Two specs are equal if every field is.
  friend bool operator==(const LayoutSpec&, const LayoutSpec&) = default;
};

/// One part of every row of a page, such as the codes or the block scales, as a strided array.
struct Plane {
  PlaneKind kind = PlaneKind::kCodes;  ///< Which part of a row the plane holds.
  DType dtype = DType::kUint8;         ///< The type of its elements. FP4 codes are two to a uint8.
  int64_t offset = 0;  ///< Bytes from the start of the page to the plane's first element.
  /// Rows and heads in the layout's `HeadOrder`, and then the width. Row scales have no width axis.
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  ///< The step along each axis of `shape`, in elements.
};

/// Says where every byte of a page is. It owns no pages and never changes, so any thread may use
/// it. A slot names one token's place among the pages: `page * rows_per_page + row`.
///
/// Operations take `pages` as uint8 `[num_pages, page_bytes]`, with a pointer and a page stride
/// that are multiples of 16 bytes.
///
/// If a format's only plane is its codes, operations on rows also take a typed form: that plane
/// itself, `[num_pages, plane shape...]`. Its pointer and its outer strides may be any multiples of
/// 16 bytes. If `dim` is not a multiple of 16, they need only be multiples of the element's size.
class KVCACHE_API PageLayout {
 public:
  /// The largest page, 1 GiB.
  static constexpr int64_t kMaxPageBytes = int64_t{1} << 30;

  /// Works out the layout of `spec`. Fails with `kInvalidArgument` if the format does not take that
  /// `dim`, if `heads` or `rows_per_page` is under 1, or if a page would exceed `kMaxPageBytes`.
  static absl::StatusOr<PageLayout> Create(LayoutSpec spec);

  /// Returns the spec, with the format's own width in place of a `dim` of 0.
  const LayoutSpec& spec() const { return spec_; }
  /// Returns the planes that the format has, in order of offset. The span points into this layout.
  std::span<const Plane> planes() const { return planes_; }
  /// Returns the dtype and width of one row in each plane. A plane that is absent has a width of 0.
  const PerPlane<PlaneRow>& plane_rows() const { return plane_rows_; }
  /// Returns the size of a page in bytes, padding included. It is a multiple of 16.
  int64_t page_bytes() const { return page_bytes_; }
  /// Returns the bytes of one token over all heads and planes, without a page's padding.
  int64_t bytes_per_token() const;

  /// Returns where one row's part of the plane `kind` starts, in bytes from the start of a
  /// contiguous array of pages.
  ///
  /// Fails with `kInvalidArgument` if the format has no such plane, if there is no such head, or
  /// unless `slot` is from 0 to 2^31 - 1.
  absl::StatusOr<int64_t> OffsetOf(int64_t slot, int64_t head = 0,
                                   PlaneKind kind = PlaneKind::kCodes) const;

  /// Returns a strided view of one plane of all of `pages`, `[num_pages, plane shape...]`, without
  /// copying.
  ///
  /// Fails with `kInvalidArgument` if the format has no such plane, or unless `pages` is uint8
  /// `[num_pages, page_bytes]` and aligned to 16 bytes.
  absl::StatusOr<TensorView> PlaneOf(const TensorView& pages, PlaneKind kind) const;

  /// Returns a view with which your own kernel can read `pages` in place. It is valid as long as
  /// the pages' memory is, and does not refer to this layout.
  ///
  /// Fails with `kInvalidArgument` if `pages` has neither of the forms that `PageLayout` describes,
  /// or has more than 2^31 - 1 slots.
  absl::StatusOr<PageView> ViewOf(const TensorView& pages) const;

  /// Returns the spec, the sizes, the fingerprint and the planes as one JSON object. Throws
  /// `std::bad_alloc` if host memory runs out.
  std::string ToJson() const;

  /// Returns a hash of the spec. Equal layouts have equal fingerprints, on every machine and in
  /// every release.
  uint64_t Fingerprint() const;

  /// Two layouts are equal if their specs are.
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
