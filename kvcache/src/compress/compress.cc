#include "kvcache/compress.h"

#include "compress/choice.h"
#include "compress/cpu.h"
#include "cuda/runtime.h"
#include "dense/planes.h"
#include "errors.h"
#include "paged/select.h"

namespace kvcache {
namespace internal {
namespace {

absl::StatusOr<Format> PlainFormat(std::string_view name, DType dtype) {
  KVCACHE_RETURN_IF_ERROR(CheckFloat(name, TensorView(nullptr, dtype, {0})));
  if (dtype == DType::kFp32) return Format::kFp32;
  return dtype == DType::kBf16 ? Format::kBf16 : Format::kFp16;
}

// Fills all of `job` but where the entries go.
absl::Status Plan(const TensorView& kv, const TensorView& gate, const Compressor& compressor,
                  const RowFormat& row, Device device, const Launch& launch,
                  const EncodeOptions& options, CompressJob& job) {
  const int64_t ratio = compressor.ratio;
  if (ratio < 1 || ratio > kMaxRatio) {
    return Invalid("ratio: got ", ratio, ", needs 1 to ", kMaxRatio);
  }
  KVCACHE_RETURN_IF_ERROR(CheckWholeChunks("dim", row.dim));
  if (row.dim > kMaxNormDim) {
    return Invalid("dim: got entries of ", row.dim, ", needs at most ", kMaxNormDim);
  }
  const int64_t width = row.dim * (compressor.overlap ? 2 : 1);
  if (kv.rank != 2 || kv.shape[0] > kMaxRows - kMaxCompressSequences) {
    return Invalid("kv: got ", kv, ", needs shape [tokens, ", width, "]");
  }
  const RowShape shape{kv.sizes().first(1), {}, device};
  KVCACHE_ASSIGN_OR_RETURN(const ValueRows kv_rows, VectorRowsOf("kv", kv, shape, width));
  KVCACHE_ASSIGN_OR_RETURN(const ValueRows gate_rows, VectorRowsOf("gate", gate, shape, width));
  if (gate.dtype != kv.dtype) return Invalid("gate: got ", gate.dtype, ", needs kv's ", kv.dtype);
  if (compressor.bias.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(
        job.bias, VectorRowsOf("bias", *compressor.bias, {{&ratio, 1}, {}, device}, width));
  }
  if (options.clip_mask.has_value()) {
    return Invalid("clip_mask: got one, but the compressor writes none");
  }
  if (options.channels.offset.has_value() || options.channels.scale.has_value()) {
    return Invalid("channels: got an offset or a scale, but the compressor takes none");
  }
  if (options.rope.has_value() && options.rope->positions.has_value()) {
    return Invalid("positions: got some, but the compressor knows its own");
  }
  if (options.rope.has_value() && options.rope->pairing == RopePairing::kHalves) {
    return Invalid("rope_pairing: got halves, but the compressor takes adjacent pairs");
  }
  KVCACHE_ASSIGN_OR_RETURN(job.coding, CodingOf(row, shape, launch, options));
  KVCACHE_ASSIGN_OR_RETURN(job.shaping, ShapingOf(options, row.dim, device));
  job.kv = kv_rows.rows;
  job.gate = gate_rows.rows;
  job.dtype = kv.dtype;
  job.tokens = static_cast<uint32_t>(kv.shape[0]);
  job.ratio = codec::Divider(compressor.ratio);
  job.overlap = compressor.overlap;
  return absl::OkStatus();
}

absl::Status PlanPages(const PagedRows& entries, const PagedRows& state,
                       const Compressor& compressor, CompressJob& job) {
  const Device device = entries.pages.device;
  const LayoutSpec& spec = state.layout.spec();
  if (entries.layout.spec().heads != 1) {
    return Invalid("layout: got ", entries.layout.spec().heads, " heads, needs 1");
  }
  KVCACHE_ASSIGN_OR_RETURN(const LayoutSpec needed,
                           StateLayoutOf(compressor, job.coding.dim, job.dtype));
  if (spec.format != needed.format || spec.dim != needed.dim || spec.heads != needed.heads) {
    return Invalid("state_layout: got ", spec.format, " with ", spec.heads, " heads of ", spec.dim,
                   ", needs ", needed.format, " with 2 heads of ", needed.dim);
  }
  KVCACHE_RETURN_IF_ERROR(CheckTensor("state_pages", state.pages, device));
  KVCACHE_ASSIGN_OR_RETURN(job.entry_pages, entries.layout.ViewOf(entries.pages));
  KVCACHE_ASSIGN_OR_RETURN(job.state_pages, state.layout.ViewOf(state.pages));
  KVCACHE_ASSIGN_OR_RETURN(job.entry_table,
                           PageTableOf("page_table", entries.page_table, job.entry_pages, device));
  KVCACHE_ASSIGN_OR_RETURN(
      job.state_table, PageTableOf("state_page_table", state.page_table, job.state_pages, device));
  job.paged = true;
  job.sequences = job.entry_table.sequences;
  if (job.sequences > kMaxCompressSequences) {
    return Invalid("page_table: got ", job.sequences, " sequences, needs at most ",
                   kMaxCompressSequences);
  }
  if (job.state_table.sequences != job.sequences) {
    return Invalid("state_page_table: got ", state.page_table, ", needs page_table's ",
                   job.sequences, " sequences");
  }
  return absl::OkStatus();
}

absl::Status PlanBatch(const CompressBatch& batch, Device device, CompressJob& job) {
  KVCACHE_ASSIGN_OR_RETURN(job.offsets,
                           PerSequence("offsets", batch.offsets, job.sequences + 1, device));
  KVCACHE_ASSIGN_OR_RETURN(job.starts, PerSequence("starts", batch.starts, job.sequences, device));
  if (batch.unsettled.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(job.unsettled,
                             PerSequence("unsettled", *batch.unsettled, job.sequences, device));
  }
  return absl::OkStatus();
}

Operands InputsOf(const TensorView& kv, const TensorView& gate, const Compressor& compressor,
                  const EncodeOptions& options) {
  Operands operands;
  AddOperands(options, operands);
  return operands.Input("kv", kv).Input("gate", gate).Input("bias", compressor.bias);
}

absl::Status Run(const CompressJob& job, Device device, const Launch& launch) {
  if (job.sequences == 0 || (!job.paged && job.WindowOf(job.tokens) == 0)) return absl::OkStatus();
  if (device.is_cuda()) {
    return cuda::Run(device, [&] {
      return LaunchCompress(job, ChooseCompress(job, CompressHasClusters()), QueueOf(launch));
    });
  }
  CompressOnCpu(job);
  return absl::OkStatus();
}

}  // namespace
}  // namespace internal

absl::Status Compress(const TensorView& kv, const TensorView& gate, const Compressor& compressor,
                      const TensorView& out, const Launch& launch,
                      const EncodeOptions& options) try {
  KVCACHE_ASSIGN_OR_RETURN(const Format format, internal::PlainFormat("out", out.dtype));
  return Compress(kv, gate, compressor, Quantized{format, {{out}}}, launch, options);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status Compress(const TensorView& kv, const TensorView& gate, const Compressor& compressor,
                      const Quantized& out, const Launch& launch,
                      const EncodeOptions& options) try {
  KVCACHE_ASSIGN_OR_RETURN(const internal::DenseCodes dense, internal::CodesOf(out));
  const Device device = kv.device;
  internal::CompressJob job;
  KVCACHE_RETURN_IF_ERROR(
      internal::Plan(kv, gate, compressor, dense.row, device, launch, options, job));
  const int64_t count = job.WindowOf(job.tokens);
  KVCACHE_ASSIGN_OR_RETURN(
      job.dense, LocatorOf(out, dense.row, {{&count, 1}, {}, device}, internal::Access::kWrite));
  internal::Operands operands = internal::InputsOf(kv, gate, compressor, options);
  AddOperands(out.planes, internal::Access::kWrite, operands);
  KVCACHE_RETURN_IF_ERROR(operands.CheckDisjoint());
  if (!device.is_cuda()) KVCACHE_RETURN_IF_ERROR(CheckOnCpu(job));
  KVCACHE_RETURN_IF_ERROR(internal::ZeroTilePadding(
      out, count * (dense.row.dim >> job.coding.block_shift), launch.stream));
  return internal::Run(job, device, launch);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<LayoutSpec> StateLayoutOf(const Compressor& compressor, int64_t dim, DType dtype,
                                         int64_t rows_per_page) {
  KVCACHE_ASSIGN_OR_RETURN(const Format format, internal::PlainFormat("dtype", dtype));
  KVCACHE_RETURN_IF_ERROR(PlaneRowsOf(format, dim).status());
  KVCACHE_RETURN_IF_ERROR(internal::CheckWholeChunks("dim", dim));
  return LayoutSpec{format, dim * (compressor.overlap ? 2 : 1), 2, rows_per_page};
}

int64_t FirstStatePosition(const Compressor& compressor, int64_t length) {
  const int64_t ratio = std::max(compressor.ratio, 1);
  return std::max<int64_t>(std::max<int64_t>(length, 0) / ratio - (compressor.overlap ? 1 : 0), 0) *
         ratio;
}

absl::Status CompressStore(const PagedRows& entries, const PagedRows& state, const TensorView& kv,
                           const TensorView& gate, const Compressor& compressor,
                           const CompressBatch& batch, const Launch& launch,
                           const EncodeOptions& options) try {
  const Device device = entries.pages.device;
  const LayoutSpec& spec = entries.layout.spec();
  internal::CompressJob job;
  KVCACHE_RETURN_IF_ERROR(
      internal::Plan(kv, gate, compressor, {spec.format, spec.dim}, device, launch, options, job));
  KVCACHE_RETURN_IF_ERROR(internal::PlanPages(entries, state, compressor, job));
  KVCACHE_RETURN_IF_ERROR(internal::PlanBatch(batch, device, job));
  internal::Operands operands = internal::InputsOf(kv, gate, compressor, options);
  operands.Pool("pages", entries.pages).Input("page_table", entries.page_table);
  operands.Pool("state_pages", state.pages).Input("state_page_table", state.page_table);
  operands.Input("offsets", batch.offsets).Input("starts", batch.starts);
  KVCACHE_RETURN_IF_ERROR(operands.Input("unsettled", batch.unsettled).CheckDisjoint());
  if (!device.is_cuda()) KVCACHE_RETURN_IF_ERROR(CheckOnCpu(job));
  return internal::Run(job, device, launch);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
