#pragma once

#include <cstdint>

namespace kvcache {

// What operations met in data that only the device could see.
struct FaultCounts {
  // Slots, positions, page ids and row indices past the end. None of them touched memory.
  int64_t bad_indices = 0;
  int64_t last_bad_index = 0;     // The value of one of them.
  int64_t non_finite_values = 0;  // Stored as zeros: they shared a scale with a NaN or infinity.
  int64_t bad_scales = 0;         // Rows, or runs of channels, zeroed for an unusable scale.
  int64_t duplicate_slots = 0;    // Counted only under Launch::check_duplicates.
  // Values too large for a scale that does not follow the data, stored as the largest code. This
  // costs accuracy but is no fault: `any` and FaultRecord::Check leave it out.
  int64_t clipped_values = 0;

  bool any() const {
    return bad_indices != 0 || non_finite_values != 0 || bad_scales != 0 || duplicate_slots != 0;
  }
};

}  // namespace kvcache
