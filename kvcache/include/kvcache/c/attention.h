#ifndef KVCACHE_C_ATTENTION_H_
#define KVCACHE_C_ATTENTION_H_

/**
 * @file
 * Attention that reads your own quantized pages in place, and the merging of partial results. For
 * the pages of a cache, see `kvcache_cache_attend`.
 */

#include "kvcache/c/layout.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/** The keys or the values of a `kvcache_attention_source`. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The layout of `pages`. Its `dim` is a multiple of 16, up to 1,024. */
  const kvcache_page_layout* layout;
  /** The stored rows: uint8 of `[num_pages, page_bytes]`. */
  const kvcache_tensor_view* pages;
  /**
   * The static scale, rotation and channel tables that the rows were stored with. Null for none.
   */
  const kvcache_decode_options* options;
} kvcache_attention_pages;

/**
 * Keys and values to attend to, and which of their rows each query sees.
 *
 * A sequence's queries are its newest tokens, which must already be stored. So of `n` queries, in a
 * sequence of `length` tokens, query `j` is at position `p = length - n + j`. By default it sees
 * the rows up to and including `p`.
 *
 * The `only_` and `skip_` fields split one sequence between two sources, such as a quantized one
 * and an exact copy of its first and latest rows. A source takes one of the two pairs. A source
 * with `not_causal`, `slots` or a `ratio` above 1 takes neither pair, no `window` and no
 * `keep_first`.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The pages of keys. */
  const kvcache_attention_pages* keys;
  /**
   * The pages of values, with the keys' heads, rows a page and number of pages. Their format and
   * width may differ. Null if the keys are also the values, as in multi-head latent attention
   * (MLA).
   */
  const kvcache_attention_pages* values;
  /**
   * int32 or int64 of `[sequences, pages]`. The rows of a negative page id take no part. With
   * `slots` it is not read, and may be null.
   */
  const kvcache_tensor_view* page_table;
  /**
   * int32 or int64 of `[sequences]`: each sequence's tokens, its queries included. With `slots` it
   * is not read, and may be null.
   */
  const kvcache_tensor_view* lengths;
  /** A sliding window: the query at `p` sees the rows in `(p - window, p]`. 0 for none. */
  int64_t window;
  /** Flag: every query sees all of its sequence's rows, as for a shared prefix. */
  int64_t not_causal;
  /** Attention sinks: this many first rows are seen even behind the window. */
  int64_t keep_first;
  /**
   * If this or `only_recent` is not 0, a query sees only the rows that the two name. This names the
   * first `only_first` rows. It is at most `keep_first`, unless that is 0.
   */
  int64_t only_first;
  /**
   * With `only_first`, names the only rows seen: for the query at `p`, those in
   * `(p - only_recent, p]`.
   */
  int64_t only_recent;
  /** Hides this many first rows from every query. */
  int64_t skip_first;
  /** Hides the rows in `(p - skip_recent, p]` from the query at `p`. */
  int64_t skip_recent;
  /**
   * With null `values`: how many of a key's first channels are its value, such as 512 in MLA. It is
   * a multiple of 16, and of the keys' rotation size. 0 for all.
   */
  int64_t value_dim;
  /**
   * The tokens that each row stands for, if the rows are a compressor's entries. `lengths` still
   * counts tokens, and the query at `p` sees the `(p + 1) / ratio` complete entries. 0 for 1.
   */
  int64_t ratio;
  /**
   * For sparse attention, int32 or int64 of `[tokens, k]`: each query sees just these slots, such
   * as its top k. A negative slot is padding. Null to use the page table.
   */
  const kvcache_tensor_view* slots;
} kvcache_attention_source;

