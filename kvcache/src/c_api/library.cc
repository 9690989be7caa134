// What the library says of itself.

#include "c_api/convert.h"

using namespace kvcache;
using namespace kvcache::c_api;

const char* kvcache_version() { return KVCACHE_VERSION; }

int32_t kvcache_cuda_device_count() {
  int32_t count = 0;
  Guard([&] { count = CudaDeviceCount(); });
  return count;
}

const char* kvcache_format_name(int32_t index) {
  return index >= 0 && index < std::ssize(kFormats) ? Terminated(kFormats[index].name) : nullptr;
}
