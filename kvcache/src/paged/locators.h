#pragma once

// Find rows in pages. rows/grid.h says what a locator does.

#include "kvcache/device/page_view.h"
#include "rows/grid.h"

namespace kvcache::internal {

struct SlotLocator {
  static constexpr int kMostJobs = 2;  // Keys and values.

  PageView pages;
  Indices slots;

  KVCACHE_HD void Prefetch(RowId id) const { PrefetchToL2(slots.AddressOf(id.outer, id.inner)); }
  KVCACHE_HD Indices::Halves Begin(RowId id) const { return slots.Begin(id.outer, id.inner); }
  KVCACHE_HD Found Finish(Indices::Halves ticket) const {
    return Found::Within(slots.Value(ticket), pages.slots);
  }
  KVCACHE_HD codec::RowAddress Address(int64_t slot, RowId id) const {
    return pages.Address(slot, id.head);
  }
};

struct PageTable {
  Indices entries;
  uint32_t sequences = 0;
  uint32_t tokens = 0;  // How far a row of the table reaches.
  uint32_t num_pages = 0;
  codec::Divider rows_per_page;

  // The slot of a position, which is not negative.
  template <bool kGuess = false>
  KVCACHE_HD Found Translate(uint32_t sequence, int64_t position) const {
    if (position >= tokens) return {position, false, Problem::kPosition};
    const auto [entry, row] = rows_per_page.Divide(static_cast<uint32_t>(position));
    const int64_t page = entries.At<kGuess>(sequence, entry);
    if (page < 0) return {-1};
    if (page >= num_pages) return {page, false, Problem::kPage};
    return {static_cast<uint32_t>(page) * rows_per_page.divisor() + row, true};
  }
};

struct SelectionLocator {
  enum class Kind : uint8_t { kSlots, kPadded, kPacked, kPositions };

  PageView pages;
  Kind kind = Kind::kSlots;
  Indices chosen;  // Slots or positions.
  PageTable table;
  Indices bounds;  // Lengths or offsets. Positions may have none.
  codec::Divider outer_per_sequence;

  template <bool kGuess = false>
  KVCACHE_HD Found Find(RowId id) const {
    switch (kind) {
      case Kind::kSlots:
        return Found::Within(chosen.At<kGuess>(id.outer, id.inner), pages.slots);
      case Kind::kPadded:
        return id.inner < bounds.At<kGuess>(0, id.outer)
                   ? table.Translate<kGuess>(id.outer, id.inner)
                   : Padding();
      case Kind::kPacked:
        return FindPacked<kGuess>(id.inner);
      default:
        return FindPosition<kGuess>(id);
    }
  }
  // A search of the offsets is too slow to do twice.
  KVCACHE_HD Found Guess(RowId id) const {
    return kind == Kind::kPacked ? Padding() : Find<true>(id);
  }
  KVCACHE_HD codec::RowAddress Address(int64_t slot, RowId id) const {
    return pages.Address(slot, id.head);
  }

 private:
  KVCACHE_HD static Found Padding() { return {-1}; }

  template <bool kGuess>
  KVCACHE_HD Found FindPosition(RowId id) const {
    const uint32_t sequence = outer_per_sequence.Divide(id.outer).quotient;
    const auto ticket = chosen.Begin<kGuess>(id.outer, id.inner);
    const int64_t length = bounds.data != nullptr ? bounds.At<kGuess>(0, sequence) : table.tokens;
    const int64_t position = chosen.Value(ticket);
    if (position < 0) return Padding();
    return position < length ? table.Translate<kGuess>(sequence, position)
                             : Found{position, false, Problem::kPosition};
  }

  template <bool kGuess>
  KVCACHE_HD Found FindPacked(uint32_t token) const {
    // The first offset past the token ends its sequence, and the last one tried below starts it.
    uint32_t low = 0;
    uint32_t high = table.sequences + 1;
    int64_t start = 0;
    while (low < high) {
      const uint32_t middle = (low + high) / 2;
      if (const int64_t offset = bounds.At<kGuess>(0, middle); offset <= token) {
        start = offset;
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    if (low == 0 || low > table.sequences) return Padding();
    return start < 0 ? Found{start, false, Problem::kPosition}
                     : table.Translate<kGuess>(low - 1, token - start);
  }
};

}  // namespace kvcache::internal
