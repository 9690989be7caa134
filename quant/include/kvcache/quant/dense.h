#pragma once

// Quantized tensors outside pages. A row is the last axis; any axes may come before it.

#include <optional>
#include <vector>

#include "kvcache/quant/memory.h"
#include "kvcache/quant/options.h"

namespace kvcache {

enum class ScaleLayout : uint8_t {
  kLinear,
  // Blackwell's GEMM layout, for one-byte block scales: 128 x 4 tiles padded with zeros, in a
  // contiguous tensor of TiledScaleShape.
  kTiled,
};

// Views of a quantized tensor's planes. Each has the tensor's leading axes and then its own width
// (PlaneRowsOf); row scales have only the leading axes.
struct Quantized {
  Format format = Format::kFp8;
  Planes planes{};
  int block_size = 0;  // mxfp4 and kvfp4 take 16, 32, 64 or 128. 0 is the format's own.
  ScaleLayout scale_layout = ScaleLayout::kLinear;
};

struct PlaneShape {
  DType dtype = DType::kUint8;
  std::vector<int64_t> shape{};
};

// The tensors to allocate for quantizing one of `shape`. The planes of `like` are ignored.
KVCACHE_API absl::StatusOr<PerPlane<std::optional<PlaneShape>>> PlaneShapesOf(
    const Quantized& like, std::span<const int64_t> shape);

// Owns the planes of a quantized tensor. They also suit Gather and StoreQuantized.
class KVCACHE_API QuantizedTensor {
 public:
  static absl::StatusOr<QuantizedTensor> Empty(const Quantized& like,
                                               const std::vector<int64_t>& shape,
                                               Device device = {});

  const Quantized& view() const { return view_; }
  operator const Quantized&() const { return view_; }
  const Planes& planes() const { return view_.planes; }

 private:
  PerPlane<Tensor> memory_;
  Quantized view_;
};

// The shape of the tensor that `quantized` stands for.
KVCACHE_API absl::StatusOr<std::vector<int64_t>> ShapeOf(const Quantized& quantized);

// A scale for each head needs rows of [tokens, heads, dim].
KVCACHE_API absl::Status Quantize(const TensorView& rows, const Quantized& out,
                                  const Launch& launch = {}, const EncodeOptions& options = {});

KVCACHE_API absl::Status Dequantize(const Quantized& quantized, const TensorView& out,
                                    const Launch& launch = {}, const DecodeOptions& options = {});

// out = dequantized[indices], for indices of any shape into the first axis. A negative index gives
// zeros, and one past the end is a fault.
KVCACHE_API absl::Status DequantizeRows(const Quantized& quantized, const TensorView& indices,
                                        const TensorView& out, const Launch& launch = {},
                                        const DecodeOptions& options = {});

// [rows, columns] rounded up to whole tiles.
KVCACHE_API std::array<int64_t, 2> TiledScaleShape(int64_t rows, int64_t columns);

// Between linear scales of [rows, columns], one byte each, and their tiled form.
KVCACHE_API absl::Status TileScales(const TensorView& linear, const TensorView& tiled,
                                    const Launch& launch = {});
KVCACHE_API absl::Status UntileScales(const TensorView& tiled, const TensorView& linear,
                                      const Launch& launch = {});

}  // namespace kvcache
