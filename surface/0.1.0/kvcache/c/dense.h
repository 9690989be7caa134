#ifndef KVCACHE_C_DENSE_H_
#define KVCACHE_C_DENSE_H_

/* Quantized tensors outside pages. */

#include "kvcache/c/options.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct {
  size_t size;
  const char* format;
  const kvcache_planes* planes;
  int32_t block_size;
  int32_t tiled;
} kvcache_quantized;

typedef struct {
  size_t size;
  double mse;
  double mae;
  double psnr;
  double relative_error;
  double cosine;
} kvcache_error_metrics;

/* The dtype and row-major shape of a plane of `rows` once quantized, with null data. A plane that
 * the format lacks has rank -1. */
kvcache_status kvcache_plane_shape_of(const kvcache_quantized* like,
                                      const kvcache_tensor_view* rows, int32_t plane,
                                      kvcache_tensor_view* shape);
kvcache_status kvcache_quantize(const kvcache_tensor_view* rows, const kvcache_quantized* out,
                                const kvcache_launch* launch,
                                const kvcache_encode_options* options);
/* Every row if `indices` is null. */
kvcache_status kvcache_dequantize_rows(const kvcache_quantized* quantized,
                                       const kvcache_tensor_view* indices,
                                       const kvcache_tensor_view* out, const kvcache_launch* launch,
                                       const kvcache_decode_options* options);
kvcache_status kvcache_tile_scales(const kvcache_tensor_view* linear,
                                   const kvcache_tensor_view* tiled, const kvcache_launch* launch);
kvcache_status kvcache_untile_scales(const kvcache_tensor_view* tiled,
                                     const kvcache_tensor_view* linear,
                                     const kvcache_launch* launch);
/* `alpha_tensor`, if given, is in place of `alpha`. */
kvcache_status kvcache_matmul(const kvcache_quantized* a, const kvcache_quantized* b,
                              const kvcache_tensor_view* out, double alpha,
                              const kvcache_tensor_view* alpha_tensor,
                              const kvcache_launch* launch);
kvcache_status kvcache_measure_error(const kvcache_tensor_view* reference,
                                     const kvcache_tensor_view* approximation, void* stream,
                                     kvcache_error_metrics* metrics);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_DENSE_H_ */
