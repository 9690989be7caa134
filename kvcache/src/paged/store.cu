#include "paged/locators.h"
#include "rows/encode_kernel.cuh"

namespace kvcache::internal {

template int LaunchEncode(const EncodeJob<SlotLocator>* jobs, int count, Stream stream);

}  // namespace kvcache::internal
