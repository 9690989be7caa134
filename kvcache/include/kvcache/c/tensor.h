#ifndef KVCACHE_C_TENSOR_H_
#define KVCACHE_C_TENSOR_H_

/**
 * @file
 * Tensor views, through which every call takes your memory, and their dtypes and devices.
 */

#include "kvcache/c/base.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/** The dtypes of a tensor's elements. */
enum {
  KVCACHE_UINT8 = 0, /**< Unsigned bytes, as for pages and packed four-bit codes. */
  KVCACHE_INT32 = 1, /**< Signed 32-bit integers. */
  KVCACHE_INT64 = 2, /**< Signed 64-bit integers. */
  KVCACHE_BF16 = 3,  /**< bfloat16. */
  KVCACHE_FP16 = 4,  /**< IEEE half precision. */
  KVCACHE_FP32 = 5,  /**< IEEE single precision. */
  KVCACHE_E4M3 = 6,  /**< FP8 with 4 exponent and 3 mantissa bits, up to 448. */
  KVCACHE_E8M0 = 7   /**< A power of two in one byte: its exponent plus 127. */
};

/** The one device number that is not a CUDA device index. */
enum {
  /** Host memory and the CPU back end. A `device` field that is left at 0 means GPU 0. */
  KVCACHE_CPU = -1
};

/** The limit on a tensor's rank. */
enum {
  KVCACHE_MAX_RANK = 8 /**< The most axes that a `kvcache_tensor_view` can have. */
};

/**
 * A strided view of memory, as in DLPack. It owns nothing: keep the memory alive until the stream
 * has run every operation that was given the view. `kvcache_tensor_view_of` makes a contiguous one.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The first element, aligned to the dtype. It may be null if the tensor has no elements. */
  void* data;
  /** The type of the elements, such as `KVCACHE_BF16`. */
  int32_t dtype;
  /** Where the memory is: `KVCACHE_CPU` or a CUDA device index. 0 is GPU 0, and not the CPU. */
  int32_t device;
  /** The number of axes, from 0 to `KVCACHE_MAX_RANK`. */
  int32_t rank;
  /** The size of each of the first `rank` axes. */
  int64_t shape[KVCACHE_MAX_RANK];
  /** The step along each of the first `rank` axes, in elements and not in bytes. */
  int64_t strides[KVCACHE_MAX_RANK];
} kvcache_tensor_view;

/**
 * Returns a contiguous, row-major view of `data`, with `size` set. `shape` has `rank` sizes, which
 * are copied. `device` is `KVCACHE_CPU` or a CUDA device index. Nothing is checked here: the call
 * that takes the view refuses a bad one.
 */
static inline kvcache_tensor_view kvcache_tensor_view_of(void* data, int32_t dtype, int32_t device,
                                                         int32_t rank, const int64_t* shape) {
  kvcache_tensor_view tensor = {sizeof(kvcache_tensor_view), data, dtype, device, rank, {0}, {0}};
  int64_t stride = 1;
  for (int32_t axis = rank <= KVCACHE_MAX_RANK ? rank : 0; axis-- > 0; stride *= shape[axis]) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
  }
  return tensor;
}

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_TENSOR_H_ */
