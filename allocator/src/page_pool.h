#pragma once

#include <cstdint>
#include <vector>

#include "kvcache/allocator/step.h"

namespace kvcache::internal {

// One group's pages in one tier, and who refers to each. Every operation takes constant time and
// checks nothing.
//
// A page is live while a sequence, an open step or an entry in use refers to it, cached while any
// entry does, and free when neither holds.
class PagePool {
 public:
  struct Page {
    Ticket ticket = 0;  // Of the last transfer that touched it.
    int32_t live = 0;
    int32_t cached = 0;
  };

  explicit PagePool(int32_t size) : pages_(size), free_(size), free_count_(size) {
    for (PageId page = 0; page < size; ++page) free_[page] = page;
  }

  // Needs a free page. It comes with one live reference.
  PageId Allocate() {
    const PageId page = free_[front_];
    front_ = Wrap(front_ + 1);
    --free_count_;
    pages_[page].live = 1;
    return page;
  }

  // These four skip -1.
  void Use(PageId page) {
    if (page >= 0 && pages_[page].live++ == 0) --idle_count_;
  }
  void Unuse(PageId page) {
    if (page < 0 || --pages_[page].live > 0) return;
    if (pages_[page].cached > 0) {
      ++idle_count_;
    } else {
      Free(page);
    }
  }
  void Cache(PageId page) {
    if (page >= 0) ++pages_[page].cached;
  }
  void Uncache(PageId page) {
    if (page < 0 || --pages_[page].cached > 0 || pages_[page].live > 0) return;
    --idle_count_;
    Free(page);
  }

  // This pool, which is unused, takes the references of one that is no larger, with no tickets.
  void TakeOver(const PagePool& other) {
    front_ = free_count_ = 0;
    for (PageId page = 0; page < size(); ++page) {
      if (page < other.size()) pages_[page] = {0, other[page].live, other[page].cached};
      if (pages_[page].live == 0 && pages_[page].cached == 0) free_[free_count_++] = page;
    }
    idle_count_ = other.idle_count_;
  }

  void Stamp(PageId page, Ticket ticket) { pages_[page].ticket = last_ticket_ = ticket; }

  bool IsShared(PageId page) const { return pages_[page].live > 1 || pages_[page].cached > 0; }
  const Page& operator[](PageId page) const { return pages_[page]; }
  PageId FreeAt(int32_t place) const { return free_[Wrap(int64_t{front_} + place)]; }

  int32_t size() const { return static_cast<int32_t>(pages_.size()); }
  int32_t free() const { return free_count_; }
  int32_t idle() const { return idle_count_; }  // Cached and not live.
  int32_t available() const { return free_count_ + idle_count_; }

 private:
  int32_t Wrap(int64_t place) const {
    return static_cast<int32_t>(place >= size() ? place - size() : place);
  }

  // The page freed last comes first, while it may still be in L2. But one that is on its way to the
  // host goes to the back, so that the copy has time to end.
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
  std::vector<PageId> free_;  // A ring.
  int32_t front_ = 0;
  int32_t free_count_;
  int32_t idle_count_ = 0;
  Ticket last_ticket_ = 0;
};

}  // namespace kvcache::internal
