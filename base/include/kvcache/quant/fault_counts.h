#pragma once

/// @file
/// The counters of a `FaultRecord`, as the host reads them.

#include <cstdint>

namespace kvcache {

/// Counts of faults: bad input that an operation found in a tensor's contents. A GPU call returns
/// before its kernel reads that data, so it cannot report a fault in its status.
struct FaultCounts {
  /// Slots, positions, page ids and row indices that were past the end. None was used to access
  /// memory.
  int64_t bad_indices = 0;
  /// The value of one of the indices counted in `bad_indices`, not necessarily the latest.
  int64_t last_bad_index = 0;
  /// Values stored as zeros because they shared a scale with a NaN or an infinity.
  int64_t non_finite_values = 0;
  /// Rows, or runs of channels, that were zeroed because the caller's scale or offset was unusable.
  int64_t bad_scales = 0;
  /// Slots that one store was given more than once. Counted only under `Launch::check_duplicates`.
  int64_t duplicate_slots = 0;
  /// Values stored as the largest code, because they were too large for a format whose scale does
  /// not follow the data. Clipping costs accuracy but is not a fault: `any` and
  /// `FaultRecord::Check` ignore it.
  int64_t clipped_values = 0;

  /// Returns whether any fault was counted. Clipped values do not count.
  bool any() const {
    return bad_indices != 0 || non_finite_values != 0 || bad_scales != 0 || duplicate_slots != 0;
  }
};

}  // namespace kvcache
