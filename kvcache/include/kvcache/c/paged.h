#ifndef KVCACHE_C_PAGED_H_
#define KVCACHE_C_PAGED_H_

/**
 * @file
 * Kernels on pages that you own: storing, reading, copying and clearing. They need only a layout,
 * and no cache, allocator or workspace.
 */

#include "kvcache/c/layout.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * Which tokens a read takes. Fill it in one of four ways, and leave the other fields zero. The
 * tensors are int32 or int64, on the pages' device. Negative slots, positions and page ids are
 * padding, which reads as zeros.
 *
 * By slot: give `slots`. The output's token axes are its shape.
 *
 * By position, as for a top-k: give `page_table` and `positions`, and `lengths` if you like. The
 * token axes are the shape of `positions`.
 *
 * Packed, with whole sequences end to end: give `page_table`, `offsets` and `tokens`. The token
 * axis is `[tokens]`.
 *
 * Padded: give `page_table`, `lengths` and `tokens`. The token axes are `[sequences, tokens]`.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The slots to read, in any shape. Each is `page * rows_per_page + row`. */
  const kvcache_tensor_view* slots;
  /** `[sequences, pages]`: each sequence's page ids, in order. */
  const kvcache_tensor_view* page_table;
  /** `[sequences, ...]`: the positions to read in each sequence. */
  const kvcache_tensor_view* positions;
  /**
   * `[sequences + 1]`, never falling: sequence `i` fills the output from `offsets[i]` up to
   * `offsets[i + 1]`. A token that no sequence fills is padding.
   */
  const kvcache_tensor_view* offsets;
  /**
   * `[sequences]`. In a padded read, tokens past a length are padding. With `positions`, a position
   * past a length is a bad index.
   */
  const kvcache_tensor_view* lengths;
  /** The total tokens of a packed read, or the tokens of each sequence in a padded one. */
  int64_t tokens;
} kvcache_selection;

/** The keys or the values of a `kvcache_store_kv`. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The layout of `pages`. */
  const kvcache_page_layout* layout;
  /** The pages to write: uint8 of `[num_pages, page_bytes]`. */
  const kvcache_tensor_view* pages;
  /** Floats of `[tokens..., heads, dim]`, whose token axes are the shape of the slots. */
  const kvcache_tensor_view* rows;
  /** How to transform and quantize the rows. Null for the defaults. */
  const kvcache_encode_options* options;
} kvcache_store_part;

/** The options of `kvcache_gather_with_options`. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** Flag: leaves the output's rows for padding as they are, instead of zeroing them. */
  int64_t skip_padding;
} kvcache_gather_options;

/**
 * Quantizes `rows` and writes them to their `slots` in `pages`, in one kernel.
 *
 * `pages` is uint8 of `[num_pages, page_bytes]`. `slots` is int32 or int64 of any shape, and no two
 * slots may be equal. `rows` is bf16, fp16 or fp32, with the shape of `slots` and then
 * `[heads, dim]`. With one head, that axis may be left out. `launch` and `options` may be null.
 *
 * A negative slot is skipped. A slot past the end gives `KVCACHE_OUT_OF_RANGE` on the CPU, and a
 * GPU skips it and counts a fault.
 */
kvcache_status kvcache_store(const kvcache_page_layout* layout, const kvcache_tensor_view* pages,
                             const kvcache_tensor_view* slots, const kvcache_tensor_view* rows,
                             const kvcache_launch* launch, const kvcache_encode_options* options);

/**
 * Does a `kvcache_store` of `keys` and one of `values`, to the same `slots` of their own pages. It
 * is one kernel if the two have the same format and scale search. `launch` may be null.
 */
kvcache_status kvcache_store_kv(const kvcache_store_part* keys, const kvcache_store_part* values,
                                const kvcache_tensor_view* slots, const kvcache_launch* launch);

