#include "bench/harness.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "bench/normal.h"

namespace kvcache::tools {
namespace {

constexpr int kWarmUps = 3;
constexpr int kSamples = 15;

absl::Status Check(int error) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("CUDA: ", cudaGetErrorString(static_cast<cudaError_t>(error))));
}

// Makes a CUDA handle with `create(&handle)`, and owns it.
template <class T, class Create>
absl::StatusOr<std::shared_ptr<T>> Own(cudaError_t (*destroy)(T*), const Create& create) {
  T* handle = nullptr;
  KVCACHE_RETURN_IF_ERROR(Check(create(&handle)));
  return std::shared_ptr<T>(handle, destroy);
}

}  // namespace

absl::StatusOr<Harness> Harness::Create(Device device) {
  Harness harness;
  harness.device_ = device;
  KVCACHE_RETURN_IF_ERROR(Check(cudaSetDevice(device.cuda_index)));
  KVCACHE_ASSIGN_OR_RETURN(harness.stream_, Own(cudaStreamDestroy, [](cudaStream_t* stream) {
                             return cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
                           }));

  // Plain copies on a stream: a graph's copy nodes can be slower, which would flatter every case.
  constexpr int64_t kBytes = int64_t{1} << 30;
  constexpr int kCopies = 4;
  KVCACHE_ASSIGN_OR_RETURN(const Tensor from, harness.Normal(DType::kBf16, {kBytes / 2}));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor to, Tensor::Empty(DType::kBf16, {kBytes / 2}, device));
  KVCACHE_ASSIGN_OR_RETURN(const double seconds, harness.MedianSeconds([&] {
    absl::Status status;
    for (int i = 0; i < kCopies; ++i) status.Update(Copy(to, from, harness.stream()));
    return status;
  }));
  harness.copy_bytes_per_second_ = 2.0 * kBytes * kCopies / seconds;
  return harness;
}

absl::StatusOr<double> Harness::MedianSeconds(const std::function<absl::Status()>& enqueue) const {
  const auto create = [](cudaEvent_t* event) { return cudaEventCreate(event); };
  KVCACHE_ASSIGN_OR_RETURN(const auto start, Own(cudaEventDestroy, create));
  KVCACHE_ASSIGN_OR_RETURN(const auto stop, Own(cudaEventDestroy, create));
  KVCACHE_RETURN_IF_ERROR(Check(cudaDeviceSynchronize()));
  for (int i = 0; i < kWarmUps; ++i) KVCACHE_RETURN_IF_ERROR(enqueue());
  std::array<float, kSamples> milliseconds{};
  for (float& sample : milliseconds) {
    // The untimed run keeps the device busy while the host enqueues the timed one.
    KVCACHE_RETURN_IF_ERROR(enqueue());
    KVCACHE_RETURN_IF_ERROR(Check(cudaEventRecord(start.get(), stream())));
    KVCACHE_RETURN_IF_ERROR(enqueue());
    KVCACHE_RETURN_IF_ERROR(Check(cudaEventRecord(stop.get(), stream())));
    KVCACHE_RETURN_IF_ERROR(Check(cudaEventSynchronize(stop.get())));
    KVCACHE_RETURN_IF_ERROR(Check(cudaEventElapsedTime(&sample, start.get(), stop.get())));
  }
  std::ranges::sort(milliseconds);
  return milliseconds[kSamples / 2] / 1e3;
}

absl::StatusOr<double> Harness::Seconds(int launches, const Enqueue& enqueue) const {
  KVCACHE_RETURN_IF_ERROR(Check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeGlobal)));
  absl::Status status;
  for (int i = 0; i < launches && status.ok(); ++i)
    status = enqueue(i, {.stream = stream(), .release_early = chained_});
  const auto graph =
      Own(cudaGraphDestroy, [&](cudaGraph_t* out) { return cudaStreamEndCapture(stream(), out); });
  status.Update(graph.status());
  KVCACHE_RETURN_IF_ERROR(status);
  KVCACHE_ASSIGN_OR_RETURN(const auto runnable,
                           Own(cudaGraphExecDestroy, [&](cudaGraphExec_t* out) {
                             return cudaGraphInstantiate(out, graph->get(), 0);
                           }));
  KVCACHE_ASSIGN_OR_RETURN(const double seconds, MedianSeconds([&] {
                             return Check(cudaGraphLaunch(runnable.get(), stream()));
                           }));
  return seconds / launches;
}

absl::StatusOr<double> Harness::ShareOfCopy(int64_t bytes, int launches,
                                            const Enqueue& enqueue) const {
  KVCACHE_ASSIGN_OR_RETURN(const double seconds, Seconds(launches, enqueue));
  return static_cast<double>(bytes) / seconds / copy_bytes_per_second_;
}

absl::StatusOr<Tensor> Harness::Normal(DType dtype, const std::vector<int64_t>& shape) {
  KVCACHE_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Empty(dtype, shape, device_));
  KVCACHE_RETURN_IF_ERROR(
      Check(FillNormal(tensor.view().data, dtype, tensor.view().elements(), next_seed_++)));
  return tensor;
}

absl::Status ExpectRight(bool right) {
  return right ? absl::OkStatus() : absl::DataLossError("the output is wrong");
}

std::vector<int32_t> Shuffled(int64_t count, uint64_t seed) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937_64(seed));
  return order;
}

}  // namespace kvcache::tools
