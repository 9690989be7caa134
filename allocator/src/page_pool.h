#pragma once

#include <cstdint>
#include <vector>

#include "kvcache/allocator/step.h"

namespace kvcache::internal {

// The reference counts and the free list of one group's pages in one tier. Every operation on a
// page takes constant time and checks nothing.
//
// Live references come from page tables, open steps and held entries. Cached references come from
// all entries. A page with only cached references is idle, and one with neither kind is free.
class PagePool {
 public:
  struct Page {
    // The last transfer that read or wrote the page. A step that writes the page must wait for it.
    Ticket ticket = 0;
    int32_t live = 0;
    int32_t cached = 0;
  };

  explicit PagePool(int32_t size) : pages_(size), free_(size), free_count_(size) {
    for (PageId page = 0; page < size; ++page) free_[page] = page;
  }

  // Takes a free page, of which there must be one. The caller owns its one live reference.
  PageId Allocate() {
    const PageId page = free_[front_];
    front_ = Wrap(front_ + 1);
    --free_count_;
    pages_[page].live = 1;
    return page;
  }

  // Adds a live reference to a page that is not free. Ignores -1.
  void Use(PageId page) {
    if (page >= 0 && pages_[page].live++ == 0) --idle_count_;
  }
  // Drops a live reference, which may leave the page idle or free. Ignores -1.
  void Unuse(PageId page) {
    if (page < 0 || --pages_[page].live > 0) return;
    if (pages_[page].cached > 0) {
      ++idle_count_;
    } else {
      Free(page);
    }
  }
  // Adds a cached reference to a page that is live. Ignores -1.
  void Cache(PageId page) {
    if (page >= 0) ++pages_[page].cached;
  }
  // Drops a cached reference, which may leave the page free. Ignores -1.
  void Uncache(PageId page) {
    if (page < 0 || --pages_[page].cached > 0 || pages_[page].live > 0) return;
    --idle_count_;
    Free(page);
  }

  // Copies the reference counts, but not the tickets, of a pool that is no larger. This pool must
  // be unused.
  void TakeOver(const PagePool& other) {
    front_ = free_count_ = 0;
    for (PageId page = 0; page < size(); ++page) {
      if (page < other.size()) pages_[page] = {0, other[page].live, other[page].cached};
      if (pages_[page].live == 0 && pages_[page].cached == 0) free_[free_count_++] = page;
    }
    idle_count_ = other.idle_count_;
  }

  // Records that the transfer with this ticket reads or writes the page.
  void Stamp(PageId page, Ticket ticket) { pages_[page].ticket = last_ticket_ = ticket; }

  // Whether a sequence that has the page must copy it before writing to it.
  bool IsShared(PageId page) const { return pages_[page].live > 1 || pages_[page].cached > 0; }
  const Page& operator[](PageId page) const { return pages_[page]; }
  // The page at this place in the free list, for Audit.
  PageId FreeAt(int32_t place) const { return free_[Wrap(int64_t{front_} + place)]; }

  int32_t size() const { return static_cast<int32_t>(pages_.size()); }
  int32_t free() const { return free_count_; }
  // The pages that evicting every idle entry would free.
  int32_t idle() const { return idle_count_; }
  int32_t available() const { return free_count_ + idle_count_; }

 private:
  int32_t Wrap(int64_t place) const {
    return static_cast<int32_t>(place >= size() ? place - size() : place);
  }

  // The free list is LIFO, so that a page is reused while it may still be in the GPU's L2 cache.
  // But a page of the latest transfer goes to the back, so that its copy has time to end.
  void Free(PageId page) {
    if (last_ticket_ != 0 && pages_[page].ticket == last_ticket_) {
      free_[Wrap(int64_t{front_} + free_count_)] = page;
    } else {
      front_ = Wrap(int64_t{front_} + size() - 1);
      free_[front_] = page;
    }
    ++free_count_;
  }

  std::vector<Page> pages_;
  // The free list: a ring buffer of `free_count_` pages, starting at `front_`.
  std::vector<PageId> free_;
  int32_t front_ = 0;
  int32_t free_count_;
  int32_t idle_count_ = 0;
  Ticket last_ticket_ = 0;
};

}  // namespace kvcache::internal
