#ifndef KVCACHE_C_LAYOUT_H_
#define KVCACHE_C_LAYOUT_H_

/* Where every byte of a page is. */

#include "kvcache/c/options.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct kvcache_page_layout kvcache_page_layout;

typedef struct {
  size_t size;
  const char* format; /* "fp8" by default. */
  int64_t dim;
  int64_t heads;          /* 0 for 1. */
  int64_t rows_per_page;  /* 0 for 64. */
  const char* head_order; /* "NHD" by default, or "HND". */
} kvcache_layout_spec;

kvcache_status kvcache_page_layout_create(const kvcache_layout_spec* spec,
                                          kvcache_page_layout** layout);
void kvcache_page_layout_destroy(kvcache_page_layout* layout);
/* With no default left in it. Its strings are never freed. */
kvcache_status kvcache_page_layout_spec(const kvcache_page_layout* layout,
                                        kvcache_layout_spec* spec);
/* These three give 0 for a null layout. */
int64_t kvcache_page_layout_page_bytes(const kvcache_page_layout* layout);
int64_t kvcache_page_layout_bytes_per_token(const kvcache_page_layout* layout);
uint64_t kvcache_page_layout_fingerprint(const kvcache_page_layout* layout);
kvcache_status kvcache_page_layout_offset_of(const kvcache_page_layout* layout, int64_t slot,
                                             int64_t head, int32_t plane, int64_t* offset);
kvcache_status kvcache_page_layout_plane_of(const kvcache_page_layout* layout,
                                            const kvcache_tensor_view* pages, int32_t plane,
                                            kvcache_tensor_view* view);
/* Writes a terminated string, or fails if `capacity` is too small. Either way it sets `needed`, if
 * given, to the capacity that is enough. */
kvcache_status kvcache_page_layout_to_json(const kvcache_page_layout* layout, char* text,
                                           size_t capacity, size_t* needed);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_LAYOUT_H_ */
