// C's attention against its C++ namesake.

#include "support/attention_model.h"
#include "support/c_structs.h"

namespace kvcache::test {
namespace {

// A reserved step, and its first group's batch, which points into `views`.
struct Step {
  Step(kvcache_cache* cache, const kvcache_growth& growth) {
    for (kvcache_tensor_view& view : views) view.size = sizeof view;
    Ok(kvcache_cache_reserve(cache, &growth, 1, nullptr, KVCACHE_LOADS_BEFORE_STEP, &id));
    Ok(kvcache_cache_batch(cache, 0, &batch));
  }
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  uint64_t id = 0;
  std::array<kvcache_tensor_view, 4> views{};
  kvcache_batch batch{.size = sizeof batch,
                      .slots = views.data(),
                      .page_table = &views[1],
                      .lengths = &views[2],
                      .offsets = &views[3]};
};

BACKEND_TEST("C attends to sources, and merges", "[attention][c]") {
  Random random(1);
  const PartPlan part{.format = Format::kFp8Static, .dim = 64, .rotation = 32};
  const AttentionModel model(
      {.sources = {{.lengths = {90, 7}, .keys = part, .heads = 1, .window = 30},
                   {.lengths = {5, 70}, .keys = part, .heads = 1, .causal = false}},
       .queries = {4, 1},
       .softmax_scale = 0.2,
       .softcap = 3,
       .sinks = true,
       .tree = true},
      device, random);
  Structs c;
  const kvcache_decode_options coding{
      .size = sizeof coding, .scale = part.static_scale, .rotation = 32};
  std::deque<kvcache_attention_pages> pages;
  std::deque<kvcache_attention_source> sources;
  const auto pages_of = [&](const AttentionPages& given) {
    return &pages.emplace_back(kvcache_attention_pages{
        sizeof(kvcache_attention_pages), c.Layout("fp8_static", 64), c(given.pages), &coding});
  };
  for (const AttentionSource& source : model.sources) {
    sources.push_back({sizeof(kvcache_attention_source), pages_of(source.keys),
                       pages_of(source.values), c(source.page_table), c(source.lengths),
                       source.window.value_or(0), source.causal ? 0 : 1});
  }
  const std::array<const kvcache_attention_source*, 2> listed{&sources[0], &sources[1]};
  const AttentionOptions& given = model.options;
  const kvcache_attention_options options{
      sizeof options, c(given.offsets),   0.2, 3, c(given.sink_logits), c(given.tree_mask),
      c(given.lse),   c(given.workspace), 3};
  Ok(kvcache_attend(listed.data(), 2, c(model.query), c(model.out), nullptr, &options));
  model.Check(ToleranceOn(device));
  Fails(kvcache_attend(listed.data(), 9, c(model.query), c(model.out), nullptr, &options),
        KVCACHE_INVALID_ARGUMENT, "sources: got 9");
  Fails(kvcache_attend(nullptr, 1, c(model.query), c(model.out), nullptr, &options),
        KVCACHE_INVALID_ARGUMENT, "sources: got a null pointer");

  const kvcache_partial_attention whole{sizeof whole, c(model.out), c(model.lse)};
  const std::array twice{&whole, &whole};
  const Tensor merged = Poisoned(DType::kFp32, {5, 8, 64}, device);
  const Tensor lse = Poisoned(DType::kFp32, {5, 8}, device);
  Ok(kvcache_merge_attention(twice.data(), 2, c(merged), nullptr, c(lse)));
  CHECK(Download<float>(merged) == Download<float>(model.out));
  CHECK(std::abs(Download<float>(lse)[0] - Download<float>(model.lse)[0] - 0.693) < 1e-3);

  int64_t bytes = -1;
  Ok(kvcache_attention_workspace_bytes(device.cuda_index, 2, &bytes));
  CHECK(bytes == Must(AttentionWorkspaceBytes(device, 2)));
}

BACKEND_TEST("A C cache stores, reads and attends with its layers' codings", "[attention][c]") {
  Structs c;
  const kvcache_page_layout* layout = c.Layout("nvfp4_static", 64);
  const kvcache_decode_options first{.size = sizeof first, .scale = 0.01, .rotation = 64};
  const kvcache_decode_options second{.size = sizeof second, .scale = 0.02, .rotation = 16};
  const std::array codings{&first, &second};
  const kvcache_cache_group group{.size = sizeof group,
                                  .keys = layout,
                                  .values = layout,
                                  .layers = 2,
                                  .num_pages = 2,
                                  .key_coding = codings.data(),
                                  .key_coding_count = 2,
                                  .value_coding = codings.data(),
                                  .value_coding_count = 1};
  const kvcache_cache_group* groups = &group;
  const kvcache_cache_config config{
      .size = sizeof config, .groups = &groups, .group_count = 1, .device = device.cuda_index};
  kvcache_cache* cache = nullptr;
  Ok(kvcache_cache_create(&config, &cache));
  const std::shared_ptr<kvcache_cache> owner(cache, kvcache_cache_destroy);
  const LayoutSpec spec{Format::kNvfp4Static, 64};
  Cache twin = Must(Cache::Create({.groups = {{.keys = spec,
                                               .values = spec,
                                               .layers = 2,
                                               .num_pages = 2,
                                               .key_coding = {{0.01, {64}}, {0.02, {16}}},
                                               .value_coding = {{0.01, {64}}}}},
                                   .device = device}));
  CHECK(kvcache_cache_fingerprint(cache) == twin.Fingerprint());

  Random random(1);
  const Tensor keys = UploadFloats(Normal(70L * 64, random), DType::kFp32, {70, 1, 64}, device);
  const Tensor values = UploadFloats(Normal(70L * 64, random), DType::kFp32, {70, 1, 64}, device);
  const Tensor expected = Poisoned(DType::kFp32, {70, 1, 64}, device);
  const Batch reserved = Must(twin.Reserve({{Must(twin.AddSequence()), 70}}));
  Must(twin.StoreKv({1}, reserved.slots(), keys, values));
  Must(twin.Attend({1}, reserved, keys, expected, {}, {}, 9));

  kvcache_growth growth{.tokens = 70};
  Ok(kvcache_add_sequence(kvcache_cache_allocator(cache), nullptr, &growth.sequence));
  const Step step(cache, growth);
  const kvcache_batch& batch = step.batch;
  const Tensor out = Poisoned(DType::kFp32, {70, 1, 64}, device);
  Ok(kvcache_cache_store_kv(cache, 0, 1, batch.slots, c(keys), c(keys), nullptr, nullptr, nullptr));
  Ok(kvcache_cache_store(cache, 0, 1, KVCACHE_PART_VALUES, batch.slots, c(values), nullptr,
                         nullptr));
  Ok(kvcache_cache_attend(cache, 0, 1, &batch, c(keys), c(out), nullptr, nullptr, 9));
  CHECK(Difference(Download<float>(out), Download<float>(expected)).empty());
  const kvcache_selection selection{.size = sizeof selection, .slots = batch.slots};
  Ok(kvcache_cache_dequantize(cache, 0, 1, KVCACHE_PART_KEYS, &selection, c(out), nullptr,
                              nullptr));
  CHECK(Must(MeasureError(keys, out)).cosine > 0.99);
  kvcache_tensor_view workspace{.size = sizeof workspace};
  Ok(kvcache_cache_attention_workspace(cache, &workspace));
  CHECK(workspace.shape[0] == Must(AttentionWorkspaceBytes(device)));
  Fails(kvcache_cache_attend(cache, -1, 1, &batch, c(keys), c(out), nullptr, nullptr, 0),
        KVCACHE_INVALID_ARGUMENT, "group: got -1");
}

BACKEND_TEST("C scores a cache's entries, chooses some, and attends to them", "[attention][c]") {
  Structs c;
  const kvcache_page_layout* layout = c.Layout("fp32", 32, 4);
  const kvcache_cache_group group{
      .size = sizeof group, .keys = layout, .layers = 1, .num_pages = 4, .ratio = 2};
  const kvcache_cache_group* groups = &group;
  const kvcache_cache_config config{
      .size = sizeof config, .groups = &groups, .group_count = 1, .device = device.cuda_index};
  kvcache_cache* cache = nullptr;
  Ok(kvcache_cache_create(&config, &cache));
  const std::shared_ptr<kvcache_cache> owner(cache, kvcache_cache_destroy);
  kvcache_growth growth{.tokens = 12};
  Ok(kvcache_add_sequence(kvcache_cache_allocator(cache), nullptr, &growth.sequence));
  const Step step(cache, growth);
  const kvcache_batch& batch = step.batch;
  kvcache_tensor_view pages{.size = sizeof pages};
  Ok(kvcache_cache_layer_at(cache, 0, 0, KVCACHE_PART_KEYS, &layout, &pages));

  // Every value of entry i is 2i + 1, so each query's best entry is its newest.
  Floats values;
  for (int token = 0; token < 12; ++token)
    values.insert(values.end(), 32, static_cast<float>(token));
  const Tensor rows = UploadFloats(values, DType::kFp32, {12, 1, 32}, device);
  const Tensor weights = UploadFloats(Floats(12, 1), DType::kFp32, {12, 1}, device);
  const Tensor scores = Poisoned(DType::kFp32, {12, 6}, device);
  std::array<Tensor, 3> chosen;
  for (Tensor& one : chosen) one = Poisoned(DType::kInt32, {12, 1}, device);
  const kvcache_paged_rows entries{sizeof entries, layout, &pages, batch.page_table};
  const kvcache_indexer_batch seen{sizeof seen, batch.lengths, batch.offsets, 2};
  Ok(kvcache_cache_store(cache, 0, 0, KVCACHE_PART_KEYS, batch.slots, c(rows), nullptr, nullptr));
  Ok(kvcache_index_scores(&entries, &seen, c(rows), c(weights), c(scores), nullptr));
  Ok(kvcache_top_positions(c(scores), &seen, c(chosen[0]), nullptr));
  Ok(kvcache_top_slots(c(scores), &seen, &entries, c(chosen[1]), nullptr));
  Ok(kvcache_slots_of(&entries, c(chosen[0]), c(chosen[2]), nullptr, batch.offsets));
  CHECK(Download<int32_t>(chosen[0]) == std::vector{-1, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5});
  CHECK(Download<int32_t>(chosen[1]) == Download<int32_t>(chosen[2]));
  Fails(kvcache_top_positions(c(scores), nullptr, c(chosen[0]), nullptr), KVCACHE_INVALID_ARGUMENT,
        "batch: got a null pointer");

  const Tensor out = Poisoned(DType::kFp32, {12, 1, 16}, device);
  const auto last = [&] { return Download<float>(out).back(); };
  const kvcache_cache_source site{
      .size = sizeof site, .batch = &batch, .slots = c(chosen[1]), .value_dim = 16};
  const kvcache_cache_source* sites = &site;
  Ok(kvcache_cache_attend_sources(cache, &sites, 1, c(rows), c(out), nullptr, nullptr));
  CHECK(std::abs(last() - 11) < 1e-4);

  kvcache_tensor_view workspace{.size = sizeof workspace};
  Ok(kvcache_cache_attention_workspace(cache, &workspace));
  const kvcache_attention_options options{
      .size = sizeof options, .softmax_scale = -1, .workspace = &workspace};
  const kvcache_attention_pages keys{sizeof keys, layout, &pages};
  const kvcache_attention_source all{.size = sizeof all,
                                     .keys = &keys,
                                     .page_table = batch.page_table,
                                     .lengths = batch.lengths,
                                     .value_dim = 16,
                                     .ratio = 2};
  const kvcache_attention_source* sources = &all;
  Ok(kvcache_attend(&sources, 1, c(rows), c(out), nullptr, &options));
  CHECK(std::abs(last() - 1) < 1e-4);
}

TEST_CASE("Any of a C call's sources may give the tree mask and the longest length",
          "[attention][c]") {
  Structs c;
  const kvcache_window chunk{.size = sizeof chunk, .tokens = 64, .chunked = 1};
  const kvcache_cache_group group{
      .size = sizeof group, .keys = c.Layout("fp32", 16, 4), .num_pages = 4, .window = &chunk};
  const kvcache_cache_group* groups = &group;
  const kvcache_cache_config config{
      .size = sizeof config, .groups = &groups, .group_count = 1, .device = KVCACHE_CPU};
  kvcache_cache* cache = nullptr;
  Ok(kvcache_cache_create(&config, &cache));
  const std::shared_ptr<kvcache_cache> owner(cache, kvcache_cache_destroy);
  kvcache_growth growth{.tokens = 2};
  Ok(kvcache_add_sequence(kvcache_cache_allocator(cache), nullptr, &growth.sequence));
  const Step step(cache, growth);

  // A query of zeros gives the mean of what it sees: 3 under this mask, and 2 without it.
  Floats values(16, 1);
  values.resize(32, 3);
  const Tensor rows = UploadFloats(values, DType::kFp32, {2, 1, 16}, Device::Cpu());
  const Tensor zeros = Must(Tensor::Zeros(DType::kFp32, {2, 1, 16}));
  Ok(kvcache_cache_store(cache, 0, 0, KVCACHE_PART_KEYS, step.batch.slots, c(rows), nullptr,
                         nullptr));
  std::array<int64_t, 2> only_itself{0b01, 0b10};
  int64_t length = 2;
  kvcache_tensor_view mask =
      kvcache_tensor_view_of(only_itself.data(), KVCACHE_INT64, KVCACHE_CPU, 1, &length);
  kvcache_batch whole = step.batch;
  whole.tree_mask = &mask;
  whole.max_length = &length;
  const kvcache_cache_source with{.size = sizeof with, .batch = &whole};
  const kvcache_cache_source without{.size = sizeof without, .batch = &step.batch};
  for (const auto& sources : {std::array{&with, &without}, std::array{&without, &with}}) {
    const Tensor out = Poisoned(DType::kFp32, {2, 1, 16}, Device::Cpu());
    Ok(kvcache_cache_attend_sources(cache, sources.data(), 2, c(zeros), c(out), nullptr, nullptr));
    CHECK(std::abs(Download<float>(out).back() - 3) < 1e-4);
  }
}

BACKEND_TEST("A C model's cache keeps exact rows, and a larger one takes it over",
             "[attention][c]") {
  Structs c;
  const kvcache_model_options options{.size = sizeof options,
                                      .format = "mxfp4",
                                      .keep_first = 2,
                                      .keep_recent = 38,
                                      .keep_format = "fp32"};
  const char* json =
      R"({"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 64})";
  kvcache_model* model = nullptr;
  Ok(kvcache_model_from_config(json, 0, &options, &model));
  const std::shared_ptr<kvcache_model> model_owner(model, kvcache_model_destroy);
  const auto fitted = [&](int64_t memory) {
    const kvcache_budget budget{
        .size = sizeof budget, .memory = memory, .sequences = 1, .batch_tokens = 64};
    kvcache_capacity capacity{.size = sizeof capacity};
    Ok(kvcache_model_fit(model, &budget, &capacity));
    const kvcache_cache_config config{.size = sizeof config,
                                      .groups = capacity.groups,
                                      .group_count = capacity.group_count,
                                      .device = device.cuda_index};
    kvcache_cache* made = nullptr;
    Ok(kvcache_cache_create(&config, &made));
    return std::shared_ptr<kvcache_cache>(made, kvcache_cache_destroy);
  };
  const std::array caches{fitted(1 << 17), fitted(1 << 18)};
  CHECK(kvcache_cache_exact_group_of(caches[0].get(), 0) == 1);
  CHECK(kvcache_cache_exact_group_of(caches[0].get(), 1) == -1);

