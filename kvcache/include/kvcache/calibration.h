#pragma once

/// @file
/// A model's calibration: an offset and a scale for each channel of its keys and values, which even
/// out outlier channels before quantizing. See docs/calibration.md.

#include <array>
#include <span>
#include <string>

#include "kvcache/cache.h"
#include "kvcache/quant/memory.h"

namespace kvcache {

/// Views of a calibration's four tables. A store quantizes `(x - offset) / scale`.
///
/// Each table is `[layers, heads, dim]` for the whole model, with at most 2^24 values. Keys and
/// values have the same layers, but may differ in heads and dim.
struct CalibrationTables {
  TensorView key_offset;    ///< `[layers, heads, dim]`: the keys' offsets, in `[-1e30, 1e30]`.
  TensorView key_scale;     ///< `[layers, heads, dim]`: the keys' scales, in `[1e-30, 1e30]`.
  TensorView value_offset;  ///< `[layers, heads, dim]`: the values' offsets, in `[-1e30, 1e30]`.
  TensorView value_scale;   ///< `[layers, heads, dim]`: the values' scales, in `[1e-30, 1e30]`.
};

/// Owns a validated host copy of a model's `CalibrationTables`, and turns them into the codings of
/// a `CacheGroup`. It never changes, so any thread may use it.
class KVCACHE_API Calibration {
 public:
  /// Reads a .safetensors file, such as `kvcache calibrate` writes. Its float tensors have the
  /// names of the fields of `CalibrationTables`, and other tensors are ignored.
  ///
  /// Fails with `kInvalidArgument` if the file is missing, is of another kind, or has invalid
  /// tables. The message has the path and the cause.
  static absl::StatusOr<Calibration> Load(const std::string& path);

  /// Copies contiguous tables of bf16, fp16 or fp32 from any device. It copies on the default
  /// stream, and blocks until done. Fails with `kInvalidArgument` for a shape or a value that
  /// `CalibrationTables` does not allow.
  static absl::StatusOr<Calibration> Create(const CalibrationTables& tables);

  /// Returns views of the tables, as contiguous float32 on the host. They are valid for the
  /// calibration's life.
  CalibrationTables tables() const;

  /// Returns a copy of `group` with its `key_coding` and `value_coding` replaced.
  ///
  /// Each layer gets its channel tables, and a scale of 1 if the format needs a static one. Keys
  /// also get a Hadamard rotation, whose size is the largest power of two up to 128 that divides
  /// `dim`. Pages of bf16, fp16 or fp32 get no coding. The codings point into this calibration,
  /// which must live until `Cache::Create` has copied them.
  ///
  /// `layers` gives the model's layer for each of the group's, as `ModelGroup::layers` does. If it
  /// is empty, the group must have all of the model's layers. The group's heads are the model's
  /// from `first_head` on, as on a tensor-parallel rank. Fails with `kInvalidArgument` if the
  /// group's layers, heads or widths do not fit the tables.
  absl::StatusOr<CacheGroup> Apply(const CacheGroup& group, std::span<const int> layers = {},
                                   int64_t first_head = 0) const;

 private:
  explicit Calibration(std::array<Tensor, 4> tables) : tables_(std::move(tables)) {}

  std::array<Tensor, 4> tables_;  // In the order of CalibrationTables.
};

}  // namespace kvcache
