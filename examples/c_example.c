/* One sequence through an FP8 cache on the CPU. For a GPU, give its index and device pointers. */

#include <kvcache/c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { kTokens = 100, kDim = 128 };

static void check(kvcache_status status) {
  if (status == KVCACHE_OK) return;
  fprintf(stderr, "%s\n", kvcache_last_error());
  exit(1);
}

int main(void) {
  static float keys[kTokens][kDim];
  static float decoded[kTokens][kDim];
  for (int i = 0; i < kTokens * kDim; ++i) keys[i / kDim][i % kDim] = (float)(i % 17 - 8);
  const int64_t shape[] = {kTokens, kDim};
  const kvcache_tensor_view rows =
      kvcache_tensor_view_of(keys, KVCACHE_FP32, KVCACHE_CPU, 2, shape);
  const kvcache_tensor_view out =
      kvcache_tensor_view_of(decoded, KVCACHE_FP32, KVCACHE_CPU, 2, shape);

  const kvcache_layout_spec spec = {.size = sizeof spec, .format = "fp8", .dim = kDim};
  kvcache_page_layout* layout = NULL;
  check(kvcache_page_layout_create(&spec, &layout));
  const kvcache_cache_group group = {.size = sizeof group, .keys = layout, .num_pages = 16};
  const kvcache_cache_group* groups[] = {&group};
  const kvcache_cache_config config = {
      .size = sizeof config, .groups = groups, .group_count = 1, .device = KVCACHE_CPU};
  kvcache_cache* cache = NULL;
  check(kvcache_cache_create(&config, &cache));

  kvcache_page_allocator* allocator = kvcache_cache_allocator(cache);
  kvcache_growth growth = {.tokens = kTokens};
  uint64_t step = 0;
  kvcache_tensor_view slots = {.size = sizeof slots};
  kvcache_tensor_view pages = {.size = sizeof pages};
  const kvcache_batch batch = {.size = sizeof batch, .slots = &slots};
  check(kvcache_add_sequence(allocator, NULL, &growth.sequence));
  check(kvcache_cache_reserve(cache, &growth, 1, NULL, KVCACHE_LOADS_BEFORE_STEP, &step));
  check(kvcache_cache_batch(cache, 0, &batch));
  check(kvcache_cache_layer_at(cache, 0, 0, KVCACHE_PART_KEYS, NULL, &pages));

  const kvcache_selection selection = {.size = sizeof selection, .slots = &slots};
  kvcache_error_metrics error = {.size = sizeof error};
  check(kvcache_store(layout, &pages, &slots, &rows, NULL, NULL));
  check(kvcache_dequantize(layout, &pages, &selection, &out, NULL, NULL));
  check(kvcache_commit(allocator, step, NULL, 0));
  check(kvcache_measure_error(&rows, &out, NULL, &error));
  printf("%lld bytes a page, cosine %.3f\n", (long long)kvcache_page_layout_page_bytes(layout),
         error.cosine);

  kvcache_cache_destroy(cache);
  kvcache_page_layout_destroy(layout);
  return 0;
}