  // Every row is exact, and a query of zeros gives the mean of the values up to it.
  Floats given(40L * 64);
  for (size_t i = 0; i < given.size(); ++i) given[i] = static_cast<float>(i);
  const Tensor values = UploadFloats(given, DType::kFp32, {40, 1, 64}, device);
  const Tensor zeros = Must(Tensor::Zeros(DType::kFp32, {20, 1, 64}, device));
  const Tensor out = Poisoned(DType::kFp32, {20, 1, 64}, device);
  kvcache_growth growth{.tokens = 20};
  Ok(kvcache_add_sequence(kvcache_cache_allocator(caches[0].get()), nullptr, &growth.sequence));
  for (const int64_t half : {0, 1}) {
    kvcache_cache* cache = caches[half].get();
    kvcache_page_allocator* allocator = kvcache_cache_allocator(cache);
    if (half == 1) Ok(kvcache_take_over(allocator, kvcache_cache_allocator(caches[0].get())));
    const Step step(cache, growth);
    const kvcache_batch& batch = step.batch;
    Ok(kvcache_cache_store_kv(cache, 0, 0, batch.slots, c(zeros),
                              c(values.view().Slice(0, 20 * half, 20)), nullptr, nullptr, nullptr));
    Ok(kvcache_cache_attend(cache, 0, 0, &batch, c(zeros), c(out), nullptr, nullptr, 0));
    Ok(kvcache_commit(allocator, step.id, nullptr, 0));
  }
  CHECK(std::abs(Download<float>(out).back() - (63 + 64 * 19.5)) < 0.01);
}

}  // namespace
}  // namespace kvcache::test
