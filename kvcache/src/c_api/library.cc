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

int32_t kvcache_default_device() {
  int32_t device = KVCACHE_CPU;
  Guard([&] { device = DefaultDevice().cuda_index; });
  return device;
}

kvcache_status kvcache_check_device(int32_t device) {
  return Guard([&] { Check(CheckDevice(DeviceFrom(device))); });
}

const char* kvcache_format_name(int32_t index) {
  return index >= 0 && index < std::ssize(kFormats) ? Terminated(kFormats[index].name) : nullptr;
}
