#include "c_api/convert.h"

using namespace kvcache;
using namespace kvcache::c_api;

namespace {

AttentionPages AttentionPagesFrom(const char* name, const kvcache_attention_pages* pages) {
  const kvcache_attention_pages given = Read(name, pages);
  return {&From(given.layout), From("pages", given.pages), From(given.options)};
}

AttentionSource SourceFrom(const kvcache_attention_source* source) {
  const kvcache_attention_source given = Read("sources", source);
  const bool sparse = given.slots != nullptr;
  return {AttentionPagesFrom("keys", given.keys),
          given.values != nullptr ? AttentionPagesFrom("values", given.values) : AttentionPages(),
          sparse ? TensorView() : From("page_table", given.page_table),
          sparse ? TensorView() : From("lengths", given.lengths),
          UnlessZero(given.window),
          given.not_causal == 0,
          given.keep_first,
          given.only_first,
          given.only_recent,
          given.skip_first,
          given.skip_recent,
          given.value_dim,
          UnlessZero(given.ratio).value_or(1),
          Optional("slots", given.slots)};
}

PartialAttention PartialFrom(const kvcache_partial_attention* part) {
  const kvcache_partial_attention given = Read("parts", part);
  return {From("out", given.out), From("lse", given.lse)};
}

}  // namespace

AttentionOptions kvcache::c_api::From(const kvcache_attention_options* options) {
  const kvcache_attention_options given = ReadOrDefault("options", options);
  return {Optional("offsets", given.offsets),
          UnlessZero(given.softmax_scale),
          UnlessZero(given.softcap),
          Optional("sink_logits", given.sink_logits),
          Optional("tree_mask", given.tree_mask),
          Optional("lse", given.lse),
          Optional("workspace", given.workspace),
          static_cast<int>(std::clamp<int64_t>(given.max_splits, INT32_MIN, INT32_MAX))};
}

kvcache_status kvcache_attention_workspace_bytes(int32_t device, int32_t sources, int64_t* bytes) {
  return Guard([&] {
    Required("bytes", bytes) = Check(AttentionWorkspaceBytes(DeviceFrom(device), sources));
  });
}

kvcache_status kvcache_attend(const kvcache_attention_source* const* sources, size_t source_count,
                              const kvcache_tensor_view* query, const kvcache_tensor_view* out,
                              const kvcache_launch* launch,
                              const kvcache_attention_options* options) {
  return Guard([&] {
    const auto list = ListFrom<kMaxAttentionSources>("sources", sources, source_count, SourceFrom);
    Check(Attend(std::span(list).first(source_count), From("query", query), From("out", out),
                 From(launch), From(options)));
  });
}

kvcache_status kvcache_merge_attention(const kvcache_partial_attention* const* parts,
                                       size_t part_count, const kvcache_tensor_view* out,
                                       const kvcache_launch* launch,
                                       const kvcache_tensor_view* lse) {
  return Guard([&] {
    const auto list = ListFrom<kMaxAttentionParts>("parts", parts, part_count, PartialFrom);
    Check(MergeAttention(std::span(list).first(part_count), From("out", out), From(launch),
                         Optional("lse", lse)));
  });
}
