#ifndef KVCACHE_C_COMPRESS_H_
#define KVCACHE_C_COMPRESS_H_

/* DeepSeek-V4's compressor. */

#include "kvcache/c/dense.h"
#include "kvcache/c/layout.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct {
  size_t size;
  int32_t ratio;
  int32_t overlap;
  const kvcache_tensor_view* bias;
} kvcache_compressor;

typedef struct {
  size_t size;
  const kvcache_page_layout* layout;
  const kvcache_tensor_view* pages;
  const kvcache_tensor_view* page_table;
} kvcache_paged_rows;

typedef struct {
  size_t size;
  const kvcache_tensor_view* offsets;
  const kvcache_tensor_view* starts;
  const kvcache_tensor_view* unsettled;
} kvcache_compress_batch;

/* For unquantized entries, give `out` the format "fp32" or "bf16", and the entries as its codes. */
kvcache_status kvcache_compress(const kvcache_tensor_view* kv, const kvcache_tensor_view* gate,
                                const kvcache_compressor* compressor, const kvcache_quantized* out,
                                const kvcache_launch* launch,
                                const kvcache_encode_options* options);
kvcache_status kvcache_compress_store(
    const kvcache_paged_rows* entries, const kvcache_paged_rows* state,
    const kvcache_tensor_view* kv, const kvcache_tensor_view* gate,
    const kvcache_compressor* compressor, const kvcache_compress_batch* batch,
    const kvcache_launch* launch, const kvcache_encode_options* options);
kvcache_status kvcache_state_layout_create(const kvcache_compressor* compressor, int64_t dim,
                                           int32_t dtype, int64_t rows_per_page,
                                           kvcache_page_layout** layout);
kvcache_status kvcache_first_state_position(const kvcache_compressor* compressor, int64_t length,
                                            int64_t* position);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_COMPRESS_H_ */
