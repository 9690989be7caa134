#pragma once

#include <cstdint>
#include <vector>

namespace kvcache {

// A plain integer, because page tables go to kernels as they are.
using PageId = int32_t;

// The free pages of one pool. Both operations take constant time, and the same calls give the same
// ids. It checks nothing: PageAllocator does.
class PagePool {
 public:
  explicit PagePool(int32_t size) : size_(size) { returned_.reserve(size); }

  // Needs free_pages() > 0. The page freed last comes first, while it may still be in L2.
  PageId Allocate() {
    if (returned_.empty()) return never_used_++;
    const PageId page = returned_.back();
    returned_.pop_back();
    return page;
  }

  void Free(PageId page) { returned_.push_back(page); }

  int32_t free_pages() const {
    return size_ - never_used_ + static_cast<int32_t>(returned_.size());
  }

 private:
  int32_t size_;
  PageId never_used_ = 0;
  std::vector<PageId> returned_;
};

}  // namespace kvcache
