#ifndef KVCACHE_C_LAYOUT_H_
#define KVCACHE_C_LAYOUT_H_

/**
 * @file
 * Page layouts, which say where every byte of a page is for a given format and shape.
 */

#include "kvcache/c/options.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * The place of every byte in a page. A layout never changes, so any thread may use it.
 *
 * Calls take a layout's `pages` as uint8 of `[num_pages, page_bytes]`, with a pointer and a page
 * stride that are multiples of 16. If the format has only codes, calls on rows also take that plane
 * itself, such as `[num_pages, rows_per_page, heads, dim]` in NHD order. Its pointer and strides
 * are multiples of 16 bytes too, unless `dim` is no multiple of 16.
 */
typedef struct kvcache_page_layout kvcache_page_layout;

/** The format and shape from which `kvcache_page_layout_create` makes a layout. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** How values are quantized: a name from `kvcache_format_name`. Null for "fp8". */
  const char* format;
  /**
   * The values in a row, which is one head of one token: up to 2^20, and a multiple of the format's
   * block size if it has one. It may be 0 for a format that takes only one width.
   */
  int64_t dim;
  /** The KV heads of a token. 0 for 1. */
  int64_t heads;
  /** The tokens in a page. 0 for 64. */
  int64_t rows_per_page;
  /**
   * The order of each plane's axes: null or "NHD" for `[rows, heads, ...]`, and "HND" for
   * `[heads, rows, ...]`.
   */
  const char* head_order;
} kvcache_layout_spec;

/**
 * Creates a layout. Free it with `kvcache_page_layout_destroy`. Gives `KVCACHE_INVALID_ARGUMENT`
 * for an unknown format, a `dim` that the format does not take, or a page of over 1 GiB.
 */
kvcache_status kvcache_page_layout_create(const kvcache_layout_spec* spec,
                                          kvcache_page_layout** layout);

/**
 * Frees a layout, or does nothing for null. Caches, offload pools and enqueued kernels do not need
 * it to live on. Never pass a layout that a cache or a model gave out.
 */
void kvcache_page_layout_destroy(kvcache_page_layout* layout);

/** Fills `spec` with the layout's own, with every default written out. Its strings are static. */
kvcache_status kvcache_page_layout_spec(const kvcache_page_layout* layout,
                                        kvcache_layout_spec* spec);

/** Returns the bytes of one page, padding included, or 0 for a null layout. */
int64_t kvcache_page_layout_page_bytes(const kvcache_page_layout* layout);

/**
 * Returns the bytes of one token's rows over all heads, without the padding at the end of a page.
 * Returns 0 for a null layout.
 */
int64_t kvcache_page_layout_bytes_per_token(const kvcache_page_layout* layout);

/**
 * Returns a hash that is equal for equal layouts, on every machine and in every release. Returns 0
 * for a null layout.
 */
uint64_t kvcache_page_layout_fingerprint(const kvcache_page_layout* layout);

/**
 * Sets `offset` to where one row's part of a plane starts, in bytes from the start of contiguous
 * pages. `plane` is such as `KVCACHE_PLANE_CODES`. Gives `KVCACHE_INVALID_ARGUMENT` if the format
 * lacks that plane, or if `slot` or `head` is out of bounds.
 */
kvcache_status kvcache_page_layout_offset_of(const kvcache_page_layout* layout, int64_t slot,
                                             int64_t head, int32_t plane, int64_t* offset);

/**
 * Fills `view` with a typed view of one plane of all of `pages`, with no copy. `pages` is uint8 of
 * `[num_pages, page_bytes]`. The view is `[num_pages, rows_per_page, heads, width]`, with the
 * middle axes swapped in HND order, and with no last axis for row scales. Gives
 * `KVCACHE_INVALID_ARGUMENT` if the format lacks the plane.
 */
kvcache_status kvcache_page_layout_plane_of(const kvcache_page_layout* layout,
                                            const kvcache_tensor_view* pages, int32_t plane,
                                            kvcache_tensor_view* view);

/**
 * Writes the layout to `text` as JSON that ends in a NUL: its spec, sizes and fingerprint, and each
 * plane's dtype, offset, shape and strides. Gives `KVCACHE_INVALID_ARGUMENT` if `capacity` bytes
 * are too few.
 *
 * Either way it sets `needed`, unless that is null, to the capacity that is enough. To ask only for
 * that, pass a null `text` and a `capacity` of 0.
 */
kvcache_status kvcache_page_layout_to_json(const kvcache_page_layout* layout, char* text,
                                           size_t capacity, size_t* needed);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_LAYOUT_H_ */
