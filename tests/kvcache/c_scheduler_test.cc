// The C API's trees, twins, admission, retention, reports and publisher.

#include "allocator/support.h"
#include "support/c_structs.h"

namespace kvcache::test {
namespace {

using OwnAllocator = std::unique_ptr<kvcache_page_allocator, void (*)(kvcache_page_allocator*)>;

OwnAllocator EightPages() {
  const kvcache_pool_spec pool{sizeof pool, 8, 4};
  const kvcache_pool_spec* pools = &pool;
  const kvcache_allocator_options options{
      .size = sizeof options, .max_events = 16, .detailed_events = 1};
  kvcache_page_allocator* allocator = nullptr;
  Ok(kvcache_page_allocator_create(&pools, 1, &options, &allocator));
  return {allocator, kvcache_page_allocator_destroy};
}

void RunStep(kvcache_page_allocator* allocator, const kvcache_growth& growth) {
  kvcache_step_plan plan{sizeof plan};
  kvcache_step_plan* plans = &plan;
  Ok(kvcache_reserve(allocator, &growth, 1, &plans));
  Ok(kvcache_commit(allocator, plan.step, nullptr, 0));
}

int64_t MetricOf(const kvcache_page_allocator* allocator, const char* name, int32_t group = -1) {
  int64_t value = 0;
  Ok(kvcache_metric(allocator, name, group, &value));
  return value;
}

TEST_CASE("A C scheduler admits, lets twins wait, and keeps a branch", "[c]") {
  const OwnAllocator owned = EightPages();
  kvcache_page_allocator* allocator = owned.get();
  const Tokens tokens = Counting(9);
  const kvcache_prompt prompt{sizeof prompt, tokens.data(), tokens.size()};
  std::array<uint64_t, 2> ids{};
  for (uint64_t& id : ids) Ok(kvcache_add_sequence(allocator, &prompt, &id));
  kvcache_match match{sizeof match};
  Ok(kvcache_catch_up(allocator, ids[1], &match));
  CHECK(match.pending_tokens == 8);
  RunStep(allocator, {ids[0], 9});
  Ok(kvcache_catch_up(allocator, ids[1], &match));
  CHECK((match.tokens == 8 && match.pending_tokens == 0));

  kvcache_growth growth{ids[1], 28};
  kvcache_page_need need{};
  Fails(kvcache_dry_run(allocator, &growth, 1, &need, 2), KVCACHE_INVALID_ARGUMENT, "group_count");
  Ok(kvcache_dry_run(allocator, &growth, 1, &need, 1));
  CHECK((need.pages == 7 && need.shortfall == 2));
  kvcache_step_plan plan{sizeof plan};
  kvcache_step_plan* plans = &plan;
  Fails(kvcache_reserve(allocator, &growth, 1, &plans), KVCACHE_OUT_OF_PAGES, "out of pages");
  CHECK((kvcache_last_shortfall(0) == 2 && kvcache_last_shortfall(-1) == 0));

  growth = {ids[1], 3, 2};
  const std::array parents{0, 0};
  Ok(kvcache_reserve_trees(allocator, &growth, 1, parents.data(), 2, &plans));
  CHECK(plan.tree_mask[2] == 0b101);
  const int32_t node = 2;
  kvcache_row_moves moves{sizeof moves};
  kvcache_row_moves* outputs = &moves;
  Fails(kvcache_commit_nodes(allocator, plan.step, &node, 1, 1, nullptr), KVCACHE_INVALID_ARGUMENT,
        "moves");
  CHECK(kvcache_last_shortfall(0) == 0);
  Ok(kvcache_commit_nodes(allocator, plan.step, &node, 1, 1, &outputs));
  CHECK((moves.branch_count == 1 && moves.count == 1 && moves.from[0] == moves.to[0] + 1));

  const std::array<int64_t, 2> positions{9, 9};
  const Tokens more{9, 10, 11, 9, -1, -1};
  Ok(kvcache_append_batch(allocator, ids.data(), positions.data(), 2, more.data(), 3));
  RunStep(allocator, {ids[0], 3});
  CHECK(MetricOf(allocator, "blocks") == 3);
  Fails(kvcache_append_batch(allocator, ids.data(), positions.data(), 2, more.data(),
                             SIZE_MAX / 2 + 1),
        KVCACHE_INVALID_ARGUMENT, "tokens: got");
}

TEST_CASE("C gives prefixes their terms, and reports on them", "[c]") {
  const OwnAllocator owned = EightPages();
  kvcache_page_allocator* allocator = owned.get();
  const Tokens tokens = Counting(4);
  kvcache_prompt prompt{.size = sizeof prompt,
                        .tokens = tokens.data(),
                        .token_count = 4,
                        .adapter = "lora",
                        .preempted = 1,
                        .priority = 1,
                        .priority_seconds = 2,
                        .lifetime_seconds = 3};
  Ok(kvcache_set_time(allocator, 0));
  uint64_t id = 0;
  Ok(kvcache_add_sequence(allocator, &prompt, &id));
  RunStep(allocator, {id, 4});
  const kvcache_sequence_info* const* live = nullptr;
  size_t count = 0;
  Ok(kvcache_sequences(allocator, &live, &count));
  REQUIRE(count == 1);
  CHECK((live[0]->sequence == id && live[0]->length == 4 && live[0]->pages == 1));
  Ok(kvcache_release(allocator, id));
  const kvcache_prefix_owner owner{.size = sizeof owner, .adapter = "lora"};
  Ok(GENERATE(false, true) ? kvcache_set_time(allocator, 3)
                           : kvcache_drop_prefixes(allocator, &owner));
  CHECK(MetricOf(allocator, "blocks") == 0);

  const kvcache_label label{"rank", "2"};
  const char* text = nullptr;
  Ok(kvcache_prometheus_with_labels(allocator, &label, 1, &text));
  CHECK(std::string(text).find("preempted_prompt_tokens_total{rank=\"2\"} 4\n") !=
        std::string::npos);

  Ok(kvcache_invalidate(allocator));
  const kvcache_prefix_event* const* events = nullptr;
  Ok(kvcache_take_events(allocator, &events, &count));
  REQUIRE(count == 3);
  CHECK(Tokens(events[0]->tokens, events[0]->tokens + events[0]->token_count) == tokens);
  CHECK((std::string(events[0]->adapter) == "lora" && events[2]->cleared == 1));

  kvcache_publisher_options options{sizeof options, "tcp://127.0.0.1:*"};
  kvcache_event_publisher* publisher = nullptr;
  Ok(kvcache_event_publisher_create(&options, &publisher));
  Ok(kvcache_event_publisher_publish(publisher, events, count));
  options.endpoint = kvcache_event_publisher_endpoint(publisher);
  kvcache_event_publisher* second = nullptr;
  Fails(kvcache_event_publisher_create(&options, &second), KVCACHE_INVALID_ARGUMENT, "in use");
  kvcache_event_publisher_destroy(publisher);
}

TEST_CASE("A C cache masks a tree by itself, and moves its branch", "[c]") {
  Structs c;
  const kvcache_page_layout* layout = c.Layout("fp32", 16, 4);
  const kvcache_cache_group group{sizeof group, layout, layout, 1, 4};
  const kvcache_cache_group* groups = &group;
  const kvcache_cache_config config{sizeof config, &groups, 1, KVCACHE_CPU};
  kvcache_cache* cache = nullptr;
  Ok(kvcache_cache_create(&config, &cache));
  kvcache_page_allocator* allocator = kvcache_cache_allocator(cache);
  kvcache_growth growth{0, 3, 2};
  Ok(kvcache_add_sequence(allocator, nullptr, &growth.sequence));
  const std::array parents{0, 0};
  uint64_t step = 0;
  Ok(kvcache_cache_reserve_trees(cache, &growth, 1, parents.data(), 2, nullptr, 0, &step));

  std::vector<kvcache_tensor_view> views(5, {sizeof(kvcache_tensor_view)});
  int64_t total_rows = 0;
  const kvcache_batch batch{.size = sizeof batch,
                            .slots = views.data(),
                            .page_table = &views[1],
                            .lengths = &views[2],
                            .offsets = &views[3],
                            .row_offsets = &views[4],
                            .total_rows = &total_rows};
  Ok(kvcache_cache_batch(cache, 0, &batch));
  CHECK((total_rows == 3 && static_cast<int32_t*>(views[4].data)[1] == 3));
  Floats rows(16, 1);
  rows.resize(32, 100);
  rows.resize(48, 5);
  const Floats zeros(48);
  Floats out(48);
  const auto as_rows = [&](const Floats& values) {
    return c(TensorView(values.data(), DType::kFp32, {3, 1, 16}));
  };
  Ok(kvcache_cache_store_kv(cache, 0, 0, batch.slots, as_rows(zeros), as_rows(rows), nullptr,
                            nullptr, nullptr));
  Ok(kvcache_cache_attend(cache, 0, 0, &batch, as_rows(zeros), as_rows(out), nullptr, nullptr, 0));
  CHECK(out.back() == 3);  // The mean of the root and itself.

  const int32_t node = 2;
  Ok(kvcache_commit_nodes(allocator, step, &node, 1, 1, nullptr));
  kvcache_tensor_view pages{sizeof pages};
  Ok(kvcache_cache_layer_at(cache, 0, 0, KVCACHE_PART_VALUES, nullptr, &pages));
  CHECK(static_cast<float*>(pages.data)[16 * static_cast<int64_t*>(views[0].data)[1]] == 5);
  CHECK(MetricOf(allocator, "free_bytes", 0) == int64_t{3} * 2 * 256);
  kvcache_cache_destroy(cache);
}

}  // namespace
}  // namespace kvcache::test
