#include "dense/planes.h"

#include "errors.h"

namespace kvcache {
namespace internal {
namespace {

absl::StatusOr<PerPlane<PlaneRow>> CheckedPlaneRows(const Quantized& quantized, int64_t dim) {
  KVCACHE_ASSIGN_OR_RETURN(const auto rows,
                           PlaneRowsOf(quantized.format, dim, quantized.block_size));
  const PlaneRow& scales = rows[PlaneKind::kBlockScales];
  if (quantized.scale_layout == ScaleLayout::kTiled &&
      (scales.width == 0 || SizeOf(scales.dtype) != 1)) {
    return Invalid("scale_layout: got tiled, but ", quantized.format,
                   " has no one-byte block scales");
  }
  return rows;
}

int PlaneAlignment(PlaneKind kind, const RowFormat& row, int chunks) {
  if (!IsWholeChunks(row.dim)) return 1;
  CodecTraits traits = InfoOf(row.format).traits;
  if (row.block_size != 0) traits.block_size = row.block_size;
  return AlignmentFor(kind, traits, chunks);
}

}  // namespace

absl::StatusOr<uint32_t> CheckTiled(std::string_view name, const TensorView& tiled, Device device,
                                    int64_t rows, int64_t columns) {
  KVCACHE_RETURN_IF_ERROR(CheckContiguous(name, tiled, device));
  if (rows > kMaxRows || columns > kMaxDim || tiled.elements() / kTileColumns > kMaxRows) {
    return Invalid(name, ": got ", rows, " rows of ", columns, " scales, needs under 2^33 in all");
  }
  const auto shape = TiledScaleShape(rows, columns);
  if (SizeOf(tiled.dtype) != 1 || tiled.elements() != shape[0] * shape[1]) {
    return Invalid(name, ": got ", tiled, ", needs ", shape[0], " x ", shape[1],
                   " one-byte scales for the tiled layout");
  }
  return static_cast<uint32_t>(shape[1] / kTileColumns);
}

absl::StatusOr<DenseCodes> CodesOf(const Quantized& quantized) {
  const std::optional<TensorView>& codes = quantized.planes[PlaneKind::kCodes];
  if (!codes.has_value() || codes->rank < 1) {
    return Invalid("codes: got none, needs a tensor with at least one axis");
  }
  KVCACHE_RETURN_IF_ERROR(CheckShape("codes", *codes));
  int64_t dim = std::min(codes->shape[codes->rank - 1], 2 * kMaxDim);
  if (static_cast<size_t>(quantized.format) < kFormats.size()) {
    const FormatInfo& info = InfoOf(quantized.format);
    dim = dim * (info.traits.code_bits == 4 ? 2 : 1) + info.packing.tail;
  }
  KVCACHE_RETURN_IF_ERROR(CheckedPlaneRows(quantized, dim).status());
  return DenseCodes{*codes, {quantized.format, dim, quantized.block_size}};
}

absl::StatusOr<DenseLocator> LocatorOf(const Quantized& quantized, const RowFormat& row,
                                       const RowShape& shape, Access access) {
  KVCACHE_ASSIGN_OR_RETURN(auto rows, CheckedPlaneRows(quantized, row.dim));
  KVCACHE_ASSIGN_OR_RETURN(const RowGrid grid, GridOf(shape));
  DenseLocator locator;
  Planes strided = quantized.planes;
  std::optional<TensorView> tiled;
  if (quantized.scale_layout == ScaleLayout::kTiled) tiled.swap(strided[PlaneKind::kBlockScales]);
  if (tiled.has_value()) {
    const int64_t columns = std::exchange(rows[PlaneKind::kBlockScales].width, 0);
    KVCACHE_ASSIGN_OR_RETURN(locator.tiles_across,
                             CheckTiled("block_scales", *tiled, shape.device, grid.rows, columns));
    locator.inner_size = grid.inner.divisor();
    locator.head_count = grid.heads.divisor();
  }
  KVCACHE_ASSIGN_OR_RETURN(locator.planes, PlanesOf(strided, shape, rows, access));
  if (tiled.has_value()) {
    locator.planes[PlaneKind::kBlockScales].data = static_cast<char*>(tiled->data);
  }

  for (int i = 0; shape.device.is_cuda() && i < kPlaneKinds; ++i) {
    const auto kind = static_cast<PlaneKind>(i);
    if (const int alignment = PlaneAlignment(kind, row, 1);
        !locator.planes[kind].AlignedTo(alignment)) {
      return Invalid(kind,
                     ": got misaligned rows, needs a pointer and strides that are multiples of ",
                     alignment, " bytes");
    }
  }
  return locator;
}

absl::Status ZeroTilePadding(const Quantized& out, int64_t scale_count, Stream stream) {
  const std::optional<TensorView>& scales = out.planes[PlaneKind::kBlockScales];
  const bool padded =
      out.scale_layout == ScaleLayout::kTiled && scales && scales->elements() != scale_count;
  return padded ? FillZeros(*scales, stream) : absl::OkStatus();
}

bool IsAligned(const DenseLocator& locator, const RowFormat& row, int chunks) {
  for (int i = 0; i < kPlaneKinds; ++i) {
    const auto kind = static_cast<PlaneKind>(i);
    if (!locator.planes[kind].AlignedTo(PlaneAlignment(kind, row, chunks))) return false;
  }
  return true;
}

}  // namespace internal

absl::StatusOr<PerPlane<std::optional<PlaneShape>>> PlaneShapesOf(
    const Quantized& like, std::span<const int64_t> shape) try {
  if (shape.empty()) return internal::Invalid("rows: got a scalar, needs at least one axis");
  KVCACHE_RETURN_IF_ERROR(internal::CheckShape("rows", TensorView(nullptr, DType::kUint8, shape)));
  KVCACHE_ASSIGN_OR_RETURN(const auto rows, internal::CheckedPlaneRows(like, shape.back()));
  const std::span<const int64_t> leading = shape.first(shape.size() - 1);
  PerPlane<std::optional<PlaneShape>> shapes;
  for (int i = 0; i < kPlaneKinds; ++i) {
    const auto kind = static_cast<PlaneKind>(i);
    if (rows[kind].width == 0) continue;
    PlaneShape plane{rows[kind].dtype, {leading.begin(), leading.end()}};
    if (kind == PlaneKind::kBlockScales && like.scale_layout == ScaleLayout::kTiled) {
      const auto tiled =
          TiledScaleShape(TensorView(nullptr, plane.dtype, leading).elements(), rows[kind].width);
      plane.shape.assign(tiled.begin(), tiled.end());
    } else if (kind != PlaneKind::kRowScales) {
      plane.shape.push_back(rows[kind].width);
    }
    shapes[kind] = std::move(plane);
  }
  return shapes;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<QuantizedTensor> QuantizedTensor::Empty(const Quantized& like,
                                                       const std::vector<int64_t>& shape,
                                                       Device device) try {
  KVCACHE_ASSIGN_OR_RETURN(const auto shapes, PlaneShapesOf(like, shape));
  QuantizedTensor tensor;
  tensor.view_ = {like.format, {}, like.block_size, like.scale_layout};
  for (int i = 0; i < kPlaneKinds; ++i) {
    const std::optional<PlaneShape>& plane = shapes.items[i];
    if (!plane.has_value()) continue;
    KVCACHE_ASSIGN_OR_RETURN(tensor.memory_.items[i],
                             Tensor::Empty(plane->dtype, plane->shape, device));
    tensor.view_.planes.items[i] = tensor.memory_.items[i].view();
  }
  return tensor;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<std::vector<int64_t>> ShapeOf(const Quantized& quantized) try {
  KVCACHE_ASSIGN_OR_RETURN(const internal::DenseCodes dense, internal::CodesOf(quantized));
  std::vector<int64_t> shape(dense.leading().begin(), dense.leading().end());
  shape.push_back(dense.row.dim);
  return shape;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
