#pragma once

#include <algorithm>
#include <bit>

#include "kvcache/allocator/page_allocator.h"
#include "page_pool.h"

namespace kvcache::internal {

// Sizes are nearly always powers of two, and a step divides by them thousands of times.
class Divisor {
 public:
  explicit Divisor(int64_t value)
      : value_(value),
        shift_(std::has_single_bit<uint64_t>(value) ? std::countr_zero<uint64_t>(value) : -1) {}

  int64_t value() const { return value_; }
  int64_t Floor(int64_t n) const { return shift_ >= 0 ? n >> shift_ : n / value_; }
  int64_t Ceil(int64_t n) const { return Floor(n + value_ - 1); }

 private:
  int64_t value_;
  int shift_;
};

// A group's pools, and how its positions map to pages.
struct Group {
  Group(const PoolSpec& spec, int64_t block_tokens)
      : device(static_cast<int32_t>(spec.num_pages)),
        host(static_cast<int32_t>(spec.host_pages)),
        ratio(spec.ratio),
        rows_per_page(spec.rows_per_page),
        page_tokens(spec.ratio * spec.rows_per_page),
        stride(spec.window.value_or(Window{}).stride),
        window(spec.window.has_value() ? spec.window->tokens : -1),
        tail_only(spec.window.value_or(Window{}).tail_only),
        entry_pages(page_tokens.Ceil(slides() ? window : block_tokens)) {}

  bool slides() const { return window >= 0; }
  EntryKind entry_kind() const { return slides() ? EntryKind::kCheckpoint : EntryKind::kBlock; }
  PagePool& pool(Tier tier) { return tier == Tier::kDevice ? device : host; }

  int64_t PagesFor(int64_t length) const { return rows_per_page.Ceil(ratio.Floor(length)); }

  // The first position that a sequence of this length needs.
  int64_t FirstNeeded(int64_t length) const {
    return slides() ? std::max<int64_t>(stride.Floor(length) * stride.value() - window, 0) : 0;
  }

  PagePool device;
  PagePool host;
  Divisor ratio;
  Divisor rows_per_page;
  Divisor page_tokens;
  Divisor stride;
  int64_t window;  // -1 for none.
  bool tail_only;
  // The entry that ends at position p has the pages just before p / page_tokens.
  int64_t entry_pages;
  // For each host page, where in the current offloads it may already be.
  std::vector<int32_t> offload_places = std::vector<int32_t>(host.size());
};

}  // namespace kvcache::internal