/** The options of an attention call. Its tensors are on the query's device. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * int32 or int64 of `[sequences + 1]`, never falling: sequence `i` has the queries from
   * `offsets[i]` up to `offsets[i + 1]`, and any other query is padding. With null, the sequences
   * share the queries equally. A call on a cache needs null, and takes the batch's.
   */
  const kvcache_tensor_view* offsets;
  /** Multiplies the scores. 0 for `1 / sqrt(dim)`, with the keys' `dim`. */
  double softmax_scale;
  /** Turns each scaled score `s` into `softcap * tanh(s / softcap)`. 0 for none. */
  double softcap;
  /**
   * Contiguous floats of `[query_heads]`: one more score in each softmax, whose value is zero. Null
   * for none.
   */
  const kvcache_tensor_view* sink_logits;
  /**
   * int64 of `[tokens]`, for a tree of drafts in which parents come first. A query sees its
   * sequence's new token `i` only if its mask has bit `i`, and a window counts only the rows that
   * the query sees. It applies to causal sources, and to sequences of at most 64 queries. Null for
   * none.
   */
  const kvcache_tensor_view* tree_mask;
  /**
   * An output, or null: float32 of `[tokens, query_heads]`, which gets the log-sum-exp (the natural
   * log of each softmax's denominator), sink included. It is -infinity for padding, and for a query
   * with neither a row nor a sink.
   */
  const kvcache_tensor_view* lse;
  /**
   * Scratch memory: contiguous uint8 of at least `kvcache_attention_workspace_bytes`, aligned to 16
   * bytes, with any contents. Calls that share one must be ordered, as on one stream. It may be
   * null on the CPU, and for a call on a cache, which has its own.
   */
  const kvcache_tensor_view* workspace;
  /** The most thread blocks, or CPU threads, that share the batch's work. 0 fills the device. */
  int64_t max_splits;
} kvcache_attention_options;

/** Attention over a part of the rows, from `kvcache_attend` or from another kernel. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** bf16, fp16 or fp32 of `[tokens, query_heads, dim]`. `dim` is a multiple of 16, up to 1,024. */
  const kvcache_tensor_view* out;
  /**
   * The log-sum-exp: float32 of `[tokens, query_heads]`. Where it is -infinity, `out` is not read.
   */
  const kvcache_tensor_view* lse;
} kvcache_partial_attention;

/**
 * Sets `bytes` to the size of a workspace that serves any attention call with `sources` sources,
 * from 1 to 4, whatever its shapes. `device` is a CUDA device index, or `KVCACHE_CPU`, which needs
 * 0 bytes.
 */
kvcache_status kvcache_attention_workspace_bytes(int32_t device, int32_t sources, int64_t* bytes);

/**
 * Computes attention as one softmax over the rows of 1 to 4 `sources`, which it reads in place.
 *
 * `query` is `[tokens, query_heads, key width]` and `out` is `[tokens, query_heads, value width]`,
 * each bf16, fp16 or fp32. Query head `h` reads KV head `h / (query_heads / heads)`, and there are
 * at most 1,024 query heads. A query that sees no row gives zeros. `launch` may be null. `options`
 * may be null only on the CPU, since a GPU needs its `workspace`.
 *
 * Lengths and offsets are read on the device, so one captured graph serves every step. Equal calls
 * give equal bits. A slot, page id, length or offset past the end gives `KVCACHE_OUT_OF_RANGE` on
 * the CPU, and a GPU leaves those rows out and counts a fault.
 */
kvcache_status kvcache_attend(const kvcache_attention_source* const* sources, size_t source_count,
                              const kvcache_tensor_view* query, const kvcache_tensor_view* out,
                              const kvcache_launch* launch,
                              const kvcache_attention_options* options);

/**
 * Combines 1 to 8 partial results into attention over all their rows, weighting each by its
 * log-sum-exp. Give sink logits to only one of the parts.
 *
 * `out` is bf16, fp16 or fp32, in the shape of the parts' own. `lse` is null, or float32 of
 * `[tokens, query_heads]` that gets the combined log-sum-exp. `launch` may be null.
 */
kvcache_status kvcache_merge_attention(const kvcache_partial_attention* const* parts,
                                       size_t part_count, const kvcache_tensor_view* out,
                                       const kvcache_launch* launch,
                                       const kvcache_tensor_view* lse);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_ATTENTION_H_ */
