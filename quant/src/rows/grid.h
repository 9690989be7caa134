#pragma once

// How kernels number rows, and find them in the caller's tensors.
//
// A locator says where the stored form of a row is, and the row kernels are templated on it. All
// have
//   RowAddress Address(index, RowId)  for a row that was found.
// Those that are written through find a row in steps, so that loading the row need not wait:
//   void Prefetch(RowId), Ticket Begin(RowId), Found Finish(Ticket).
// Those that are read through have:
//   Found Find(RowId)
//   Found Guess(RowId)  the same, while the previous kernel may still be writing the indices. It is
//                       in bounds but may be wrong, so it is good only for a prefetch.

#include <cstdint>

#include "fault_sink.h"
#include "kvcache/codec/row.h"

namespace kvcache::internal {

// Allowed before the previous kernel has finished: it never faults, and L2 is where writes land
// too.
KVCACHE_HD void PrefetchToL2([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Tokens form two axes, each with its own stride in every tensor.
struct RowId {
  uint32_t outer;
  uint32_t inner;
  uint32_t head;
};

struct RowGrid {
  uint32_t rows = 0;
  codec::Divider inner;
  codec::Divider heads;

  KVCACHE_HD RowId Split(uint32_t row) const {
    const auto token = heads.Divide(row);
    const auto axes = inner.Divide(token.quotient);
    return {axes.quotient, axes.remainder, token.remainder};
  }
  uint32_t tokens() const { return rows / heads.divisor(); }
};

// Strides are in bytes.
struct StridedRows {
  char* data = nullptr;
  int64_t outer = 0;
  int64_t inner = 0;
  int64_t head = 0;

  KVCACHE_HD char* At(RowId id) const {
    return data + (id.outer * outer + id.inner * inner + id.head * head);
  }
  bool AlignedTo(uint64_t bytes) const {
    const auto strides = static_cast<uint64_t>(outer | inner | head);
    return (reinterpret_cast<uintptr_t>(data) | strides) % bytes == 0;
  }
};

// An int32 or int64 tensor on the token axes.
struct Indices {
  const char* data = nullptr;
  int64_t outer = 0;
  int64_t inner = 0;
  uint32_t high_offset = 0;  // 4 for int64.

  // Two loads and no branch, so that nothing waits until Value.
  struct Halves {
    int32_t low;
    int32_t high;
  };
  KVCACHE_HD const char* AddressOf(uint32_t outer_index, uint32_t inner_index) const {
    return data + (outer_index * outer + inner_index * inner);
  }
  template <bool kGuess = false>
  KVCACHE_HD Halves Begin(uint32_t outer_index, uint32_t inner_index) const {
    const char* address = AddressOf(outer_index, inner_index);
    return {LoadHalf<kGuess>(address), LoadHalf<kGuess>(address + high_offset)};
  }
  KVCACHE_HD int64_t Value(Halves halves) const {
    const auto high = static_cast<uint32_t>(high_offset != 0 ? halves.high : halves.low >> 31);
    return static_cast<int64_t>((uint64_t{high} << 32) | static_cast<uint32_t>(halves.low));
  }
  template <bool kGuess = false>
  KVCACHE_HD int64_t At(uint32_t outer_index, uint32_t inner_index) const {
    return Value(Begin<kGuess>(outer_index, inner_index));
  }

  // A guess goes past L1, or the real load could find its stale value there.
  template <bool kGuess>
  KVCACHE_HD static int32_t LoadHalf(const char* address) {
#if defined(__CUDA_ARCH__)
    if constexpr (kGuess) {
      int32_t half = 0;
      asm volatile("ld.relaxed.gpu.global.L1::no_allocate.b32 %0, [%1];"
                   : "=r"(half)
                   : "l"(address));
      return half;
    }
#endif
    return codec::Load<int32_t>(address);
  }
};

enum class Problem : uint8_t { kNone, kIndex, kPosition, kPage };

// A stored row, padding, or a problem.
struct Found {
  int64_t index;  // The stored row, or the value at fault.
  bool is_row = false;
  Problem problem = Problem::kNone;

  KVCACHE_HD static Found Within(int64_t index, uint32_t limit) {
    return {index, static_cast<uint64_t>(index) < limit,
            index >= limit ? Problem::kIndex : Problem::kNone};
  }
  KVCACHE_HD bool is_bad() const { return problem != Problem::kNone; }
};

}  // namespace kvcache::internal
