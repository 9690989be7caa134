#pragma once

#include <algorithm>
#include <bit>

#include "kvcache/allocator/page_allocator.h"
#include "page_pool.h"

namespace kvcache::internal {

// Divides a non-negative number by a constant, with a shift if the constant is a power of two.
// Sizes nearly always are, and a step divides by them thousands of times.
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

// A group's device and host pools, and the arithmetic from token positions to page-table elements.
struct Group {
  Group(const PoolSpec& spec, int64_t block_tokens)
      : Group(spec, spec.window.value_or(Window{}), block_tokens) {}

  bool keeps_all() const { return retention == Retention::kAll; }
  bool slides() const { return retention == Retention::kWindow; }
  bool is_recurrent() const { return retention == Retention::kState; }
  EntryKind entry_kind() const { return EntryKindOf(retention); }
  PagePool& pool(Tier tier) { return tier == Tier::kDevice ? device : host; }

  // The size of a page table for `length` tokens. Not for recurrent groups; see snapshots.h.
  int64_t PagesFor(int64_t length) const { return rows_per_page.Ceil(ratio.Floor(length)); }

  // The page-table index of one page of a block or checkpoint that ends at position `end`. `back`
  // counts from the entry's last page, which is 1. Not for recurrent groups.
  //
  // The result is negative if the entry lacks that page: the prefix is too short to have it, it is
  // in an earlier attention chunk, or it is a `keep_first` page that the window still covers.
  int64_t TableEntryOf(int64_t back, int64_t end) const {
    const int64_t last_pages = entry_pages - first_pages;
    const int64_t after = page_tokens.Floor(end);
    if (chunked && after - back < page_tokens.Floor(FirstNeeded(end))) return -1;
    if (back <= last_pages) return after - back;
    return entry_pages - back < after - last_pages ? entry_pages - back : -1;
  }

  // The first position whose row a sequence of this length needs, `keep_first` rows aside.
  int64_t FirstNeeded(int64_t length) const {
    if (!slides()) return 0;
    // A full chunk is kept until the next chunk begins, so that no checkpoint is empty.
    if (chunked) return std::max<int64_t>(length - 1, 0) / window * window;
    return std::max<int64_t>(stride.Floor(length) * stride.value() - window, 0);
  }

  // The least length that needs no row before `position`: the inverse of FirstNeeded.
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
  // The pages that hold the `keep_first` rows, which the window never gives back.
  int64_t first_pages;
  // This group's pages in one entry: the `first_pages`, and then the pages just before its end.
  int64_t entry_pages;
  // Prompts whose hit lacked an entry that was evicted to make room in this group.
  int64_t hits_cut_short = 0;
  // For each host page, its index in the last list of offloads that wrote it. The value may be
  // stale, so PrefixCache::Offload checks it against the current list.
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
    // Slot 0 is padding. This reference is never dropped, so no sequence gets that slot.
    if (is_recurrent()) device.Allocate();
  }
};

}  // namespace kvcache::internal
