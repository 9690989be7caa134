/* A program built on the headers of 0.1.0, run against today's library. Each struct that it passes
 * ends where its memory does, so reading or writing a later field kills it. */

#define _DEFAULT_SOURCE /* NOLINT(bugprone-reserved-identifier): for MAP_ANONYMOUS. */

#include <kvcache/c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

_Static_assert(sizeof(kvcache_launch) == 32, "These must be the frozen headers");

#define EXPECT(condition) \
  if (!(condition)) (fprintf(stderr, "line %d: %s\n", __LINE__, kvcache_last_error()), exit(1))
#define OK(call) EXPECT((call) == KVCACHE_OK)
/* Declares a zeroed struct with its size set. */
#define GUARDED(type, name) \
  type* name = guarded(sizeof(type)) /* NOLINT(bugprone-macro-parentheses) */

static void* guarded(size_t bytes) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* memory = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(memory != MAP_FAILED && mprotect(memory + page, page, PROT_NONE) == 0);
  size_t* size = (size_t*)(memory + page - bytes);
  *size = bytes;
  return size;
}

enum { kTokens = 65, kDim = 16 };

static kvcache_tensor_view* rows_in(float* values) {
  const int64_t shape[] = {kTokens, kDim};
  GUARDED(kvcache_tensor_view, rows);
  *rows = kvcache_tensor_view_of(values, KVCACHE_FP32, KVCACHE_CPU, 2, shape);
  return rows;
}

static kvcache_cache* make_cache(void) {
  static const char json[] = "{\"n_layer\": 1, \"n_head\": 1, \"n_embd\": 16}";
  GUARDED(kvcache_model_options, options);
  GUARDED(kvcache_budget, budget);
  GUARDED(kvcache_capacity, capacity);
  GUARDED(kvcache_allocator_options, allocator);
  GUARDED(kvcache_cache_group, group);
  GUARDED(kvcache_cache_config, config);
  kvcache_model* model = NULL;
  kvcache_cache* cache = NULL;
  options->format = "fp8_static";
  budget->memory = 1 << 16;
  OK(kvcache_model_from_config(json, 0, options, &model));
  OK(kvcache_model_fit(model, budget, capacity));
  group->keys = capacity->groups[0]->keys;
  group->num_pages = capacity->groups[0]->num_pages;
  config->groups = (const kvcache_cache_group* const*)&group;
  config->group_count = 1;
  config->device = KVCACHE_CPU;
  config->allocator = allocator;
  OK(kvcache_cache_create(config, &cache));
  kvcache_model_destroy(model);
  return cache;
}

int main(void) {
  static float keys[kTokens * kDim] = {900,
                                       2}; /* The first one clips, which 0.1.0 did not count. */
  static float decoded[kTokens * kDim];
  static const int32_t tokens[kTokens];
  kvcache_cache* cache = make_cache();
  kvcache_page_allocator* allocator = kvcache_cache_allocator(cache);

  GUARDED(kvcache_prompt, prompt);
  GUARDED(kvcache_batch, batch);
  GUARDED(kvcache_tensor_view, slots);
  GUARDED(kvcache_tensor_view, pages);
  GUARDED(kvcache_layout_spec, spec);
  const kvcache_page_layout* layout = NULL;
  kvcache_growth growth = {.tokens = kTokens};
  uint64_t step = 0;
  prompt->tokens = tokens;
  prompt->token_count = kTokens;
  batch->slots = slots;
  OK(kvcache_add_sequence(allocator, prompt, &growth.sequence));
  OK(kvcache_cache_reserve(cache, &growth, 1, NULL, KVCACHE_LOADS_BEFORE_STEP, &step));
  OK(kvcache_cache_batch(cache, 0, batch));
  OK(kvcache_cache_layer_at(cache, 0, 0, KVCACHE_PART_KEYS, &layout, pages));
  OK(kvcache_page_layout_spec(layout, spec));
  EXPECT(spec->dim == kDim);

  GUARDED(kvcache_launch, launch);
  GUARDED(kvcache_encode_options, encoding);
  GUARDED(kvcache_decode_options, decoding);
  GUARDED(kvcache_selection, selection);
  GUARDED(kvcache_fault_counts, counts);
  GUARDED(kvcache_match, match);
  GUARDED(kvcache_transfers, transfers);
  launch->faults = kvcache_cache_faults(cache);
  encoding->scale = decoding->scale = 1;
  selection->slots = slots;
  counts->duplicate_slots = -1;
  OK(kvcache_store(layout, pages, slots, rows_in(keys), launch, encoding));
  OK(kvcache_dequantize(layout, pages, selection, rows_in(decoded), launch, decoding));
  OK(kvcache_commit(allocator, step, NULL, 0));
  OK(kvcache_fault_record_read(launch->faults, NULL, counts));
  OK(kvcache_fault_record_check(launch->faults, NULL));
  OK(kvcache_lookup(allocator, prompt, match));
  OK(kvcache_latest_transfers(allocator, 0, transfers));
  EXPECT(decoded[0] == 448 && decoded[1] == 2 && match->tokens == 64);
  EXPECT(counts->size == sizeof *counts && counts->duplicate_slots == 0);

  /* A size that no release has had is still refused. */
  launch->size -= 8;
  EXPECT(kvcache_clear_pages(layout, pages, slots, launch) == KVCACHE_INVALID_ARGUMENT);
  kvcache_cache_destroy(cache);
  return 0;
}
