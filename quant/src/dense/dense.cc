#include "kvcache/quant/dense.h"

#include "dense/planes.h"
#include "errors.h"
#include "kvcache/quant/memory.h"
#include "rows/run.h"

namespace kvcache {
namespace {

using internal::Access;
using internal::DenseLocator;
using internal::Invalid;
using internal::RowShape;

// From two leading axes on, the last of them counts as heads.
RowShape WholeShape(std::span<const int64_t> leading, Device device) {
  const size_t tokens = leading.size() < 2 ? leading.size() : leading.size() - 1;
  return {leading.first(tokens), leading.subspan(tokens), device};
}

// Otherwise a whole read and a selective one would disagree on which axis is the heads.
template <class Options>
absl::Status CheckPerHead(const Options& options, size_t leading_axes) {
  if (leading_axes == 2) return absl::OkStatus();
  constexpr std::string_view kUnless = " unless rows are [tokens, heads, dim]";
  const TensorView* scale = std::get_if<TensorView>(&options.scale);
  if (scale != nullptr && scale->elements() != 1) {
    return Invalid("scale: got ", *scale, ", needs one value", kUnless);
  }
  for (const auto& [name, table] : {std::pair{"channel_offset", &options.channels.offset},
                                    std::pair{"channel_scale", &options.channels.scale}}) {
    if (table->has_value() && (*table)->rank == 2 && (*table)->shape[0] != 1) {
      return Invalid(name, ": got ", **table, ", needs one row", kUnless);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckReadDisjoint(const Quantized& quantized, const std::optional<TensorView>& indices,
                               const TensorView& out, const DecodeOptions& options) {
  internal::Operands operands;
  AddOperands(quantized.planes, Access::kRead, operands);
  AddOperands(options, operands);
  return operands.Input("indices", indices).Output("out", out).CheckDisjoint();
}

}  // namespace

absl::Status Quantize(const TensorView& rows, const Quantized& out, const Launch& launch,
                      const EncodeOptions& options) try {
  KVCACHE_RETURN_IF_ERROR(internal::CheckShape("rows", rows));
  if (rows.rank == 0) return Invalid("rows: got a scalar, needs at least one axis");
  const std::span<const int64_t> leading = rows.sizes().first(rows.rank - 1);
  const RowShape shape = WholeShape(leading, rows.device);
  const internal::RowFormat row{out.format, rows.sizes().back(), out.block_size};
  internal::EncodeJob<DenseLocator> job;
  KVCACHE_ASSIGN_OR_RETURN(job.target, LocatorOf(out, row, shape, Access::kWrite));
  KVCACHE_RETURN_IF_ERROR(CheckPerHead(options, leading.size()));
  KVCACHE_RETURN_IF_ERROR(PlanEncode(row, shape, "rows", rows, launch, options, job));
  internal::Operands operands;
  AddOperands(out.planes, Access::kWrite, operands);
  AddOperands(options, operands);
  KVCACHE_RETURN_IF_ERROR(operands.Input("rows", rows).CheckDisjoint());
  KVCACHE_RETURN_IF_ERROR(RefuseBadPositions(shape.device, job));
  job.planes_aligned = IsAligned(job.target, row, 2);

  KVCACHE_RETURN_IF_ERROR(internal::ZeroTilePadding(
      out, job.grid.rows * (row.dim >> job.coding.block_shift), launch.stream));
  return internal::RunEncode<DenseLocator>(shape.device, launch, {&job, 1});
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status Dequantize(const Quantized& quantized, const TensorView& out, const Launch& launch,
                        const DecodeOptions& options) try {
  KVCACHE_ASSIGN_OR_RETURN(const internal::DenseCodes dense, internal::CodesOf(quantized));
  const RowShape shape = WholeShape(dense.leading(), dense.codes.device);
  internal::DecodeJob<internal::IndexedLocator> job;
  KVCACHE_ASSIGN_OR_RETURN(job.source.dense, LocatorOf(quantized, dense.row, shape, Access::kRead));
  KVCACHE_RETURN_IF_ERROR(CheckPerHead(options, dense.leading().size()));
  KVCACHE_RETURN_IF_ERROR(PlanDecode(dense.row, shape, out, launch, options, job));
  KVCACHE_RETURN_IF_ERROR(CheckReadDisjoint(quantized, std::nullopt, out, options));
  return RunDecode(shape.device, launch, job);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status DequantizeRows(const Quantized& quantized, const TensorView& indices,
                            const TensorView& out, const Launch& launch,
                            const DecodeOptions& options) try {
  KVCACHE_ASSIGN_OR_RETURN(const internal::DenseCodes dense, internal::CodesOf(quantized));
  const std::span<const int64_t> leading = dense.leading();
  if (leading.empty()) return Invalid("codes: got ", dense.codes, ", needs an axis to index");
  const RowShape stored{leading.first(1), leading.subspan(1), dense.codes.device};
  const RowShape shape{indices.sizes(), stored.heads, stored.device};
  internal::DecodeJob<internal::IndexedLocator> job;
  KVCACHE_ASSIGN_OR_RETURN(job.source.dense,
                           LocatorOf(quantized, dense.row, stored, Access::kRead));
  KVCACHE_ASSIGN_OR_RETURN(job.source.indices,
                           internal::IndicesOf("indices", indices, shape.device));
  job.source.index_limit = static_cast<uint32_t>(leading[0]);
  KVCACHE_RETURN_IF_ERROR(CheckPerHead(options, leading.size()));
  KVCACHE_RETURN_IF_ERROR(PlanDecode(dense.row, shape, out, launch, options, job));
  KVCACHE_RETURN_IF_ERROR(CheckReadDisjoint(quantized, indices, out, options));
  KVCACHE_RETURN_IF_ERROR(RefuseBadIndices(
      shape.device, job.grid, job.source, [&](uint32_t token, internal::Found found) {
        return internal::OutOfRange("indices: got ", found.index, " at index ", token,
                                    ", needs one under ", leading[0]);
      }));
  return RunDecode(shape.device, launch, job);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
