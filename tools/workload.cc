#include "workload.h"

#include <algorithm>
#include <chrono>
#include <numeric>

namespace kvcache::tools {

TensorView AsRows(const TensorView& array) {
  if (array.rank == 3) return array;
  const int64_t dim = array.sizes().back();
  return {array.data, array.dtype, {array.elements() / dim, 1, dim}};
}

absl::StatusOr<Tensor> Repeat(const TensorView& rows, int64_t count, Device device) {
  std::vector<int64_t> shape(rows.sizes().begin(), rows.sizes().end());
  shape[0] = count;
  KVCACHE_ASSIGN_OR_RETURN(Tensor repeated, Tensor::Empty(rows.dtype, shape, device));
  const TensorView& all = repeated.view();
  int64_t filled = std::min(count, rows.shape[0]);
  KVCACHE_RETURN_IF_ERROR(Copy(all.Slice(0, 0, filled), rows.Slice(0, 0, filled)));
  for (; filled < count; filled *= 2) {
    const int64_t more = std::min(filled, count - filled);
    KVCACHE_RETURN_IF_ERROR(Copy(all.Slice(0, filled, more), all.Slice(0, 0, more)));
  }
  KVCACHE_RETURN_IF_ERROR(Synchronize(device));
  return repeated;
}

int64_t CountToTime(const TensorView& rows, Device device) {
  const int64_t values = device.is_cuda() ? int64_t{1} << 28 : int64_t{1} << 20;
  return std::max<int64_t>(values / (rows.elements() / rows.shape[0]), 1);
}

Scale ScaleFor(Format format, const TensorView& rows) {
  const CodecTraits& traits = InfoOf(format).traits;
  if (traits.outer_scale != OuterScale::kStatic) return {};
  float peak = 1e-8F;
  for (int64_t i = 0; i < rows.elements(); ++i) {
    const auto* halves = static_cast<const uint16_t*>(rows.data);
    const float value = rows.dtype == DType::kFp32   ? static_cast<const float*>(rows.data)[i]
                        : rows.dtype == DType::kBf16 ? codec::FromBf16(halves[i])
                                                     : codec::FromFp16(halves[i]);
    peak = codec::MaxMagnitude(peak, value);
  }
  return std::min(peak / codec::kE4m3Max / (traits.code_bits == 4 ? codec::kE2m1Max : 1), 1e30F);
}

absl::StatusOr<double> GigabytesPerSecond(Device device, int64_t bytes,
                                          const std::function<absl::Status()>& call) {
  // Several calls a sample hide a GPU's launch and wait.
  const int calls = device.is_cuda() ? 8 : 1;
  std::array<double, 3> seconds{};
  for (double& sample : seconds) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) KVCACHE_RETURN_IF_ERROR(call());
    KVCACHE_RETURN_IF_ERROR(Synchronize(device));
    sample =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
  }
  std::ranges::sort(seconds);
  return static_cast<double>(bytes) / seconds[1] / 1e9;
}

int64_t BytesOf(const TensorView& tensor) { return tensor.elements() * SizeOf(tensor.dtype); }

int64_t BytesOf(const Planes& planes) {
  int64_t bytes = 0;
  for (const auto& plane : planes.items) bytes += plane.has_value() ? BytesOf(*plane) : 0;
  return bytes;
}

absl::StatusOr<int64_t> DifferentBytes(const TensorView& a, const TensorView& b) {
  KVCACHE_ASSIGN_OR_RETURN(const Tensor first, Tensor::CopyOf(a, Device::Cpu()));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor second, Tensor::CopyOf(b, Device::Cpu()));
  return std::transform_reduce(first.data<char>(), first.data<char>() + BytesOf(a),
                               second.data<char>(), int64_t{0}, std::plus(), std::not_equal_to());
}

absl::StatusOr<int64_t> DifferentBytes(const Planes& a, const Planes& b) {
  int64_t total = 0;
  for (int i = 0; i < kPlaneKinds; ++i) {
    const auto& first = a.items[i];
    const auto& second = b.items[i];
    if (!first.has_value() || !second.has_value()) continue;
    KVCACHE_ASSIGN_OR_RETURN(const int64_t different, DifferentBytes(*first, *second));
    total += different;
  }
  return total;
}

Planes SliceOf(Planes planes, int64_t start, int64_t count) {
  for (auto& plane : planes.items) {
    if (plane.has_value()) plane = plane->Slice(0, start, count);
  }
  return planes;
}

}  // namespace kvcache::tools
