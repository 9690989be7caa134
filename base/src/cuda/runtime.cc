#include "cuda/runtime.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "errors.h"

namespace kvcache::cuda {
namespace {

// The runtime has no word for contexts, and linking the driver would keep the library from loading
// without one.
struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  decltype(&cuCtxGetCurrent) get_context = Find<decltype(get_context)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set_context = Find<decltype(set_context)>("cuCtxSetCurrent");

  template <class Function>
  Function Find(const char* name) const {
    return library != nullptr ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
  }
};

const Driver& TheDriver() {
  static const Driver driver;
  return driver;
}

// While any thread captures a graph in the default mode, CUDA refuses to allocate, wait or free,
// and ends that capture. We cannot know of it, and touch nothing that the graph does.
template <class Call>
cudaError_t BesideCapture(const Call& call) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t result = call();
  cudaThreadExchangeStreamCaptureMode(&mode);
  return result;
}

constexpr int kLeastMajorCapability = 8;  // Ampere brought bf16 tensor cores and cp.async.

template <class... Parts>
absl::Status Unusable(const Parts&... parts) {
  return internal::Error(absl::StatusCode::kFailedPrecondition, parts...);
}

}  // namespace

absl::Status ToStatus(int error) {
  const auto code = static_cast<cudaError_t>(error);
  if (code == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Or a later, unrelated check would see it again.
  absl::StatusCode kind = absl::StatusCode::kInternal;
  if (code == cudaErrorMemoryAllocation) kind = absl::StatusCode::kUnavailable;
  if (code == cudaErrorNoDevice || code == cudaErrorInsufficientDriver ||
      code == cudaErrorInvalidDevice || code == cudaErrorNoKernelImageForDevice) {
    kind = absl::StatusCode::kFailedPrecondition;
  }
  const char* advice = code == cudaErrorNoKernelImageForDevice
                           ? ". kvcache needs sm_80 or later, and a build for that architecture"
                           : "";
  return internal::Error(kind, "CUDA: ", cudaGetErrorString(code), " (", cudaGetErrorName(code),
                         ")", advice);
}

int DeviceCount() {
  int count = 0;
  return ToStatus(cudaGetDeviceCount(&count)).ok() ? count : 0;
}

absl::Status CheckCard(int index) {
  const int count = DeviceCount();
  if (count == 0) {
    int driver = 0;  // Stays 0 with no driver. Any minor version serves its major one.
    cudaDriverGetVersion(&driver);
    if (driver == 0 || driver / 1000 >= CUDART_VERSION / 1000) return Unusable("no GPU found");
    return Unusable("the NVIDIA driver supports CUDA ", driver / 1000,
                    ", and this build of kvcache needs CUDA ", CUDART_VERSION / 1000);
  }
  if (index >= count) return Unusable("cuda:", index, " not found: the last is cuda:", count - 1);
  int major = 0;
  int minor = 0;
  KVCACHE_RETURN_IF_ERROR(
      ToStatus(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index)));
  KVCACHE_RETURN_IF_ERROR(
      ToStatus(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index)));
  if (major >= kLeastMajorCapability) return absl::OkStatus();
  return Unusable("cuda:", index, " is sm_", major, minor, ", and kvcache needs sm_",
                  kLeastMajorCapability, "0 or later");
}

absl::StatusOr<std::string> ProductName(int index) {
  cudaDeviceProp properties{};
  KVCACHE_RETURN_IF_ERROR(ToStatus(cudaGetDeviceProperties(&properties, index)));
  return properties.name;
}

absl::StatusOr<Entered> Enter(int index) {
  int current = 0;
  KVCACHE_RETURN_IF_ERROR(ToStatus(cudaGetDevice(&current)));
  const Driver& driver = TheDriver();
  Entered entered;
  if (driver.get_context == nullptr || driver.set_context == nullptr ||
      driver.get_context(&entered.context) != CUDA_SUCCESS) {
    return internal::Error(absl::StatusCode::kInternal,
                           "CUDA: the driver did not give the thread's context");
  }
  entered.switched = current != index || entered.context == nullptr;
  if (entered.switched) KVCACHE_RETURN_IF_ERROR(ToStatus(cudaSetDevice(index)));
  return entered;
}

absl::Status Leave(const Entered& entered) {
  if (TheDriver().set_context(entered.context) == CUDA_SUCCESS) return absl::OkStatus();
  return internal::Error(absl::StatusCode::kInternal,
                         "CUDA: the driver did not restore the thread's context");
}

