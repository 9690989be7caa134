#ifndef KVCACHE_C_DENSE_H_
#define KVCACHE_C_DENSE_H_

/**
 * @file
 * Quantized tensors outside pages: quantizing, dequantizing, an NVFP4 matrix product, and error
 * metrics. A row is a tensor's last axis, and any axes may come before it.
 */

#include "kvcache/c/options.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * A quantized tensor, as views of planes that you allocate. `kvcache_plane_shape_of` gives each
 * plane's dtype and shape.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** A name from `kvcache_format_name`. Null for "fp8". */
  const char* format;
  /**
   * A tensor for each plane that the format has. It may be null only for `kvcache_plane_shape_of`.
   */
  const kvcache_planes* planes;
  /**
   * The values that share a scale: 16, 32, 64 or 128 for "mxfp4" and "kvfp4". 0 for the format's
   * own.
   */
  int32_t block_size;
  /**
   * Flag: the one-byte block scales are in Blackwell's GEMM layout, as from `kvcache_tile_scales`,
   * instead of row by row.
   */
  int32_t tiled;
} kvcache_quantized;

/** How far a tensor is from a reference, over all values, summed in float64. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The mean squared error. */
  double mse;
  /** The mean absolute error. */
  double mae;
  /**
   * The peak signal-to-noise ratio in dB, against the reference's largest magnitude. It is infinite
   * if there is no error.
   */
  double psnr;
  /** The L2 norm of the difference over that of the reference. */
  double relative_error;
  /** The cosine similarity: 1 if both tensors are all zeros, and 0 if only one is. */
  double cosine;
} kvcache_error_metrics;

/**
 * Says what to allocate for one plane, such as `KVCACHE_PLANE_CODES`, to quantize `rows` as `like`
 * describes. It uses only the shape and device of `rows`, and not the planes of `like`.
 *
 * Fills `shape` with a row-major view whose `data` is null, for you to set. If the format lacks the
 * plane, the call succeeds and the view's `rank` is -1.
 */
kvcache_status kvcache_plane_shape_of(const kvcache_quantized* like,
                                      const kvcache_tensor_view* rows, int32_t plane,
                                      kvcache_tensor_view* shape);

/**
 * Quantizes `rows`, which is bf16, fp16 or fp32 of `[..., dim]`, into the planes of `out`. A scale
 * or a channel table for each head needs rows of `[tokens, heads, dim]`. `launch` and `options` may
 * be null.
 */
kvcache_status kvcache_quantize(const kvcache_tensor_view* rows, const kvcache_quantized* out,
                                const kvcache_launch* launch,
                                const kvcache_encode_options* options);

/**
 * Decodes `quantized` into `out`, which is bf16, fp16 or fp32. `launch` and `options` may be null.
 *
 * With null `indices` it decodes every row, and `out` has the shape that was quantized. Otherwise
 * `indices` is int32 or int64 of any shape, picks along the first axis, and takes that axis's place
 * in the shape of `out`. A negative index gives zeros. An index past the end gives
 * `KVCACHE_OUT_OF_RANGE` on the CPU, and a GPU gives zeros and counts a fault.
 */
kvcache_status kvcache_dequantize_rows(const kvcache_quantized* quantized,
                                       const kvcache_tensor_view* indices,
                                       const kvcache_tensor_view* out, const kvcache_launch* launch,
                                       const kvcache_decode_options* options);

/**
 * Rearranges one-byte block scales into Blackwell's GEMM layout: tiles of 128 x 4, padded with
 * zeros. `linear` is `[rows, columns]`. The output `tiled` is contiguous, with `rows` rounded up to
 * a multiple of 128 and `columns` to a multiple of 4. `launch` may be null.
 */
kvcache_status kvcache_tile_scales(const kvcache_tensor_view* linear,
                                   const kvcache_tensor_view* tiled, const kvcache_launch* launch);

/**
 * Undoes `kvcache_tile_scales`: copies one-byte block scales from the contiguous `tiled` to
 * `linear`, which is `[rows, columns]`. `launch` may be null.
 */
kvcache_status kvcache_untile_scales(const kvcache_tensor_view* tiled,
                                     const kvcache_tensor_view* linear,
                                     const kvcache_launch* launch);

/**
 * Computes `out = alpha * a @ b.T`, for `a` of `[m, k]` and `b` of `[n, k]`. Each is "nvfp4" or
 * "nvfp4_static", with linear or tiled block scales, and `k` is a multiple of 32. `out` is bf16,
 * fp16 or fp32 of `[m, n]`. Products are exact, and are summed in fp32.
 *
 * Row scales are applied, but static scales must be folded into `alpha`. Pass an `alpha` of 1 for
 * no scaling: 0 is not a default here. `alpha_tensor` is null, or one float32 on the operands'
 * device that replaces `alpha`. `launch` may be null.
 */
kvcache_status kvcache_matmul(const kvcache_quantized* a, const kvcache_quantized* b,
                              const kvcache_tensor_view* out, double alpha,
                              const kvcache_tensor_view* alpha_tensor,
                              const kvcache_launch* launch);

/**
 * Compares two contiguous float tensors of one shape, and fills `metrics`. It is for analysis, and
 * not for a hot path: it copies GPU tensors to the host on `stream`, and waits.
 */
kvcache_status kvcache_measure_error(const kvcache_tensor_view* reference,
                                     const kvcache_tensor_view* approximation, void* stream,
                                     kvcache_error_metrics* metrics);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_DENSE_H_ */
