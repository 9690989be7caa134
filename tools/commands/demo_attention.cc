#include "commands/demo_attention.h"

#include "workload.h"

namespace kvcache::tools {
namespace {

// The last tokens of one sequence attend to it. The rows serve as keys, values and queries.
class LastTokens {
 public:
  static absl::StatusOr<LastTokens> Create(const LayoutSpec& spec, const TensorView& rows,
                                           int64_t tokens, int64_t queries, Device device) {
    const std::vector<LayerCoding> coding{{ScaleFor(spec.format, rows)}};
    const CacheGroup group{.keys = spec,
                           .values = spec,
                           .num_pages = (tokens + spec.rows_per_page - 1) / spec.rows_per_page,
                           .key_coding = coding,
                           .value_coding = coding};
    KVCACHE_ASSIGN_OR_RETURN(Cache cache, Cache::Create({.groups = {group},
                                                         .device = device,
                                                         .max_batch_sequences = 1,
                                                         .max_batch_tokens = tokens,
                                                         .max_sequence_tokens = tokens}));
    KVCACHE_ASSIGN_OR_RETURN(Tensor all, Repeat(rows, tokens, device));
    KVCACHE_ASSIGN_OR_RETURN(const SequenceId sequence, cache.AddSequence());
    Batch batch;
    TensorView fresh;
    for (const int64_t count : {tokens - queries, queries}) {
      fresh = all.view().Slice(0, *cache.Length(sequence), count);
      KVCACHE_ASSIGN_OR_RETURN(batch, cache.Reserve({{sequence, count}}));
      KVCACHE_RETURN_IF_ERROR(cache.StoreKv({}, batch.slots(), fresh, fresh));
      KVCACHE_RETURN_IF_ERROR(cache.Commit(batch.step));
    }
    KVCACHE_ASSIGN_OR_RETURN(Tensor out,
                             Tensor::Empty(DType::kFp32, {queries, spec.heads, spec.dim}, device));
    return LastTokens{std::move(cache), batch, std::move(all), fresh, std::move(out)};
  }

  absl::Status Attend() const { return cache.Attend({}, batch, query, out); }

  Cache cache;
  Batch batch;
  Tensor rows;
  TensorView query;
  Tensor out;
};

}  // namespace

absl::StatusOr<Json> ShowAttention(const LayoutSpec& spec, const TensorView& rows,
                                   int64_t timed_tokens, int64_t bytes_per_token, Device device) {
  if (spec.dim > kMaxAttentionDim || spec.dim % codec::kChunkValues != 0 ||
      spec.heads > kMaxQueryHeads) {
    return Json();
  }
  const int64_t tokens = rows.shape[0];
  const int64_t queries = std::min<int64_t>(tokens, 8);
  const LayoutSpec plain{Format::kFp32, spec.dim, spec.heads};
  KVCACHE_ASSIGN_OR_RETURN(const auto exact,
                           LastTokens::Create(plain, rows, tokens, queries, device));
  KVCACHE_ASSIGN_OR_RETURN(auto coded, LastTokens::Create(spec, rows, tokens, queries, device));
  KVCACHE_RETURN_IF_ERROR(exact.Attend());
  KVCACHE_RETURN_IF_ERROR(coded.Attend());
  KVCACHE_ASSIGN_OR_RETURN(const ErrorMetrics error, MeasureError(exact.out, coded.out));
  KVCACHE_ASSIGN_OR_RETURN(coded, LastTokens::Create(spec, rows, timed_tokens, 1, device));
  KVCACHE_ASSIGN_OR_RETURN(const double speed,
                           GigabytesPerSecond(device, 2 * timed_tokens * bytes_per_token,
                                              [&] { return coded.Attend(); }));
  return Json{{"queries", queries}, {"error", ToJson(error)}, {"gigabytes_per_second", speed}};
}

std::string TextOfAttention(const Json& attention) {
  if (attention.is_null()) {
    return absl::StrFormat(
        "Attention   left out: it takes at most %d heads of %d, in multiples of 16\n",
        kMaxQueryHeads, kMaxAttentionDim);
  }
  return absl::StrFormat(
      "Attention   straight from the pages at %.1f GB/s, cosine %.5f with that of fp32 pages\n"
      "            (the keys also serve as values, and the last %d as queries)\n",
      attention["gigabytes_per_second"].get<double>(), attention["error"]["cosine"].get<double>(),
      attention["queries"].get<int64_t>());
}

}  // namespace kvcache::tools
