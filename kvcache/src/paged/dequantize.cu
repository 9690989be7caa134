#include "paged/locators.h"
#include "rows/decode_kernel.cuh"

namespace kvcache::internal {

template int LaunchDecode(const DecodeJob<SelectionLocator>& job, Stream stream);

}  // namespace kvcache::internal