/**
 * Copies rows that are already quantized, such as those from `kvcache_gather` or
 * `kvcache_quantize`, to their `slots` in `pages`. Each plane has the shape of `slots` and then
 * `[heads, width]`, with no width for row scales. Slots follow the rules of `kvcache_store`.
 * `launch` may be null.
 */
kvcache_status kvcache_store_quantized(const kvcache_page_layout* layout,
                                       const kvcache_tensor_view* pages,
                                       const kvcache_tensor_view* slots,
                                       const kvcache_planes* planes, const kvcache_launch* launch);

/**
 * Copies the selected rows out of `pages` as they are stored, without decoding them. Each plane of
 * `out` has the selection's token axes and then `[heads, width]`, with no width for row scales.
 * `launch` may be null.
 *
 * Padding reads as zeros. An index past the end gives `KVCACHE_OUT_OF_RANGE` on the CPU, and a GPU
 * gives zeros and counts a fault.
 */
kvcache_status kvcache_gather(const kvcache_page_layout* layout, const kvcache_tensor_view* pages,
                              const kvcache_selection* selection, const kvcache_planes* out,
                              const kvcache_launch* launch);

/**
 * Does a `kvcache_gather` that can leave the rows for padding untouched. `launch` and `options` may
 * be null.
 */
kvcache_status kvcache_gather_with_options(const kvcache_page_layout* layout,
                                           const kvcache_tensor_view* pages,
                                           const kvcache_selection* selection,
                                           const kvcache_planes* out, const kvcache_launch* launch,
                                           const kvcache_gather_options* options);

/**
 * Decodes the selected rows of `pages` into `out`, in one kernel. `out` is bf16, fp16 or fp32, with
 * the selection's token axes and then `[heads, dim]`. With one head, that axis may be left out.
 * `options` has the static scale, rotation and channel tables of the store. `launch` and `options`
 * may be null.
 *
 * Padding reads as zeros. An index past the end gives `KVCACHE_OUT_OF_RANGE` on the CPU, and a GPU
 * gives zeros and counts a fault.
 */
kvcache_status kvcache_dequantize(const kvcache_page_layout* layout,
                                  const kvcache_tensor_view* pages,
                                  const kvcache_selection* selection,
                                  const kvcache_tensor_view* out, const kvcache_launch* launch,
                                  const kvcache_decode_options* options);

/**
 * Copies whole pages, as `to[to_ids[i]] = from[from_ids[i]]`, in one kernel.
 *
 * `to` and `from` are uint8 of `[num_pages, page_bytes]`, or of `[layers, num_pages, page_bytes]`
 * to copy in every layer. They may be one tensor, if no page is both read and written. If the ids
 * and one side are on a GPU, the other side may be pinned host memory. `launch` may be null.
 *
 * The ids are int32 or int64 of `[count]`. A pair with a negative id is skipped. An id past the end
 * gives `KVCACHE_OUT_OF_RANGE` on the CPU, and a GPU skips the pair and counts a fault.
 */
kvcache_status kvcache_copy_pages(const kvcache_page_layout* layout, const kvcache_tensor_view* to,
                                  const kvcache_tensor_view* to_ids,
                                  const kvcache_tensor_view* from,
                                  const kvcache_tensor_view* from_ids,
                                  const kvcache_launch* launch);

/**
 * Zeroes whole pages, which then decode to zeros in every format. `pages` is uint8 of
 * `[num_pages, page_bytes]`, or of `[layers, num_pages, page_bytes]` to clear in every layer.
 * `launch` may be null.
 *
 * `page_ids` is int32 or int64 of `[count]`. A negative id is skipped. An id past the end gives
 * `KVCACHE_OUT_OF_RANGE` on the CPU, and a GPU skips it and counts a fault.
 */
kvcache_status kvcache_clear_pages(const kvcache_page_layout* layout,
                                   const kvcache_tensor_view* pages,
                                   const kvcache_tensor_view* page_ids,
                                   const kvcache_launch* launch);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_PAGED_H_ */
