#pragma once

// The checks that attention and the indexer share. `name` is the argument's.

#include "attention/job.h"
#include "kvcache/attention.h"
#include "rows/check.h"

namespace kvcache::internal::attention {

absl::Status CheckQueryAxes(std::string_view name, const TensorView& tensor);
// The token and head axes of a tensor that CheckQueryAxes has accepted.
RowShape QueryShapeOf(const TensorView& tensor, Device device);

absl::StatusOr<StoredRows> StoredRowsOf(std::string_view name, const AttentionPages& part,
                                        Device device, const Launch& launch);

// Accepts [tokens, a width], with each under 2^31.
absl::Status CheckTokenRows(std::string_view name, const TensorView& tensor);

absl::StatusOr<codec::Divider> RatioOf(int64_t ratio);

// Fills the fields of `job` that say whose each token is, and its faults.
absl::Status PlanTokens(int64_t tokens, uint32_t sequences,
                        const std::optional<TensorView>& offsets, const Launch& launch,
                        Device device, QueryJob& job);

// The CPU's refusals, of what a GPU counts as faults.
absl::Status CheckOffsets(const QueryJob& queries);
absl::Status CheckLength(const SourceJob& source, uint32_t sequence, std::string_view limit);
absl::Status ExplainBadPage(const PageTable& table, uint32_t sequence, Found found);

}  // namespace kvcache::internal::attention
