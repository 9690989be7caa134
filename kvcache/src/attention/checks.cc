#include "attention/checks.h"

#include "errors.h"
#include "paged/select.h"
#include "rows/plan.h"

namespace kvcache::internal::attention {

RowShape QueryShapeOf(const TensorView& tensor, Device device) {
  return {tensor.sizes().first(1), tensor.sizes().subspan(1, 1), device};
}

absl::Status CheckQueryAxes(std::string_view name, const TensorView& tensor) {
  KVCACHE_RETURN_IF_ERROR(CheckShape(name, tensor));
  if (tensor.rank == 3 && tensor.shape[1] >= 1 && tensor.shape[1] <= kMaxQueryHeads) {
    return GridOf(QueryShapeOf(tensor, tensor.device)).status();
  }
  return Invalid(name, ": got ", tensor, ", needs shape [tokens, query_heads, dim], with 1 to ",
                 kMaxQueryHeads, " heads");
}

absl::StatusOr<StoredRows> StoredRowsOf(std::string_view name, const AttentionPages& part,
                                        Device device, const Launch& launch) {
  auto checked = [&]() -> absl::StatusOr<StoredRows> {
    if (part.layout == nullptr) return Invalid("layout: got none, needs one");
    const LayoutSpec& spec = part.layout->spec();
    KVCACHE_RETURN_IF_ERROR(CheckRange("dim", spec.dim, 1, kMaxAttentionDim));
    KVCACHE_RETURN_IF_ERROR(CheckWholeChunks("layout", spec.dim));
    KVCACHE_RETURN_IF_ERROR(CheckTensor("pages", part.pages, device));
    const RowShape shape = RowShapeOf({}, *part.layout, device);
    StoredRows rows;
    KVCACHE_ASSIGN_OR_RETURN(rows.pages, part.layout->ViewOf(part.pages));
    KVCACHE_ASSIGN_OR_RETURN(rows.coding, CodingOf({spec.format, spec.dim}, shape, launch,
                                                   part.options.scale, part.options.rotation));
    KVCACHE_ASSIGN_OR_RETURN(rows.channels, ChannelMapOf(part.options.channels, shape, spec.dim));
    for (int i = 0; i < kPlaneKinds; ++i) {
      rows.row_bytes.items[i] = static_cast<uint32_t>(part.layout->plane_rows().items[i].bytes());
    }
    return rows;
  }();
  if (checked.ok()) return checked;
  return Prefixed(checked.status(), name, ": ");
}

absl::Status CheckTokenRows(std::string_view name, const TensorView& tensor) {
  KVCACHE_RETURN_IF_ERROR(CheckShape(name, tensor));
  if (tensor.rank == 2 && std::ranges::max(tensor.sizes()) < kMaxRows) return absl::OkStatus();
  return Invalid(name, ": got ", tensor, ", needs two axes, with a row for each token");
}

absl::StatusOr<codec::Divider> RatioOf(int64_t ratio) {
  KVCACHE_RETURN_IF_ERROR(CheckRange("ratio", ratio, 1, kMaxRows));
  return codec::Divider(static_cast<uint32_t>(ratio));
}

absl::Status PlanTokens(int64_t tokens, uint32_t sequences,
                        const std::optional<TensorView>& offsets, const Launch& launch,
                        Device device, QueryJob& job) {
  KVCACHE_ASSIGN_OR_RETURN(job.faults, FaultSinkOf(launch, device));
  job.tokens = static_cast<uint32_t>(tokens);
  job.sequences = sequences;
  job.tokens_each = job.tokens / std::max(sequences, 1U);
  if (offsets.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(job.offsets, PerSequence("offsets", *offsets, sequences + 1, device));
  } else if (job.tokens_each * sequences != job.tokens) {
    return Invalid("offsets: got none, but ", sequences, " sequences cannot share ", job.tokens,
                   " queries equally");
  }
  return absl::OkStatus();
}

absl::Status CheckOffsets(const QueryJob& queries) {
  for (int64_t i = 0, least = 0; i <= queries.sequences; ++i) {
    const int64_t offset = queries.Offset(i);
    if (offset < least || offset > queries.tokens) {
      return OutOfRange("offsets: got ", offset, " at index ", i, ", needs ", least, " to ",
                        queries.tokens);
    }
    least = offset;
  }
  return absl::OkStatus();
}

absl::Status CheckLength(const SourceJob& source, uint32_t sequence, std::string_view limit) {
  const int64_t length = source.LengthOf(sequence);
  if (!source.IsPastTable(length)) return absl::OkStatus();
  const uint32_t ratio = source.ratio.divisor();
  return OutOfRange("lengths: got ", length, " at index ", sequence, ", needs at most the ",
                    source.table.tokens, " rows ",
                    ratio == 1 ? "" : absl::StrCat("of ", ratio, " tokens "), "that ", limit);
}

absl::Status ExplainBadPage(const PageTable& table, uint32_t sequence, Found found) {
  return OutOfRange("page_table: got page ", found.index, " for sequence ", sequence,
                    ", needs one under ", table.num_pages);
}

}  // namespace kvcache::internal::attention
