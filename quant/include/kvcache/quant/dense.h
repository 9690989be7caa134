#pragma once

/// @file
/// Quantizes and dequantizes ordinary tensors, outside pages. A row is the tensor's last axis, and
/// any number of leading axes may come before it.

#include <optional>
#include <vector>

#include "kvcache/quant/memory.h"
#include "kvcache/quant/options.h"

namespace kvcache {

/// How the block scales of a `Quantized` tensor are arranged in memory.
enum class ScaleLayout : uint8_t {
  kLinear,  ///< One row of scales for each row of values, in the same order.
  /// The swizzled layout of Blackwell's GEMMs: tiles of 128 x 4 scales, padded with zeros, in a
  /// contiguous tensor of `TiledScaleShape`. Only for formats with one-byte block scales.
  kTiled,
};

/// A non-owning view of a quantized tensor: its format, and one tensor for each plane. A plane is
/// one part of every row, such as the codes or the block scales.
struct Quantized {
  Format format = Format::kFp8;  ///< How the rows are coded.
  /// Exactly the planes that the format has, on one device. Each has the tensor's leading axes and
  /// then its own width from `PlaneRowsOf`, with a stride of 1. Row scales have only the leading
  /// axes, and tiled block scales have `TiledScaleShape`. A plane of one-byte elements may also be
  /// uint8.
  Planes planes{};
  /// How many values share a block scale, or 0 for the format's own size. Only `mxfp4` and `kvfp4`
  /// have a choice: 16, 32, 64 or 128.
  int block_size = 0;
  ScaleLayout scale_layout = ScaleLayout::kLinear;  ///< The arrangement of the block scales.
};

/// The tensor to allocate for one plane of a quantized tensor.
struct PlaneShape {
  DType dtype = DType::kUint8;   ///< The type of the plane's elements.
  std::vector<int64_t> shape{};  ///< The size of each axis, in elements of `dtype`.
};

/// Returns the dtype and shape of each plane that `Quantize` needs for a tensor of `shape`, and
/// nothing for a plane that the format lacks. `like` gives the format, block size and scale layout;
/// its planes are ignored.
///
/// Fails with `kInvalidArgument` for an invalid or empty `shape`, or if the format does not take
/// that row width, block size or scale layout.
KVCACHE_API absl::StatusOr<PerPlane<std::optional<PlaneShape>>> PlaneShapesOf(
    const Quantized& like, std::span<const int64_t> shape);

/// Owns the planes of a quantized tensor, and converts to a `Quantized` view. Its planes also suit
/// `Gather` and `StoreQuantized`. It can be moved but not copied.
class KVCACHE_API QuantizedTensor {
 public:
  /// Allocates uninitialised planes on `device` for a tensor of `shape`. `like` gives the format,
  /// block size and scale layout; its planes are ignored. It may wait for the device, and fails as
  /// `PlaneShapesOf` and `Tensor::Empty` do.
  static absl::StatusOr<QuantizedTensor> Empty(const Quantized& like,
                                               const std::vector<int64_t>& shape,
                                               Device device = {});

  /// Returns a view of the tensor. A copy of the view is valid until the memory is freed.
  const Quantized& view() const { return view_; }
  /// Lets a `QuantizedTensor` be passed wherever a `Quantized` is expected.
  operator const Quantized&() const { return view_; }
  /// Returns views of the planes alone, as `Gather` and `StoreQuantized` take them.
  const Planes& planes() const { return view_.planes; }

 private:
  PerPlane<Tensor> memory_;
  Quantized view_;
};

/// Returns the shape that `quantized` has once dequantized. Fails with `kInvalidArgument` if it has
/// no codes plane, or if the format does not take the row width that the codes imply.
KVCACHE_API absl::StatusOr<std::vector<int64_t>> ShapeOf(const Quantized& quantized);

/// Quantizes `rows`, which are bf16, fp16 or fp32 `[..., dim]`, into the planes of `out`. It
/// enqueues on `launch.stream`, on the device of `rows`.
///
/// A static scale or a channel table for each head needs rows of `[tokens, heads, dim]`. Fails with
/// `kInvalidArgument` if the planes are not those of `PlaneShapesOf`, if they are misaligned on a
/// GPU, or if the format does not take one of the options.
KVCACHE_API absl::Status Quantize(const TensorView& rows, const Quantized& out,
                                  const Launch& launch = {}, const EncodeOptions& options = {});

/// Decodes all of `quantized` into `out`, which is bf16, fp16 or fp32 of `ShapeOf(quantized)`. It
/// enqueues on `launch.stream`, on the device of the planes.
///
/// `options` repeats the static scale, rotation and channels that `Quantize` was given. Fails with
/// `kInvalidArgument` if a tensor or an option does not suit the format.
KVCACHE_API absl::Status Dequantize(const Quantized& quantized, const TensorView& out,
                                    const Launch& launch = {}, const DecodeOptions& options = {});

/// Decodes chosen indices of the first axis, as in `out = dequantized[indices]`. It enqueues on
/// `launch.stream`, and takes the same `options` as `Dequantize`.
///
/// `indices` is int32 or int64, of any shape. `out` is bf16, fp16 or fp32, with the axes of
/// `indices` and then the tensor's remaining axes. A negative index gives zeros. For an index past
/// the end, the CPU returns `kOutOfRange`, and a GPU gives zeros and counts a fault.
KVCACHE_API absl::Status DequantizeRows(const Quantized& quantized, const TensorView& indices,
                                        const TensorView& out, const Launch& launch = {},
                                        const DecodeOptions& options = {});

/// Returns the shape of `[rows, columns]` block scales in `ScaleLayout::kTiled`: `rows` rounded up
/// to a multiple of 128, and `columns` to a multiple of 4.
KVCACHE_API std::array<int64_t, 2> TiledScaleShape(int64_t rows, int64_t columns);

/// Copies one-byte block scales from `linear`, of `[rows, columns]`, into `ScaleLayout::kTiled`,
/// and zeroes the padding. It enqueues on `launch.stream`.
///
/// Fails with `kInvalidArgument` unless `tiled` is a contiguous one-byte tensor on the same device,
/// with as many elements as `TiledScaleShape(rows, columns)` has.
KVCACHE_API absl::Status TileScales(const TensorView& linear, const TensorView& tiled,
                                    const Launch& launch = {});

/// Copies one-byte block scales from `ScaleLayout::kTiled` into `linear`, of `[rows, columns]`. It
/// enqueues on `launch.stream`.
///
/// Fails with `kInvalidArgument` unless `tiled` is a contiguous one-byte tensor on the same device,
/// with as many elements as `TiledScaleShape(rows, columns)` has.
KVCACHE_API absl::Status UntileScales(const TensorView& tiled, const TensorView& linear,
                                      const Launch& launch = {});

}  // namespace kvcache
