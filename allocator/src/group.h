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
      : Group(spec, spec.window.value_or(Window{}), block_tokens) {}

  bool keeps_all() const { return retention == Retention::kAll; }
  bool slides() const { return retention == Retention::kWindow; }
  bool is_recurrent() const { return retention == Retention::kState; }
  EntryKind entry_kind() const { return EntryKindOf(retention); }
  PagePool& pool(Tier tier) { return tier == Tier::kDevice ? device : host; }

  // This and the next are for groups of rows. snapshots.h has the pages of recurrent ones.
  int64_t PagesFor(int64_t length) const { return rows_per_page.Ceil(ratio.Floor(length)); }

  // The table entry of an entry's page, which is the `back`-th from its last, if the entry ends at
  // position `end`. It is negative where the sequence is too short to have that page, for one of an
  // earlier chunk, and for one of the first pages that is still in the window.
  int64_t TableEntryOf(int64_t back, int64_t end) const {
    const int64_t last_pages = entry_pages - first_pages;
    const int64_t after = page_tokens.Floor(end);
    if (chunked && after - back < page_tokens.Floor(FirstNeeded(end))) return -1;
    if (back <= last_pages) return after - back;
    return entry_pages - back < after - last_pages ? entry_pages - back : -1;
  }

  // The first position that a sequence of this length needs, past `keep_first`.
  int64_t FirstNeeded(int64_t length) const {
    if (!slides()) return 0;
    // A whole chunk stays until the next begins, so that no checkpoint is empty.
    if (chunked) return std::max<int64_t>(length - 1, 0) / window * window;
    return std::max<int64_t>(stride.Floor(length) * stride.value() - window, 0);
  }

  // The least length that needs no row before that position.
  int64_t LeastLengthFrom(int64_t position) const {
    if (chunked) return Divisor(window).Ceil(position) * window + 1;
    return stride.Ceil(position + window) * stride.value();
  }

  PagePool device;
  PagePool host;
  Retention retention;
  Divisor ratio;
  Divisor rows_per_page;
  Divisor page_tokens;
  Divisor stride;
  int64_t window;
  bool tail_only;
  bool chunked;
  int64_t keep_first;
  int64_t first_pages;  // Those of the `keep_first` rows, which the window never gives back.
  // The entry that ends at position p has the first pages, and those just before p / page_tokens.
  int64_t entry_pages;
  int64_t hits_cut_short = 0;
  // For each host page, where in the current offloads it may already be.
  std::vector<int32_t> offload_places = std::vector<int32_t>(host.size());

 private:
  Group(const PoolSpec& spec, const Window& kept, int64_t block_tokens)
      : device(static_cast<int32_t>(spec.num_pages)),
        host(static_cast<int32_t>(spec.host_pages)),
        retention(spec.retention()),
        ratio(spec.ratio),
        rows_per_page(spec.rows_per_page),
        page_tokens(spec.ratio * spec.rows_per_page),
        stride(kept.stride),
        window(kept.tokens),
        tail_only(kept.tail_only),
        chunked(kept.chunked),
        keep_first(kept.keep_first),
        first_pages(page_tokens.Ceil(keep_first)),
        entry_pages(
            is_recurrent() ? 1 : first_pages + page_tokens.Ceil(slides() ? window : block_tokens)) {
    if (is_recurrent()) device.Allocate();  // Slot 0, for good.
  }
};

}  // namespace kvcache::internal
