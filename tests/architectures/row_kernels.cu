// Row kernels that between them have every path of the codecs that depends on the architecture: the
// conversions to and from E4M3 and E2M1, the rotations on tensor cores, and PDL.

#include "paged/locators.h"
#include "rows/instances.cuh"

namespace kvcache::internal {

KVCACHE_ROW_KERNELS(kFp8, SlotLocator, SelectionLocator);
KVCACHE_ROW_KERNELS(kNvfp4Static, SlotLocator, SelectionLocator);

}  // namespace kvcache::internal
