#include "rows/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "errors.h"
#include "kvcache/quant/fault_record.h"

namespace kvcache::internal {
namespace {

absl::Status CheckScale(double scale) {
  const bool fits_float = std::abs(scale) <= std::numeric_limits<float>::max();
  if (fits_float && IsUsableScale(static_cast<float>(scale))) return absl::OkStatus();
  return Invalid("scale: got ", scale, ", needs a number from 1e-30 to 1e30");
}

absl::StatusOr<StaticScale> StaticScaleOf(Format format, const Scale& scale,
                                          const RowShape& shape) {
  const bool given = !std::holds_alternative<std::monostate>(scale);
  if (InfoOf(format).traits.outer_scale != OuterScale::kStatic) {
    if (given) return Invalid("scale: got one, but ", format, " takes none");
    return StaticScale{};
  }
  if (!given) return Invalid("scale: got none, but ", format, " needs the caller's");
  if (const double* number = std::get_if<double>(&scale)) {
    KVCACHE_RETURN_IF_ERROR(CheckScale(*number));
    return StaticScale{.number = static_cast<float>(*number)};
  }

  const auto& tensor = std::get<TensorView>(scale);
  KVCACHE_RETURN_IF_ERROR(CheckContiguous("scale", tensor, shape.device));
  const int64_t heads = shape.heads.size() == 1 ? shape.heads[0] : 1;
  const int64_t count = tensor.elements();
  if (tensor.dtype != DType::kFp32 || (count != 1 && count != heads)) {
    return Invalid("scale: got ", tensor, ", needs float32 with one value or one for each of ",
                   heads, " heads");
  }
  const auto* values = static_cast<const float*>(tensor.data);
  for (int64_t i = 0; !shape.device.is_cuda() && i < count; ++i) {
    KVCACHE_RETURN_IF_ERROR(CheckScale(values[i]));
  }
  return StaticScale{values, count == 1 ? 0 : 1};
}

absl::StatusOr<Rotator> RotatorOf(const Rotation& rotation, int64_t dim, Device device) {
  const int size = rotation.size;
  if (size == 0 && !rotation.matrix.has_value()) return Rotator{};
  KVCACHE_RETURN_IF_ERROR(CheckWholeChunks("rotation", dim));
  if (size != 16 && size != 32 && size != 64 && size != 128) {
    return Invalid("rotation: got size ", size, ", needs 16, 32, 64 or 128");
  }
  if (dim % size != 0) {
    return Invalid("rotation: got size ", size, ", needs one that divides the width ", dim);
  }
  Rotator rotator{.size = static_cast<uint32_t>(size),
                  .hadamard_scale = static_cast<float>(1 / std::sqrt(size))};
  if (rotation.matrix.has_value()) {
    const TensorView& matrix = *rotation.matrix;
    KVCACHE_RETURN_IF_ERROR(CheckFloat("rotation", matrix));
    KVCACHE_RETURN_IF_ERROR(CheckContiguous("rotation", matrix, device));
    if (matrix.rank != 2 || matrix.shape[0] != size || matrix.shape[1] != size) {
      return Invalid("rotation: got ", matrix, ", needs shape [", size, ", ", size, "]");
    }
    if (device.is_cuda() && reinterpret_cast<uintptr_t>(matrix.data) % 16 != 0) {
      return Invalid("rotation: got a misaligned pointer, needs a multiple of 16");
    }
    rotator.matrix = static_cast<const char*>(matrix.data);
    rotator.dtype = matrix.dtype;
  }
  return rotator;
}

// On the CPU each value must be `usable`, which `needs` puts in words.
absl::StatusOr<ChannelTable> ChannelTableOf(std::string_view name, const TensorView& tensor,
                                            const RowShape& shape, int64_t dim,
                                            bool (*usable)(float), std::string_view needs) {
  KVCACHE_RETURN_IF_ERROR(CheckWholeChunks(name, dim));
  KVCACHE_RETURN_IF_ERROR(CheckShape(name, tensor));
  const int64_t heads = shape.heads.size() == 1 ? shape.heads[0] : 1;
  const int64_t rows = tensor.rank == 2 ? tensor.shape[0] : 1;
  if (tensor.dtype != DType::kFp32 || tensor.rank < 1 || tensor.rank > 2 ||
      tensor.sizes().back() != dim || (rows != 1 && rows != heads)) {
    return Invalid(name, ": got ", tensor, ", needs float32 of [", dim, "] or [", heads, ", ", dim,
                   "]");
  }
  KVCACHE_RETURN_IF_ERROR(CheckContiguous(name, tensor, shape.device));
  if (shape.device.is_cuda() && reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0) {
    return Invalid(name, ": got a misaligned pointer, needs a multiple of 16");
  }
  const auto* values = static_cast<const float*>(tensor.data);
  for (int64_t i = 0; !shape.device.is_cuda() && i < rows * dim; ++i) {
    if (!usable(values[i])) {
      return Invalid(name, ": got ", values[i], " at index ", i, ", needs ", needs);
    }
  }
  return ChannelTable{static_cast<const char*>(tensor.data), rows == 1 ? 0 : 4 * dim};
}

template <class Options>
void AddCodingOperands(const Options& options, Operands& operands) {
  if (const auto* scale = std::get_if<TensorView>(&options.scale)) operands.Input("scale", *scale);
  operands.Input("rotation", options.rotation.matrix)
      .Input("channel_offset", options.channels.offset)
      .Input("channel_scale", options.channels.scale);
}

}  // namespace

void AddOperands(const Planes& planes, Access access, Operands& operands) {
  for (int i = 0; i < kPlaneKinds; ++i) {
    const std::string_view name = Name(static_cast<PlaneKind>(i));
    if (const std::optional<TensorView>& plane = planes.items[i]) {
      access == Access::kWrite ? operands.Output(name, *plane) : operands.Input(name, *plane);
    }
  }
}

void AddOperands(const EncodeOptions& options, Operands& operands) {
  AddCodingOperands(options, operands);
  if (options.clip_mask.has_value()) operands.Output("clip_mask", *options.clip_mask);
  if (options.norm.has_value()) operands.Input("norm_weight", options.norm->weight);
  if (const std::optional<Rope>& rope = options.rope) {
    operands.Input("cos", rope->cos).Input("sin", rope->sin).Input("positions", rope->positions);
  }
}

void AddOperands(const DecodeOptions& options, Operands& operands) {
  AddCodingOperands(options, operands);
}

absl::Status CheckWholeChunks(std::string_view user, int64_t dim) {
  if (IsWholeChunks(dim)) return absl::OkStatus();
  return Invalid(user, ": got rows of ", dim, ", needs a width that is a multiple of ",
                 codec::kChunkValues);
}

struct FaultAccess {
  static FaultCounts* CountsOf(const FaultRecord& record) {
    return record.counts_.data<FaultCounts>();
  }
};

absl::StatusOr<FaultSink> FaultSinkOf(const Launch& launch, Device device) {
  if (launch.faults == nullptr) return FaultSink{};
  if (launch.faults->device() != device) {
    return Invalid("faults: got a record on ", launch.faults->device(), ", needs one on ", device);
  }
  return FaultSink{FaultAccess::CountsOf(*launch.faults)};
}

absl::StatusOr<Coding> CodingOf(const RowFormat& row, const RowShape& shape, const Launch& launch,
                                const Scale& scale, const Rotation& rotation) {
  Coding coding;
  coding.format = row.format;
  coding.dim = static_cast<uint32_t>(row.dim);
  coding.block_shift =
      codec::Log2(row.block_size != 0 ? row.block_size : InfoOf(row.format).traits.block_size);
  KVCACHE_ASSIGN_OR_RETURN(coding.scale, StaticScaleOf(row.format, scale, shape));
  KVCACHE_ASSIGN_OR_RETURN(coding.rotator, RotatorOf(rotation, row.dim, shape.device));
  KVCACHE_ASSIGN_OR_RETURN(coding.faults, FaultSinkOf(launch, shape.device));
  return coding;
}

absl::StatusOr<Coding> CodingOf(const RowFormat& row, const RowShape& shape, const Launch& launch,
                                const EncodeOptions& options) {
  const CodecTraits& traits = InfoOf(row.format).traits;
  if (options.ties != Ties::kDefault && !traits.microscaled) {
    return Invalid("ties: got a rule for ", row.format, ", but only mxfp4 and kvfp4 take one");
  }
  if (options.search != ScaleSearch::kNone && !traits.searchable) {
    return Invalid("search: got one for ", row.format, ", but only the nvfp4 formats take one");
  }
  KVCACHE_ASSIGN_OR_RETURN(Coding coding,
                           CodingOf(row, shape, launch, options.scale, options.rotation));
  coding.rules = {options.ties, options.search};
  return coding;
}

absl::StatusOr<StridedRows> ClipMaskOf(const RowFormat& row, const RowShape& shape,
                                       const EncodeOptions& options) {
  if (!options.clip_mask.has_value()) return StridedRows{};
  const FormatInfo& info = InfoOf(row.format);
  if (info.traits.code_bits != 4 || info.packing.tail != 0) {
    return Invalid("clip_mask: got one for ", row.format, ", but it needs a plain FP4 format");
  }
  return PlaneOf("clip_mask", *options.clip_mask, shape, {DType::kUint8, row.dim / 8}, true,
                 Access::kWrite);
}

absl::StatusOr<Shaping> ShapingOf(const EncodeOptions& options, int64_t dim, Device device) {
  Shaping shaping;
  if (const std::optional<RmsNorm>& norm = options.norm) {
    KVCACHE_RETURN_IF_ERROR(CheckWholeChunks("norm_weight", dim));
    if (dim > kMaxNormDim) {
      return Invalid("norm_weight: got rows of ", dim, ", needs at most ", kMaxNormDim);
    }
    if (std::isnan(norm->epsilon) || norm->epsilon < 0 || norm->epsilon > 1) {
      return Invalid("norm_epsilon: got ", norm->epsilon, ", needs 0 to 1");
    }
    KVCACHE_ASSIGN_OR_RETURN(const ValueRows weight,
                             VectorRowsOf("norm_weight", norm->weight, {{}, {}, device}, dim));
    shaping.weight = weight.rows.data;
    shaping.weight_dtype = weight.dtype;
    shaping.epsilon = static_cast<float>(norm->epsilon);
  }
  if (const std::optional<Rope>& rope = options.rope) {
    KVCACHE_RETURN_IF_ERROR(CheckWholeChunks("rope", dim));
    const TensorView& table = rope->cos;
    const int64_t pairs = table.shape[1];
    if (table.rank != 2 || table.shape[0] < 1 || table.shape[0] > kMaxRows || pairs < 8 ||
        pairs % 8 != 0 || pairs > dim / 2) {
      return Invalid("cos: got ", table,
                     ", needs shape [positions, pairs], with pairs a multiple of 8 up to ",
                     dim / 2);
    }
    if (rope->pairing > RopePairing::kHalves) {
      return Invalid("rope_pairing: got ", static_cast<int>(rope->pairing),
                     ", needs a value of kvcache::RopePairing");
    }
    const RowShape shape{table.sizes().first(1), {}, device};
    KVCACHE_ASSIGN_OR_RETURN(const ValueRows cos, VectorRowsOf("cos", table, shape, pairs));
    KVCACHE_ASSIGN_OR_RETURN(const ValueRows sin, VectorRowsOf("sin", rope->sin, shape, pairs));
    if (sin.dtype != cos.dtype || sin.rows.inner != cos.rows.inner) {
      return Invalid("sin: got ", rope->sin, ", needs the dtype and strides of cos");
    }
    shaping.cos = cos.rows.data;
    shaping.sin = sin.rows.data;
    shaping.table_stride = cos.rows.inner;
    shaping.table_rows = static_cast<uint32_t>(table.shape[0]);
    const bool halves = rope->pairing == RopePairing::kHalves;
    shaping.rope_start = static_cast<uint32_t>(halves ? dim : dim - 2 * pairs);
    shaping.rope_half = static_cast<uint32_t>(halves ? pairs : 0);
    shaping.table_dtype = cos.dtype;
  }
  return shaping;
}

absl::StatusOr<ChannelMap> ChannelMapOf(const Channels& channels, const RowShape& shape,
                                        int64_t dim) {
  ChannelMap map;
  if (channels.offset.has_value()) {
    const auto is_finite = [](float offset) { return std::isfinite(offset); };
    KVCACHE_ASSIGN_OR_RETURN(map.offset, ChannelTableOf("channel_offset", *channels.offset, shape,
                                                        dim, is_finite, "finite numbers"));
  }
  if (channels.scale.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(
        map.scale, ChannelTableOf("channel_scale", *channels.scale, shape, dim, IsUsableScale,
                                  "numbers from 1e-30 to 1e30"));
  }
  return map;
}

absl::StatusOr<Indices> PositionsOf(const EncodeOptions& options, const RowShape& shape) {
  if (!options.rope.has_value()) return Indices{};
  const std::optional<TensorView>& positions = options.rope->positions;
  if (!positions.has_value() || !std::ranges::equal(positions->sizes(), shape.tokens)) {
    return Invalid("positions: got ", positions.has_value() ? Describe(*positions) : "none",
                   ", but rope needs shape ", shape.tokens);
  }
  return IndicesOf("positions", *positions, shape.device);
}

int AlignmentFor(PlaneKind kind, const CodecTraits& traits, int chunks) {
  switch (kind) {
    case PlaneKind::kCodes:
      return std::min(2 * traits.code_bits * chunks, 16);
    case PlaneKind::kBlockScales:
      return traits.block_size == 16 ? chunks : SizeOf(traits.block_scale_dtype);
    case PlaneKind::kRowScales:
      return 4;
    case PlaneKind::kRefinement:
      return 4 * chunks;
    default:
      return 16;
  }
}

}  // namespace kvcache::internal
