#ifndef KVCACHE_C_COMPRESS_H_
#define KVCACHE_C_COMPRESS_H_

/**
 * @file
 * DeepSeek-V4's compressor, which pools each run of tokens into one row, called an entry. It serves
 * compressed sparse attention (CSA) and heavily compressed attention (HCA).
 */

#include "kvcache/c/dense.h"
#include "kvcache/c/layout.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * How a compressor pools. Entry `i` is the sum of `kv` over the `ratio` tokens from position
 * `i * ratio`, weighted channel by channel with a softmax of the gate.
 *
 * The `width` of `kv` and the gate is an entry's `dim`, or twice that with `overlap`. `dim` is a
 * multiple of 16, up to 4,096.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The tokens in an entry, from 1 to 256: 4 for CSA, and 128 for HCA. It has no default. */
  int32_t ratio;
  /**
   * Flag, for CSA: the softmax covers the first half of the columns of the previous `ratio` tokens,
   * and the second half of the columns of the entry's own.
   */
  int32_t overlap;
  /**
   * Floats of `[ratio, width]`, whose row `position % ratio` is added to the gate. Its rows are
   * contiguous, and on a GPU aligned to 16 bytes. Null for none.
   */
  const kvcache_tensor_view* bias;
} kvcache_compressor;

/** Pages, with the page table that says which of them each sequence has. */
typedef struct {
  size_t size;                           /**< The `sizeof` of this struct. */
  const kvcache_page_layout* layout;     /**< The layout of `pages`. */
  const kvcache_tensor_view* pages;      /**< uint8 of `[num_pages, page_bytes]`. */
  const kvcache_tensor_view* page_table; /**< int32 or int64 of `[sequences, pages]`. */
} kvcache_paged_rows;

/**
 * A ragged batch of at most 4,096 sequences for `kvcache_compress_store`. The tensors are int32 or
 * int64 on the device. A cache's `kvcache_batch` has all three.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * `[sequences + 1]`: sequence `i` has the rows of `kv` from `offsets[i]` up to `offsets[i + 1]`.
   */
  const kvcache_tensor_view* offsets;
  /** `[sequences]`: the position of each sequence's first new token. */
  const kvcache_tensor_view* starts;
  /**
   * `[sequences]`, or null for none: how many of each sequence's last tokens may be rolled back,
   * such as drafts. Enough state is kept to go on from any of them. To roll back, pass a smaller
   * start in the next call.
   */
  const kvcache_tensor_view* unsettled;
} kvcache_compress_batch;

/**
 * Compresses one sequence from its start, in one kernel. Tokens after the last whole entry are left
 * out.
 *
 * `kv` and `gate` are `[tokens, width]` of one float dtype, with any row stride. On a GPU their
 * rows are aligned to 16 bytes. `out` stands for a tensor of `[tokens / ratio, dim]`. For
 * unquantized entries, give `out` the format "fp32" or "bf16", and your tensor as its codes.
 *
 * Entry `i` goes through the RMSNorm, RoPE (at position `i * ratio`) and rotation of `options`, and
 * is then quantized. The options must have no positions, channel tables, clip mask or "halves"
 * pairing. `launch` and `options` may be null.
 */
kvcache_status kvcache_compress(const kvcache_tensor_view* kv, const kvcache_tensor_view* gate,
                                const kvcache_compressor* compressor, const kvcache_quantized* out,
                                const kvcache_launch* launch,
                                const kvcache_encode_options* options);

/**
 * Compresses a ragged batch in one kernel, and stores each entry that the batch completes: a
 * sequence's entry `i` goes to its row `i` in `entries`, whose layout has one head. `kv`, `gate`
 * and `options` are as for `kvcache_compress`. `launch` and `options` may be null.
 *
 * `state` keeps the raw rows that later calls need, by token position, in a layout from
 * `kvcache_state_layout_create`. Positions from `kvcache_first_state_position` on need pages there.
 * The bytes that are stored do not depend on how a sequence is cut into calls.
 *
 * A needed state row with no page, or an index past the end, gives `KVCACHE_OUT_OF_RANGE` on the
 * CPU. A GPU skips that entry and counts a fault.
 */
kvcache_status kvcache_compress_store(
    const kvcache_paged_rows* entries, const kvcache_paged_rows* state,
    const kvcache_tensor_view* kv, const kvcache_tensor_view* gate,
    const kvcache_compressor* compressor, const kvcache_compress_batch* batch,
    const kvcache_launch* launch, const kvcache_encode_options* options);

/**
 * Creates the layout of a compressor's state pages, which hold `kv` and the gate as two heads.
 * `dim` is an entry's width, `dtype` is the float dtype of the inputs, and a `rows_per_page` of 0
 * is 64. Free the layout with `kvcache_page_layout_destroy`.
 */
kvcache_status kvcache_state_layout_create(const kvcache_compressor* compressor, int64_t dim,
                                           int32_t dtype, int64_t rows_per_page,
                                           kvcache_page_layout** layout);

/**
 * Sets `position` to the first token whose raw row a compressor still needs, in a sequence of
 * `length` tokens. State pages wholly before it can be given back.
 */
kvcache_status kvcache_first_state_position(const kvcache_compressor* compressor, int64_t length,
                                            int64_t* position);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_COMPRESS_H_ */
