#ifndef KVCACHE_C_PAGED_H_
#define KVCACHE_C_PAGED_H_

/* Kernels on your pages. */

#include "kvcache/c/layout.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/* Give `slots` alone, or `page_table` with one of: `positions`, and `lengths` if you like;
 * `offsets`, and the total as `tokens`; `lengths`, and the padded length as `tokens`. */
typedef struct {
  size_t size;
  const kvcache_tensor_view* slots;
  const kvcache_tensor_view* page_table;
  const kvcache_tensor_view* positions;
  const kvcache_tensor_view* offsets;
  const kvcache_tensor_view* lengths;
  int64_t tokens;
} kvcache_selection;

typedef struct {
  size_t size;
  const kvcache_page_layout* layout;
  const kvcache_tensor_view* pages;
  const kvcache_tensor_view* rows;
  const kvcache_encode_options* options;
} kvcache_store_part;

typedef struct {
  size_t size;
  int64_t skip_padding;
} kvcache_gather_options;

kvcache_status kvcache_store(const kvcache_page_layout* layout, const kvcache_tensor_view* pages,
                             const kvcache_tensor_view* slots, const kvcache_tensor_view* rows,
                             const kvcache_launch* launch, const kvcache_encode_options* options);
kvcache_status kvcache_store_kv(const kvcache_store_part* keys, const kvcache_store_part* values,
                                const kvcache_tensor_view* slots, const kvcache_launch* launch);
kvcache_status kvcache_store_quantized(const kvcache_page_layout* layout,
                                       const kvcache_tensor_view* pages,
                                       const kvcache_tensor_view* slots,
                                       const kvcache_planes* planes, const kvcache_launch* launch);
kvcache_status kvcache_gather(const kvcache_page_layout* layout, const kvcache_tensor_view* pages,
                              const kvcache_selection* selection, const kvcache_planes* out,
                              const kvcache_launch* launch);
kvcache_status kvcache_gather_with_options(const kvcache_page_layout* layout,
                                           const kvcache_tensor_view* pages,
                                           const kvcache_selection* selection,
                                           const kvcache_planes* out, const kvcache_launch* launch,
                                           const kvcache_gather_options* options);
kvcache_status kvcache_dequantize(const kvcache_page_layout* layout,
                                  const kvcache_tensor_view* pages,
                                  const kvcache_selection* selection,
                                  const kvcache_tensor_view* out, const kvcache_launch* launch,
                                  const kvcache_decode_options* options);
kvcache_status kvcache_copy_pages(const kvcache_page_layout* layout, const kvcache_tensor_view* to,
                                  const kvcache_tensor_view* to_ids,
                                  const kvcache_tensor_view* from,
                                  const kvcache_tensor_view* from_ids,
                                  const kvcache_launch* launch);
kvcache_status kvcache_clear_pages(const kvcache_page_layout* layout,
                                   const kvcache_tensor_view* pages,
                                   const kvcache_tensor_view* page_ids,
                                   const kvcache_launch* launch);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_PAGED_H_ */
