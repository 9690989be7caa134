// The C API's allocators, models and tiers.

#include "allocator/support.h"
#include "support/c_checks.h"

namespace kvcache::test {
namespace {

kvcache_prompt PromptOf(const Tokens& tokens) {
  return {.size = sizeof(kvcache_prompt),
          .tokens = tokens.data(),
          .token_count = tokens.size(),
          .salt = "s"};
}

TEST_CASE("A C scheduler plans steps with no cache", "[c]") {
  const kvcache_window window{sizeof window, 4};
  const kvcache_pool_spec full{sizeof full, 8, 4, 0, nullptr, 8};
  const kvcache_pool_spec sliding{sizeof sliding, 8, 4, 0, &window, 8};
  const std::array pools{&full, &sliding};
  const kvcache_allocator_options options{sizeof options, "lru", 0, 16};
  kvcache_page_allocator* allocator = nullptr;
  Ok(kvcache_page_allocator_create(pools.data(), 2, &options, &allocator));
  CHECK(kvcache_block_tokens(allocator) == 4);

  const Tokens tokens = Counting(9);
  const kvcache_media image{5, "image", 5};
  kvcache_prompt prompt = PromptOf(tokens);
  prompt.media = &image;
  prompt.media_count = 1;
  kvcache_growth growth{0, 11, 2};
  Ok(kvcache_add_sequence(allocator, &prompt, &growth.sequence));
  kvcache_step_plan first{sizeof first};
  kvcache_step_plan second{sizeof second};
  const std::array plans{&first, &second};
  Ok(kvcache_reserve(allocator, &growth, 1, plans.data()));
  Ok(kvcache_abort(allocator, first.step));
  Ok(kvcache_reserve(allocator, &growth, 1, plans.data()));
  CHECK(std::tuple{first.sequences[0].id, first.sequences[0].length,
                   first.sequences[0].unsettled} == std::tuple{growth.sequence, 11, 3});
  CHECK(std::tuple{second.tables[0].end, second.tables[0].rows, second.tables[0].pages[2],
                   second.clear_count} == std::tuple{3, 11, 2, size_t{3}});
  const int64_t accepted = 10;
  Ok(kvcache_commit(allocator, first.step, &accepted, 1));
  Ok(kvcache_append_tokens(allocator, growth.sequence, 9, tokens.data(), 1, nullptr, 0));

  kvcache_match match{sizeof match};
  Ok(kvcache_lookup(allocator, &prompt, &match));
  CHECK(match.tokens == 8);
  const kvcache_prefix_key* keys = nullptr;
  size_t count = 0;
  Ok(kvcache_keys_of(allocator, &prompt, &keys, &count));
  REQUIRE(count == 2);
  const PrefixKey expected =
      Must(Make({{1, 4}}).KeysOf({tokens, "", "", "s", {{{5, "image"}}}}))[1];
  CHECK(std::ranges::equal(keys[1].bytes, expected.bytes));
  const kvcache_prefix_event* const* events = nullptr;
  Ok(kvcache_take_events(allocator, &events, &count));
  REQUIRE(count == 4);
  CHECK((events[2]->has_parent == 1 && events[3]->entry.kind == KVCACHE_ENTRY_CHECKPOINT));
  int32_t tier = KVCACHE_TIER_NONE;
  Ok(kvcache_find(allocator, &events[3]->entry, &tier));
  CHECK(tier == KVCACHE_TIER_DEVICE);

  uint64_t child = 0;
  Fails(kvcache_fork(allocator, growth.sequence, 3, &child), KVCACHE_OUT_OF_RANGE,
        "no longer retain");
  Ok(kvcache_fork(allocator, growth.sequence, -1, &child));
  Ok(kvcache_truncate(allocator, child, 9));
  Ok(kvcache_suspend(allocator, child));
  kvcache_transfers transfers{sizeof transfers};
  Ok(kvcache_latest_transfers(allocator, 1, &transfers));
  REQUIRE(transfers.offload_count == 2);
  CHECK((transfers.offloads[0].device == 1 && transfers.offloads[0].far == 0));
  Ok(kvcache_resume(allocator, child));
  const int32_t* pages = nullptr;
  Ok(kvcache_page_table(allocator, child, 0, &pages, &count));
  CHECK(Pages(pages, pages + count) == Pages{0, 1, 3});

  uint64_t pin = 0;
  Ok(kvcache_pin(allocator, &prompt, &pin));
  for (const uint64_t sequence : {child, growth.sequence}) Ok(kvcache_release(allocator, sequence));
  Ok(kvcache_drop_cached(allocator));
  int64_t value = 0;
  Ok(kvcache_metric(allocator, "free_pages", 0, &value));
  CHECK(value == 6);
  Fails(kvcache_metric(allocator, "free_pages", -1, &value), KVCACHE_NOT_FOUND, "group -1");
  const char* text = nullptr;
  Ok(kvcache_prometheus(allocator, &text));
  CHECK(std::string_view(text).starts_with("# HELP kvcache_"));
  Ok(kvcache_audit(allocator));
  Fails(kvcache_release(nullptr, pin), KVCACHE_INVALID_ARGUMENT, "allocator: got a null");
  kvcache_page_allocator_destroy(allocator);
}

TEST_CASE("A C scheduler plans imports and exports, under a salt of any bytes", "[c]") {
  const kvcache_pool_spec pool{sizeof pool, 8, 4};
  const kvcache_pool_spec* groups = &pool;
  kvcache_page_allocator* allocator = nullptr;
  Ok(kvcache_page_allocator_create(&groups, 1, nullptr, &allocator));
  const Tokens tokens = Counting(5);
  kvcache_prompt prompt = PromptOf(tokens);
  prompt.salt = "s\0t";
  prompt.salt_size = 3;
  const kvcache_prefix_key* keys = nullptr;
  size_t count = 0;
  Ok(kvcache_keys_of(allocator, &prompt, &keys, &count));
  const kvcache_entry entry{KVCACHE_ENTRY_BLOCK, keys[0]};
  CHECK(std::ranges::equal(entry.key.bytes,
                           Must(Make({{1, 4}}).KeysOf({tokens, "", "", {"s\0t", 3}}))[0].bytes));

  Fails(kvcache_export_entries(allocator, &entry, 1), KVCACHE_NOT_FOUND, "index 0");
  kvcache_transfers transfers{sizeof transfers};
  Ok(kvcache_import_entries(allocator, &entry, 1));
  Ok(kvcache_latest_transfers(allocator, 0, &transfers));
  REQUIRE((transfers.import_count == 1 && transfers.export_count == 0));
  const int32_t page = transfers.imports[0].device;
  Ok(kvcache_export_entries(allocator, &entry, 1));
  Ok(kvcache_latest_transfers(allocator, 0, &transfers));
  REQUIRE((transfers.import_count == 0 && transfers.export_count == 1));
  CHECK(transfers.exports[0].device == page);
  int64_t pages = 0;
  Ok(kvcache_pages_in_entry(allocator, 0, &pages));
  CHECK(pages == 1);
  kvcache_page_allocator_destroy(allocator);
}

TEST_CASE("A C model sizes a cache, which exports and imports", "[c]") {
  kvcache_model* model = nullptr;
  Fails(kvcache_model_preset("gpt", nullptr, &model), KVCACHE_NOT_FOUND, "model: got");
  const kvcache_model_options options{
      .size = sizeof options, .format = "nvfp4", .state_dtype = KVCACHE_BF16};
  Fails(kvcache_model_from_config("{}x", 2, nullptr, &model), KVCACHE_INVALID_ARGUMENT,
        "num_hidden_layers");
  Ok(kvcache_model_from_config(
      R"({"num_hidden_layers": 2, "compress_ratios": [0, 128], "head_dim": 64, "sliding_window": 8})",
      0, &options, &model));
  int32_t group = 0;
  int32_t layer = -1;
  Ok(kvcache_model_site_of(model, 1, "hca", &group, &layer));
  CHECK((group == 1 && layer == 0));
  const kvcache_budget budget{sizeof budget, 1 << 20, 1 << 20, 1, 512};
  kvcache_capacity capacity{sizeof capacity};
  Ok(kvcache_model_fit(model, &budget, &capacity));
  const kvcache_cache_config config{sizeof config, capacity.groups, capacity.group_count,
                                    KVCACHE_CPU};
  kvcache_cache* cache = nullptr;
  Ok(kvcache_cache_create(&config, &cache));
  kvcache_model_destroy(model);
  CHECK(kvcache_cache_fingerprint(cache) != 0);

  kvcache_page_allocator* allocator = kvcache_cache_allocator(cache);
  const Tokens tokens = Counting(300);
  const kvcache_prompt prompt = PromptOf(tokens);
  kvcache_growth growth{0, 300};
  uint64_t step = 0;
  Ok(kvcache_add_sequence(allocator, &prompt, &growth.sequence));
  Fails(kvcache_reserve(allocator, &growth, 1, nullptr), KVCACHE_INVALID_ARGUMENT,
        "kvcache_cache_reserve");
  Fails(kvcache_cache_batch(cache, 0, nullptr), KVCACHE_INVALID_ARGUMENT, "no batch");
  Ok(kvcache_cache_reserve(cache, &growth, 1, nullptr, KVCACHE_LOADS_BY_LAYER, &step));
  Ok(kvcache_cache_await_layer(cache, group, layer, nullptr));
  kvcache_tensor_view rows{sizeof rows};
  int64_t max_length = 0;
  const kvcache_batch batch{.size = sizeof batch, .rows = &rows, .max_length = &max_length};
  Ok(kvcache_cache_padded_batch(cache, group, 3, 300, &batch));
  CHECK(rows.shape[0] == 3);
  Fails(kvcache_cache_batch(cache, 9, &batch), KVCACHE_INVALID_ARGUMENT, "group: got 9");
  Ok(kvcache_cache_batch(cache, group, &batch));
  CHECK((rows.shape[0] == 1 && max_length == 300));
  CHECK(*static_cast<int32_t*>(rows.data) == 2);
  Ok(kvcache_commit(allocator, step, nullptr, 0));

  const kvcache_prefix_key* keys = nullptr;
  size_t count = 0;
  Ok(kvcache_published_keys(allocator, growth.sequence, &keys, &count));
  REQUIRE(count == 1);
  const std::array<kvcache_entry, 2> entries{
      {{KVCACHE_ENTRY_BLOCK, keys[0]}, {KVCACHE_ENTRY_CHECKPOINT, keys[0]}}};
  const std::array<int64_t, 2> shape{2,
                                     kvcache_cache_payload_bytes(cache, KVCACHE_ENTRY_CHECKPOINT)};
  std::vector<uint8_t> bytes(shape[0] * shape[1]);
  const kvcache_tensor_view payloads =
      kvcache_tensor_view_of(bytes.data(), KVCACHE_UINT8, KVCACHE_CPU, 2, shape.data());
  Fails(kvcache_export_entries(allocator, entries.data(), 2), KVCACHE_INVALID_ARGUMENT,
        "kvcache_cache_export_payloads");
  Ok(kvcache_cache_export_payloads(cache, entries.data(), 2, &payloads, nullptr));
  Ok(kvcache_release(allocator, growth.sequence));
  Ok(kvcache_drop_cached(allocator));
  Fails(kvcache_cache_export_payloads(cache, entries.data(), 2, &payloads, nullptr),
        KVCACHE_NOT_FOUND, "index 0");
  Ok(kvcache_cache_import_payloads(cache, entries.data(), 2, &payloads, nullptr));
  kvcache_match match{sizeof match};
  Ok(kvcache_lookup(allocator, &prompt, &match));
  CHECK(match.tokens == 256);
  kvcache_tensor_view memory{sizeof memory};
  Ok(kvcache_cache_memory(cache, KVCACHE_TIER_HOST, &memory));
  CHECK(memory.shape[0] > 1000000);
  kvcache_page_allocator_destroy(allocator);
  kvcache_cache_destroy(cache);
}

}  // namespace
}  // namespace kvcache::test
