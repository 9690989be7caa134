// Checks the arguments of attention, and hands a job to a back end.

#include "kvcache/attention.h"

#include <cmath>

#include "attention/checks.h"
#include "attention/choice.h"
#include "attention/cpu.h"
#include "attention/gpu.h"
#include "attention/merge.h"
#include "cuda/runtime.h"
#include "errors.h"
#include "paged/select.h"
#include "rows/plan.h"

namespace kvcache {
namespace internal::attention {
namespace {

static_assert(kMostSources == kMaxAttentionSources && kMostMergedParts == kMaxAttentionParts);

absl::StatusOr<RowFilter> RowFilterOf(const AttentionSource& source) {
  // Why the source has no order of tokens to filter by, if it has none.
  const char* unordered = source.slots.has_value() ? "has slots"
                          : !source.causal         ? "is not causal"
                          : source.ratio != 1      ? "has a ratio"
                                                   : nullptr;
  for (const auto& [name, rows] : {std::pair{"keep_first", source.keep_first},
                                   {"only_first", source.only_first},
                                   {"only_recent", source.only_recent},
                                   {"skip_first", source.skip_first},
                                   {"skip_recent", source.skip_recent}}) {
    KVCACHE_RETURN_IF_ERROR(CheckRange(name, rows, 0, kMaxRows));
    if (rows != 0 && unordered != nullptr)
      return Invalid(name, ": got one, but the source ", unordered);
  }
  if (source.window.has_value()) {
    if (unordered != nullptr) return Invalid("window: got one, but the source ", unordered);
    if (*source.window < 1) return Invalid("window: got ", *source.window, ", needs 1 or more");
  }
  const bool only_ends = source.only_first != 0 || source.only_recent != 0;
  if (only_ends && (source.skip_first != 0 || source.skip_recent != 0)) {
    return Invalid(
        "skip_first, skip_recent: got one beside only_first or only_recent, needs one pair");
  }
  if (source.keep_first != 0 && source.only_first > source.keep_first) {
    return Invalid("only_first: got ", source.only_first, ", needs at most keep_first, ",
                   source.keep_first);
  }
  const int64_t window = std::min(source.window.value_or(kMaxRows), kMaxRows);
  return RowFilter{source.window.has_value() ? static_cast<uint32_t>(window) : 0,
                   static_cast<uint32_t>(source.keep_first),
                   static_cast<uint32_t>(source.only_first + source.skip_first),
                   static_cast<uint32_t>(std::min(source.only_recent + source.skip_recent, window)),
                   only_ends};
}

absl::Status PlanValues(const AttentionSource& source, Device device, const Launch& launch,
                        SourceJob& job) {
  const LayoutSpec& keys = source.keys.layout->spec();
  if (source.values.layout == nullptr && source.values.pages.data == nullptr) {
    const int64_t dim = source.value_dim != 0 ? source.value_dim : keys.dim;
    const int64_t unit = std::max<int64_t>(codec::kChunkValues, job.keys.coding.rotator.size);
    if (dim < 0 || dim > keys.dim || dim % unit != 0) {
      return Invalid("value_dim: got ", dim, ", needs a multiple of ", unit, ", up to the keys' ",
                     keys.dim);
    }
    job.values = job.keys;
    job.values.coding.dim = static_cast<uint32_t>(dim);
    job.keys_are_values = true;
    return absl::OkStatus();
  }
  if (source.value_dim != 0)
    return Invalid("value_dim: got one, but the source has its own values");
  KVCACHE_ASSIGN_OR_RETURN(job.values, StoredRowsOf("values", source.values, device, launch));
  const LayoutSpec& values = source.values.layout->spec();
  if (values.heads != keys.heads || values.rows_per_page != keys.rows_per_page ||
      job.values.pages.slots != job.keys.pages.slots) {
    return Invalid("values: got ", source.values.pages.shape[0], " pages of ", values.rows_per_page,
                   " rows and ", values.heads, " heads, needs the keys' ",
                   source.keys.pages.shape[0], " of ", keys.rows_per_page, " and ", keys.heads);
  }
  return absl::OkStatus();
}

absl::Status PlanSource(const AttentionSource& source, const TensorView& query, Device device,
                        const Launch& launch, SourceJob& job) {
  KVCACHE_ASSIGN_OR_RETURN(job.keys, StoredRowsOf("keys", source.keys, device, launch));
  KVCACHE_RETURN_IF_ERROR(PlanValues(source, device, launch, job));
  job.heads = static_cast<uint32_t>(source.keys.layout->spec().heads);
  KVCACHE_ASSIGN_OR_RETURN(job.filter, RowFilterOf(source));
  KVCACHE_ASSIGN_OR_RETURN(const codec::Divider ratio, RatioOf(source.ratio));
  if (const std::optional<TensorView>& slots = source.slots) {
    KVCACHE_RETURN_IF_ERROR(CheckTokenRows("slots", *slots));
    if (slots->shape[0] != query.shape[0]) {
      return Invalid("slots: got ", *slots, ", needs a row for each of ", query.shape[0],
                     " tokens");
    }
    KVCACHE_ASSIGN_OR_RETURN(job.table.entries, IndicesOf("slots", *slots, device));
    job.table.tokens = static_cast<uint32_t>(slots->shape[1]);
    job.table.num_pages = job.keys.pages.slots;
    job.sparse = true;
    job.causal = false;
    return absl::OkStatus();
  }
  KVCACHE_ASSIGN_OR_RETURN(job.table,
                           PageTableOf("page_table", source.page_table, job.keys.pages, device));
  KVCACHE_ASSIGN_OR_RETURN(job.lengths,
                           PerSequence("lengths", source.lengths, job.table.sequences, device));
  job.causal = source.causal;
  job.ratio = ratio;
  return absl::OkStatus();
}

// The first that has a page table, or null.
const SourceJob* FirstWithTable(const AttentionJob& job) {
  const std::span sources(job.sources, job.source_count);
  const auto found = std::ranges::find(sources, false, &SourceJob::sparse);
  return found != sources.end() ? &*found : nullptr;
}

// With neither a page table nor offsets, each token is a sequence.
absl::StatusOr<uint32_t> SequencesOf(const AttentionJob& job, const TensorView& query,
                                     const std::optional<TensorView>& offsets) {
  if (const SourceJob* source = FirstWithTable(job)) return source->table.sequences;
  if (!offsets.has_value()) return static_cast<uint32_t>(query.shape[0]);
  if (offsets->rank != 1 || offsets->shape[0] < 1 || offsets->shape[0] > kMaxRows) {
    return Invalid("offsets: got ", *offsets, ", needs shape [sequences + 1]");
  }
  return static_cast<uint32_t>(offsets->shape[0] - 1);
}

// Every source serves the same queries, and adds to the same output.
absl::Status CheckFits(const SourceJob& source, const AttentionJob& job, const TensorView& query,
                       const AttentionOptions& options) {
  const SourceJob& first = job.sources[0];
  if (query.shape[2] != source.keys.coding.dim || query.shape[1] % source.heads != 0) {
    return Invalid("query: got ", query, ", needs a multiple of the keys' ", source.heads,
                   " heads, and their width of ", source.keys.coding.dim);
  }
  if (source.values.coding.dim != first.values.coding.dim) {
    return Invalid("values: got a width of ", source.values.coding.dim,
                   ", needs the first source's ", first.values.coding.dim);
  }
  if (source.sparse) return absl::OkStatus();
  if (const uint32_t sequences = FirstWithTable(job)->table.sequences;
      source.table.sequences != sequences) {
    return Invalid("page_table: got ", source.table.sequences,
                   " sequences, needs the first source's ", sequences);
  }
  if (options.tree_mask.has_value() && source.causal && source.ratio.divisor() != 1) {
    return Invalid("ratio: got ", source.ratio.divisor(),
                   " beside a tree_mask, but an entry pools tokens that follow one another");
  }
  return absl::OkStatus();
}

absl::Status PlanQueries(const TensorView& query, const AttentionOptions& options,
                         uint32_t sequences, const Launch& launch, Device device, QueryJob& job) {
  KVCACHE_ASSIGN_OR_RETURN(job.rows, ValueRowsOf("query", query, QueryShapeOf(query, device),
                                                 query.shape[2], Access::kRead));
  KVCACHE_RETURN_IF_ERROR(
      PlanTokens(query.shape[0], sequences, options.offsets, launch, device, job));
  job.heads = static_cast<uint32_t>(query.shape[1]);
  job.max_splits = options.max_splits;
  if (const std::optional<TensorView>& mask = options.tree_mask) {
    if (mask->dtype != DType::kInt64 || mask->rank != 1 || mask->shape[0] != job.tokens) {
      return Invalid("tree_mask: got ", *mask, ", needs int64[", job.tokens, "]");
    }
    KVCACHE_ASSIGN_OR_RETURN(job.tree_mask, IndicesOf("tree_mask", *mask, device));
  }

  const double scale =
      options.softmax_scale.value_or(1 / std::sqrt(static_cast<double>(query.shape[2])));
  if (std::isnan(scale) || std::abs(scale) > 1e30) {
    return Invalid("softmax_scale: got ", scale, ", needs a number from -1e30 to 1e30");
  }
  job.softmax_scale = static_cast<float>(scale);
  if (const std::optional<double>& cap = options.softcap) {
    if (std::isnan(*cap) || *cap < 1e-30 || *cap > 1e30) {
      return Invalid("softcap: got ", *cap, ", needs a number from 1e-30 to 1e30");
    }
    job.softcap = static_cast<float>(*cap);
  }
  return absl::OkStatus();
}

absl::StatusOr<SinkLogits> SinkLogitsOf(const std::optional<TensorView>& logits, int64_t heads,
                                        Device device) {
  if (!logits.has_value()) return SinkLogits{};
  KVCACHE_RETURN_IF_ERROR(CheckFloat("sink_logits", *logits));
  KVCACHE_RETURN_IF_ERROR(CheckContiguous("sink_logits", *logits, device));
  if (logits->rank != 1 || logits->shape[0] != heads) {
    return Invalid("sink_logits: got ", *logits, ", needs shape [", heads, "]");
  }
  return SinkLogits{static_cast<const char*>(logits->data), logits->dtype};
}

absl::StatusOr<StridedRows> LseRowsOf(const TensorView& lse, const RowShape& shape, Access access) {
  return PlaneOf("lse", lse, shape, {DType::kFp32, 1}, false, access);
}

absl::StatusOr<AttentionOutput> OutputOf(const TensorView& out,
                                         const std::optional<TensorView>& lse,
                                         const RowShape& shape, int64_t dim) {
  AttentionOutput output{.dim = static_cast<uint32_t>(dim)};
  KVCACHE_ASSIGN_OR_RETURN(output.rows, ValueRowsOf("out", out, shape, dim, Access::kWrite));
  if (lse.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(output.lse, LseRowsOf(*lse, shape, Access::kWrite));
  }
  return output;
}

absl::Status CheckWorkspace(const std::optional<TensorView>& workspace, Device device,
                            int64_t needed) {
  if (!workspace.has_value()) {
    if (needed == 0) return absl::OkStatus();
    return Invalid("workspace: got none, needs uint8[", needed, "] on ", device);
  }
  KVCACHE_RETURN_IF_ERROR(CheckContiguous("workspace", *workspace, device));
  if (workspace->dtype != DType::kUint8 || workspace->elements() < needed) {
    return Invalid("workspace: got ", *workspace, ", needs at least ", needed, " of uint8");
  }
  if (needed != 0 && reinterpret_cast<uintptr_t>(workspace->data) % 16 != 0) {
    return Invalid("workspace: got a misaligned pointer, needs a multiple of 16");
  }
  return absl::OkStatus();
}

absl::Status CheckNoOverlap(std::span<const AttentionSource> sources, const TensorView& query,
                            const TensorView& out, const AttentionOptions& options) {
  Operands operands;
  operands.Output("out", out).Input("query", query).Input("offsets", options.offsets);
  operands.Input("sink_logits", options.sink_logits).Input("tree_mask", options.tree_mask);
  if (options.lse.has_value()) operands.Output("lse", *options.lse);
  if (options.workspace.has_value()) operands.Output("workspace", *options.workspace);
  for (const AttentionSource& source : sources) {
    operands.Input("keys", source.keys.pages).Input("slots", source.slots);
    AddOperands(source.keys.options, operands);
    if (!source.slots.has_value()) {
      operands.Input("page_table", source.page_table).Input("lengths", source.lengths);
    }
    if (source.values.layout == nullptr) continue;
    operands.Input("values", source.values.pages);
    AddOperands(source.values.options, operands);
  }
  return operands.CheckDisjoint();
}

}  // namespace
}  // namespace internal::attention

namespace attention = internal::attention;

absl::StatusOr<int64_t> AttentionWorkspaceBytes(Device device, int sources) {
  KVCACHE_RETURN_IF_ERROR(internal::CheckRange("sources", sources, 1, kMaxAttentionSources));
  return device.is_cuda() ? sources * attention::kWorkspaceBytesPerSource : 0;
}

absl::Status Attend(std::span<const AttentionSource> sources, const TensorView& query,
                    const TensorView& out, const Launch& launch,
                    const AttentionOptions& options) try {
  KVCACHE_RETURN_IF_ERROR(
      internal::CheckRange("sources", std::ssize(sources), 1, kMaxAttentionSources));
  KVCACHE_RETURN_IF_ERROR(internal::CheckRange("max_splits", options.max_splits, 0, INT32_MAX));
  KVCACHE_RETURN_IF_ERROR(attention::CheckQueryAxes("query", query));
  const Device device = sources.front().keys.pages.device;
  attention::AttentionJob job;
  for (const AttentionSource& source : sources) {
    attention::SourceJob& planned = job.sources[job.source_count++];
    absl::Status status = attention::PlanSource(source, query, device, launch, planned);
    if (status.ok()) status = attention::CheckFits(planned, job, query, options);
    if (status.ok()) continue;
    return sources.size() == 1
               ? status
               : internal::Prefixed(status, "sources[", job.source_count - 1, "]: ");
  }
  KVCACHE_ASSIGN_OR_RETURN(const uint32_t sequences,
                           attention::SequencesOf(job, query, options.offsets));
  KVCACHE_RETURN_IF_ERROR(
      attention::PlanQueries(query, options, sequences, launch, device, job.queries));
  KVCACHE_ASSIGN_OR_RETURN(job.sinks,
                           attention::SinkLogitsOf(options.sink_logits, query.shape[1], device));
  KVCACHE_ASSIGN_OR_RETURN(
      job.out, attention::OutputOf(out, options.lse, attention::QueryShapeOf(query, device),
                                   job.sources[0].values.coding.dim));
  KVCACHE_ASSIGN_OR_RETURN(const int64_t workspace_bytes,
                           AttentionWorkspaceBytes(device, static_cast<int>(sources.size())));
  KVCACHE_RETURN_IF_ERROR(attention::CheckWorkspace(options.workspace, device, workspace_bytes));
  KVCACHE_RETURN_IF_ERROR(attention::CheckNoOverlap(sources, query, out, options));
  if (job.queries.tokens == 0) return absl::OkStatus();
  if (!device.is_cuda()) return attention::AttendOnCpu(job);
  return attention::AttendOnGpu(job, device, launch,
                                static_cast<char*>(options.workspace.value_or(TensorView()).data));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status MergeAttention(std::span<const PartialAttention> parts, const TensorView& out,
                            const Launch& launch, const std::optional<TensorView>& lse) try {
  KVCACHE_RETURN_IF_ERROR(internal::CheckRange("parts", std::ssize(parts), 1, kMaxAttentionParts));
  const TensorView& first = parts.front().out;
  KVCACHE_RETURN_IF_ERROR(attention::CheckQueryAxes("parts[0]: out", first));
  const int64_t dim = first.shape[2];
  if (dim < 1 || dim > kMaxAttentionDim || dim % codec::kChunkValues != 0) {
    return internal::Invalid("parts[0]: out: got ", first,
                             ", needs a width that is a multiple of 16, up to ", kMaxAttentionDim);
  }
  const internal::RowShape shape = attention::QueryShapeOf(first, first.device);
  attention::MergeJob job;
  internal::Operands operands;
  for (const PartialAttention& part : parts) {
    const auto rows = internal::ValueRowsOf("out", part.out, shape, dim, internal::Access::kRead);
    const auto logs = attention::LseRowsOf(part.lse, shape, internal::Access::kRead);
    if (!rows.ok() || !logs.ok()) {
      return internal::Prefixed(rows.ok() ? logs.status() : rows.status(), "parts[", job.part_count,
                                "]: ");
    }
    job.parts[job.part_count++] = {*rows, *logs};
    operands.Input("parts", part.out).Input("parts", part.lse);
  }
  KVCACHE_ASSIGN_OR_RETURN(job.grid, internal::GridOf(shape));
  KVCACHE_ASSIGN_OR_RETURN(job.out, attention::OutputOf(out, lse, shape, dim));
  if (lse.has_value()) operands.Output("lse", *lse);
  KVCACHE_RETURN_IF_ERROR(operands.Output("out", out).CheckDisjoint());
  if (job.grid.rows == 0) return absl::OkStatus();
  if (shape.device.is_cuda()) {
    return cuda::Run(shape.device, [&] { return LaunchMerge(job, internal::QueueOf(launch)); });
  }
  for (uint32_t row = 0; row < job.grid.rows; ++row) {
    for (uint32_t column = 0; column < dim; column += codec::kPieceValues) {
      job.MergePiece(row, column);
    }
  }
  return absl::OkStatus();
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
