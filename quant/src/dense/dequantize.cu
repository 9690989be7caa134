#include "dense/locator.h"
#include "rows/decode_kernel.cuh"

namespace kvcache::internal {

template int LaunchDecode(const DecodeJob<IndexedLocator>& job, Stream stream);

}  // namespace kvcache::internal
