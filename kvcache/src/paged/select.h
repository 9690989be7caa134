#pragma once

// Checks a Selection, and turns it into a locator.

#include <array>

#include "kvcache/layout.h"
#include "kvcache/selection.h"
#include "operands.h"
#include "paged/locators.h"
#include "rows/check.h"

namespace kvcache::internal {

struct TokenAxes {
  std::array<int64_t, kMaxRank> sizes{};
  size_t rank = 0;

  std::span<const int64_t> span() const { return {sizes.data(), rank}; }
};

TokenAxes TokenAxesOf(const Selection& selection);

// The result points into `tokens` and `layout`.
inline RowShape RowShapeOf(std::span<const int64_t> tokens, const PageLayout& layout,
                           Device device) {
  return {tokens, {&layout.spec().heads, 1}, device};
}

absl::StatusOr<PageTable> PageTableOf(std::string_view name, const TensorView& table,
                                      const PageView& pages, Device device);

// Lengths, offsets and the like: `count` indices on one axis.
absl::StatusOr<Indices> PerSequence(std::string_view name, const TensorView& tensor, int64_t count,
                                    Device device);

absl::StatusOr<SelectionLocator> LocatorOf(const PageLayout& layout, const TensorView& pages,
                                           const Selection& selection);

// Adds the tensors of a selection that LocatorOf has accepted.
void AddOperands(const Selection& selection, Operands& operands);

// The CPU's refusal of a bad index.
absl::Status ExplainBadIndex(const PageView& pages, uint32_t token, Found found);

}  // namespace kvcache::internal
