// Checks the arguments of the indexer, and hands a job to a back end.

#include "kvcache/indexer.h"

#include "attention/checks.h"
#include "attention/indexer/cpu.h"
#include "cuda/runtime.h"
#include "errors.h"
#include "paged/select.h"
#include "rows/plan.h"

namespace kvcache {
namespace internal::attention::indexer {
namespace {

static_assert(kMostChosen == kMaxTopK);

template <class T>
absl::StatusOr<TokenRows<T>> TokenRowsOf(std::string_view name, const TensorView& tensor,
                                         int64_t tokens, Device device, Access access) {
  constexpr DType kType = std::is_same_v<T, float> ? DType::kFp32 : DType::kInt32;
  KVCACHE_RETURN_IF_ERROR(CheckTokenRows(name, tensor));
  KVCACHE_ASSIGN_OR_RETURN(const StridedRows rows, PlaneOf(name, tensor, {{&tokens, 1}, {}, device},
                                                           {kType, tensor.shape[1]}, true, access));
  return TokenRows<T>{rows};
}

// The source's table has its sequences and its reach already.
absl::Status PlanEntries(const IndexerBatch& batch, const TensorView& scores, const Launch& launch,
                         Device device, Entries& entries) {
  SourceJob& source = entries.source;
  source.table.tokens = std::min(source.table.tokens, static_cast<uint32_t>(scores.shape[1]));
  KVCACHE_ASSIGN_OR_RETURN(source.ratio, RatioOf(batch.ratio));
  KVCACHE_ASSIGN_OR_RETURN(source.lengths,
                           PerSequence("lengths", batch.lengths, source.table.sequences, device));
  return PlanTokens(scores.shape[0], source.table.sequences, batch.offsets, launch, device,
                    entries.queries);
}

// With no `entries` they stay positions.
absl::StatusOr<Choices> ChoicesOf(const PagedRows* entries, const TensorView& out, int64_t tokens,
                                  Device device, Operands& operands) {
  const std::string_view name = entries != nullptr ? "slots" : "positions";
  Choices choices{.as_slots = entries != nullptr};
  KVCACHE_ASSIGN_OR_RETURN(choices.rows,
                           TokenRowsOf<int32_t>(name, out, tokens, device, Access::kWrite));
  choices.count = static_cast<uint32_t>(out.shape[1]);
  operands.Output(name, out);
  if (entries == nullptr) return choices;
  KVCACHE_RETURN_IF_ERROR(CheckTensor("pages", entries->pages, device));
  KVCACHE_ASSIGN_OR_RETURN(const PageView pages, entries->layout.ViewOf(entries->pages));
  KVCACHE_ASSIGN_OR_RETURN(choices.table,
                           PageTableOf("page_table", entries->page_table, pages, device));
  operands.Input("pages", entries->pages).Input("page_table", entries->page_table);
  return choices;
}

absl::Status ChooseTop(const TensorView& scores, const IndexerBatch& batch,
                       const PagedRows* entries, const TensorView& out, const Launch& launch) try {
  const Device device = scores.device;
  TopJob job;
  Operands operands;
  KVCACHE_ASSIGN_OR_RETURN(
      job.scores, TokenRowsOf<float>("scores", scores, scores.shape[0], device, Access::kRead));
  KVCACHE_ASSIGN_OR_RETURN(job.choices, ChoicesOf(entries, out, scores.shape[0], device, operands));
  KVCACHE_RETURN_IF_ERROR(CheckRange("k", job.choices.count, 1, kMaxTopK));
  if (batch.lengths.rank != 1 || batch.lengths.shape[0] >= kMaxRows) {
    return Invalid("lengths: got ", batch.lengths, ", needs shape [sequences]");
  }
  job.entries.source.table = {.sequences = entries != nullptr
                                               ? job.choices.table.sequences
                                               : static_cast<uint32_t>(batch.lengths.shape[0]),
                              .tokens = kMaxRows};
  KVCACHE_RETURN_IF_ERROR(PlanEntries(batch, scores, launch, device, job.entries));
  operands.Input("scores", scores).Input("lengths", batch.lengths).Input("offsets", batch.offsets);
  KVCACHE_RETURN_IF_ERROR(operands.CheckDisjoint());
  if (scores.shape[0] == 0) return absl::OkStatus();
  if (!device.is_cuda()) return RunOnCpu(job);
  return cuda::Run(device, [&] { return LaunchTop(job, QueueOf(launch)); });
} catch (const std::bad_alloc&) {
  return NoHostMemory();
}

}  // namespace
}  // namespace internal::attention::indexer

namespace indexer = internal::attention::indexer;

absl::Status IndexScores(const PagedRows& keys, const IndexerBatch& batch, const TensorView& query,
                         const TensorView& weights, const TensorView& scores,
                         const Launch& launch) try {
  using namespace internal;
  const Device device = keys.pages.device;
  const LayoutSpec& spec = keys.layout.spec();
  if (spec.heads != 1 || InfoOf(spec.format).traits.outer_scale == OuterScale::kStatic) {
    return Invalid("keys: got ", spec.heads, " heads of ", spec.format,
                   ", needs one head, and a format with no static scale");
  }
  indexer::ScoresJob job;
  auto& [queries, source] = job.entries;
  KVCACHE_RETURN_IF_ERROR(internal::attention::CheckQueryAxes("query", query));
  const RowShape shape = internal::attention::QueryShapeOf(query, device);
  KVCACHE_ASSIGN_OR_RETURN(source.keys, internal::attention::StoredRowsOf(
                                            "keys", {&keys.layout, keys.pages}, device, launch));
  KVCACHE_ASSIGN_OR_RETURN(source.table,
                           PageTableOf("page_table", keys.page_table, source.keys.pages, device));
  KVCACHE_ASSIGN_OR_RETURN(queries.rows,
                           ValueRowsOf("query", query, shape, spec.dim, Access::kRead));
  queries.heads = static_cast<uint32_t>(query.shape[1]);
  KVCACHE_ASSIGN_OR_RETURN(job.weights, ValueRowsOf("weights", weights, {shape.tokens, {}, device},
                                                    queries.heads, Access::kRead));
  KVCACHE_ASSIGN_OR_RETURN(job.scores, indexer::TokenRowsOf<float>("scores", scores, query.shape[0],
                                                                   device, Access::kWrite));
  KVCACHE_RETURN_IF_ERROR(indexer::PlanEntries(batch, scores, launch, device, job.entries));
  Operands operands;
  operands.Output("scores", scores).Input("query", query).Input("weights", weights);
  operands.Input("keys", keys.pages).Input("page_table", keys.page_table);
  operands.Input("lengths", batch.lengths).Input("offsets", batch.offsets);
  KVCACHE_RETURN_IF_ERROR(operands.CheckDisjoint());
  if (query.shape[0] == 0) return absl::OkStatus();
  if (!device.is_cuda()) return RunOnCpu(job);
  return cuda::Run(device, [&] {
    return IsTuned(job) && indexer::CanRunTuned()
               ? LaunchTunedScores(job, cuda::CurrentCard(), QueueOf(launch))
               : LaunchGeneralScores(job, cuda::CurrentCard(), QueueOf(launch));
  });
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status TopPositions(const TensorView& scores, const IndexerBatch& batch,
                          const TensorView& positions, const Launch& launch) {
  return indexer::ChooseTop(scores, batch, nullptr, positions, launch);
}

absl::Status TopSlots(const TensorView& scores, const IndexerBatch& batch, const PagedRows& entries,
                      const TensorView& slots, const Launch& launch) {
  return indexer::ChooseTop(scores, batch, &entries, slots, launch);
}

absl::Status SlotsOf(const PagedRows& entries, const TensorView& positions, const TensorView& slots,
                     const Launch& launch, const std::optional<TensorView>& offsets) try {
  using namespace internal;
  const Device device = entries.pages.device;
  indexer::SlotsJob job;
  Operands operands;
  KVCACHE_RETURN_IF_ERROR(internal::attention::CheckTokenRows("positions", positions));
  KVCACHE_ASSIGN_OR_RETURN(job.positions, IndicesOf("positions", positions, device));
  KVCACHE_ASSIGN_OR_RETURN(
      job.choices, indexer::ChoicesOf(&entries, slots, positions.shape[0], device, operands));
  if (slots.shape[1] != positions.shape[1]) {
    return Invalid("slots: got ", slots, ", needs shape ", positions.sizes());
  }
  KVCACHE_RETURN_IF_ERROR(internal::attention::PlanTokens(
      positions.shape[0], job.choices.table.sequences, offsets, launch, device, job.queries));
  operands.Input("positions", positions).Input("offsets", offsets);
  KVCACHE_RETURN_IF_ERROR(operands.CheckDisjoint());
  if (positions.elements() == 0) return absl::OkStatus();
  if (!device.is_cuda()) return RunOnCpu(job);
  return cuda::Run(device, [&] { return LaunchSlots(job, QueueOf(launch)); });
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
