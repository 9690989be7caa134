/* Attention from NVFP4 pages, on the CPU. For a GPU, give its index and device pointers. */

#include <kvcache/c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { kTokens = 100, kHeads = 8, kDim = 128 };

static void check(kvcache_status status) {
  if (status == KVCACHE_OK) return;
  fprintf(stderr, "%s\n", kvcache_last_error());
  exit(1);
}

int main(void) {
  /* A cache of one layer, with 16 pages of keys and of values. */
  const kvcache_layout_spec spec = {
      .size = sizeof spec, .format = "nvfp4", .dim = kDim, .heads = kHeads};
  kvcache_page_layout* layout = NULL;
  check(kvcache_page_layout_create(&spec, &layout));
  const kvcache_cache_group group = {
      .size = sizeof group, .keys = layout, .values = layout, .num_pages = 16};
  const kvcache_cache_group* groups[] = {&group};
  const kvcache_cache_config config = {
      .size = sizeof config, .groups = groups, .group_count = 1, .device = KVCACHE_CPU};
  kvcache_cache* cache = NULL;
  check(kvcache_cache_create(&config, &cache));

  /* Reserve pages for a new sequence, and get the tensors that the kernels need. */
  kvcache_page_allocator* allocator = kvcache_cache_allocator(cache);
  kvcache_growth growth = {.tokens = kTokens};
  uint64_t step = 0;
  check(kvcache_add_sequence(allocator, NULL, &growth.sequence));
  check(kvcache_cache_reserve(cache, &growth, 1, NULL, KVCACHE_LOADS_BEFORE_STEP, &step));
  kvcache_tensor_view slots = {.size = sizeof slots};
  kvcache_tensor_view page_table = {.size = sizeof page_table};
  kvcache_tensor_view lengths = {.size = sizeof lengths};
  kvcache_tensor_view offsets = {.size = sizeof offsets};
  const kvcache_batch batch = {.size = sizeof batch,
                               .slots = &slots,
                               .page_table = &page_table,
                               .lengths = &lengths,
                               .offsets = &offsets};
  check(kvcache_cache_batch(cache, 0, &batch));

  /* Store keys and values, and attend. All of them are ones, and so are the queries. */
  static float ones[kTokens * kHeads * kDim];
  static float result[kTokens * kHeads * kDim];
  for (int i = 0; i < kTokens * kHeads * kDim; ++i) ones[i] = 1;
  const int64_t shape[] = {kTokens, kHeads, kDim};
  const kvcache_tensor_view rows =
      kvcache_tensor_view_of(ones, KVCACHE_FP32, KVCACHE_CPU, 3, shape);
  const kvcache_tensor_view out =
      kvcache_tensor_view_of(result, KVCACHE_FP32, KVCACHE_CPU, 3, shape);
  check(kvcache_cache_store_kv(cache, 0, 0, &slots, &rows, &rows, NULL, NULL, NULL));
  check(kvcache_cache_attend(cache, 0, 0, &batch, &rows, &out, NULL, NULL, 0));
  check(kvcache_commit(allocator, step, NULL, 0));
  printf("The last output is %.3f\n", (double)result[kTokens * kHeads * kDim - 1]);

  kvcache_cache_destroy(cache);
  kvcache_page_layout_destroy(layout);
  return 0;
}
