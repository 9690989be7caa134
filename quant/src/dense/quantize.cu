#include "dense/locator.h"
#include "rows/encode_kernel.cuh"

namespace kvcache::internal {

template int LaunchEncode(const EncodeJob<DenseLocator>* jobs, int count, Stream stream);

}  // namespace kvcache::internal