uint32_t ResidentThreads() {
  int device = 0;
  int multiprocessors = 1;
  int threads = 2048;
  if (cudaGetDevice(&device) == cudaSuccess) {
    cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
    cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, device);
  }
  return multiprocessors * threads;
}

Card CurrentCard() {
  int device = 0;
  int multiprocessors = 1;
  int shared_bytes = 48 << 10;
  if (cudaGetDevice(&device) == cudaSuccess) {
    cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
    cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  }
  return {static_cast<uint32_t>(multiprocessors), static_cast<uint32_t>(shared_bytes)};
}

absl::StatusOr<void*> Allocate(size_t bytes, bool pinned) {
  void* memory = nullptr;
  KVCACHE_RETURN_IF_ERROR(ToStatus(BesideCapture(
      [&] { return pinned ? cudaMallocHost(&memory, bytes) : cudaMalloc(&memory, bytes); })));
  return memory;
}

absl::Status Free(void* memory, bool pinned) {
  return ToStatus(BesideCapture([&] { return pinned ? cudaFreeHost(memory) : cudaFree(memory); }));
}

absl::Status Copy(void* to, const void* from, size_t bytes, Stream stream) {
  return ToStatus(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
}

#if CUDART_VERSION >= 13000
bool CanCopyMany(Stream stream) {
  return stream != nullptr && stream != cudaStreamLegacy && !IsCapturing(stream).value_or(true);
}

absl::Status CopyMany(void* const* to, const void* const* from, const size_t* bytes, size_t count,
                      Stream stream) {
  cudaMemcpyAttributes attributes{.srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                                  .flags = cudaMemcpyFlagPreferOverlapWithCompute};
  size_t first = 0;
  return ToStatus(cudaMemcpyBatchAsync(to, from, bytes, count, &attributes, &first, 1, stream));
}
#else
bool CanCopyMany(Stream) { return false; }
absl::Status CopyMany(void* const*, const void* const*, const size_t*, size_t, Stream) {
  return ToStatus(cudaErrorNotSupported);
}
#endif

absl::Status Fill(void* memory, int byte, size_t bytes, Stream stream) {
  return ToStatus(cudaMemsetAsync(memory, byte, bytes, stream));
}

absl::Status Synchronize(Stream stream) {
  return ToStatus(BesideCapture([&] { return cudaStreamSynchronize(stream); }));
}

absl::StatusOr<bool> IsCapturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  KVCACHE_RETURN_IF_ERROR(ToStatus(cudaStreamIsCapturing(stream, &status)));
  return status != cudaStreamCaptureStatusNone;
}

absl::StatusOr<Event> CreateEvent() {
  Event event = nullptr;
  KVCACHE_RETURN_IF_ERROR(ToStatus(cudaEventCreateWithFlags(&event, cudaEventDisableTiming)));
  return event;
}

absl::Status DestroyEvent(Event event) { return ToStatus(cudaEventDestroy(event)); }
absl::Status Record(Event event, Stream stream) { return ToStatus(cudaEventRecord(event, stream)); }
absl::Status Wait(Event event) {
  return ToStatus(BesideCapture([&] { return cudaEventSynchronize(event); }));
}
absl::Status Wait(Event event, Stream stream) {
  return ToStatus(cudaStreamWaitEvent(stream, event));
}

absl::StatusOr<bool> IsDone(Event event) {
  const cudaError_t state = BesideCapture([&] { return cudaEventQuery(event); });
  if (state != cudaErrorNotReady) KVCACHE_RETURN_IF_ERROR(ToStatus(state));
  return state == cudaSuccess;
}

absl::StatusOr<Stream> CreateStream() {
  Stream stream = nullptr;
  KVCACHE_RETURN_IF_ERROR(ToStatus(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)));
  return stream;
}

absl::Status DestroyStream(Stream stream) { return ToStatus(cudaStreamDestroy(stream)); }

absl::StatusOr<bool> IsPinned(const void* memory) {
  cudaPointerAttributes attributes{};
  KVCACHE_RETURN_IF_ERROR(ToStatus(cudaPointerGetAttributes(&attributes, memory)));
  return attributes.type == cudaMemoryTypeHost && attributes.devicePointer == memory;
}

}  // namespace kvcache::cuda
