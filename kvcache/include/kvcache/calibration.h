#pragma once

// Each channel's offset and scale for a model's keys and values, and the codings that use them.

#include <array>
#include <span>
#include <string>

#include "kvcache/cache.h"
#include "kvcache/quant/memory.h"

namespace kvcache {

// Each is [layers, heads, dim] for the whole model, with at most 2^24 values. Keys and values may
// differ in heads and dim. Offsets are in [-1e30, 1e30], and scales in [1e-30, 1e30].
struct CalibrationTables {
  TensorView key_offset;
  TensorView key_scale;
  TensorView value_offset;
  TensorView value_scale;
};

// Owns a checked copy of the tables, which never changes. Any thread may use it.
class KVCACHE_API Calibration {
 public:
  // Reads a .safetensors file, as `kvcache calibrate` writes, whose float tensors have the names of
  // CalibrationTables' fields. Other tensors are ignored. A file that is missing or is not such a
  // one is kInvalidArgument, with its path and the cause.
  static absl::StatusOr<Calibration> Load(const std::string& path);

  // Copies contiguous tables of bf16, fp16 or float32 from any device, on the default stream.
  static absl::StatusOr<Calibration> Create(const CalibrationTables& tables);

  // Contiguous float32 on the host, valid for the calibration's life.
  CalibrationTables tables() const;

  // `group` with its key_coding and value_coding replaced. Each layer gets its channel tables, a
  // scale of 1 if the format has a static one, and for keys a Hadamard rotation over the largest
  // power of two up to 128 that divides dim. Pages of bf16, fp16 or fp32 get no coding.
  //
  // `layers` is the model's layer for each of the group's, as in ModelGroup. With none, the group
  // must have all of the model's. The group's heads are the model's from `first_head` on.
  //
  // The codings view this calibration, which must live until Cache::Create has copied them.
  absl::StatusOr<CacheGroup> Apply(const CacheGroup& group, std::span<const int> layers = {},
                                   int64_t first_head = 0) const;

 private:
  explicit Calibration(std::array<Tensor, 4> tables) : tables_(std::move(tables)) {}

  std::array<Tensor, 4> tables_;  // In the order of CalibrationTables.
};

}  // namespace kvcache
