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
        keep_first(spec.window.value_or(Window{}).keep_first),
        first_pages(page_tokens.Ceil(keep_first)),
        entry_pages(first_pages + page_tokens.Ceil(slides() ? window : block_tokens)) {}

  bool slides() const { return window >= 0; }
  EntryKind entry_kind() const { return slides() ? EntryKind::kCheckpoint : EntryKind::kBlock; }
  PagePool& pool(Tier tier) { return tier == Tier::kDevice ? device : host; }

  int64_t PagesFor(int64_t length) const { return rows_per_page.Ceil(ratio.Floor(length)); }

  // The table entry of an entry's page, which is the `back`-th from its last, if the entry ends at
  // position `end`. It is negative where the sequence is too short to have that page, and for one
  // of the first pages that is still in the window.
  int64_t TableEntryOf(int64_t back, int64_t end) const {
    const int64_t last_pages = entry_pages - first_pages;
    if (back <= last_pages) return page_tokens.Floor(end) - back;
    return entry_pages - back < page_tokens.Floor(end) - last_pages ? entry_pages - back : -1;
  }

  // The first position that a sequence of this length needs, past `keep_first`.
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
  int64_t keep_first;
  int64_t first_pages;  // Those of the `keep_first` rows, which the window never gives back.
  // The entry that ends at position p has the first pages, and those just before p / page_tokens.
  int64_t entry_pages;
  // For each host page, where in the current offloads it may already be.
  std::vector<int32_t> offload_places = std::vector<int32_t>(host.size());
};

}  // namespace kvcache::internal
