#ifndef KVCACHE_C_TENSOR_H_
#define KVCACHE_C_TENSOR_H_

/* A view of your memory, as in DLPack. */

#include "kvcache/c/base.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

enum {
  KVCACHE_UINT8 = 0,
  KVCACHE_INT32 = 1,
  KVCACHE_INT64 = 2,
  KVCACHE_BF16 = 3,
  KVCACHE_FP16 = 4,
  KVCACHE_FP32 = 5,
  KVCACHE_E4M3 = 6,
  KVCACHE_E8M0 = 7
};
enum { KVCACHE_CPU = -1 }; /* Any other device is a CUDA index, so a zeroed one is GPU 0. */
enum { KVCACHE_MAX_RANK = 8 };

typedef struct {
  size_t size;
  void* data;
  int32_t dtype;
  int32_t device;
  int32_t rank;
  int64_t shape[KVCACHE_MAX_RANK];
  int64_t strides[KVCACHE_MAX_RANK]; /* In elements. */
} kvcache_tensor_view;

/* A row-major view. */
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
