#include "kvcache/quant/metrics.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "errors.h"
#include "kvcache/quant/memory.h"
#include "rows/check.h"

namespace kvcache {
namespace {

// A float tensor that the host can read.
class HostValues {
 public:
  static absl::StatusOr<HostValues> Of(const char* name, const TensorView& tensor, Stream stream) {
    KVCACHE_RETURN_IF_ERROR(internal::CheckFloat(name, tensor));
    KVCACHE_RETURN_IF_ERROR(internal::CheckContiguous(name, tensor, tensor.device));
    HostValues values;
    values.view_ = tensor;
    if (tensor.device.is_cuda()) {
      KVCACHE_ASSIGN_OR_RETURN(values.copy_, Tensor::CopyOf(tensor, Device::Cpu(), stream));
      values.view_ = values.copy_.view();
    }
    return values;
  }

  double operator[](int64_t i) const {
    return internal::LoadValue(static_cast<const char*>(view_.data) + i * SizeOf(view_.dtype),
                               view_.dtype);
  }

 private:
  Tensor copy_;
  TensorView view_;
};

}  // namespace

absl::StatusOr<ErrorMetrics> MeasureError(const TensorView& reference,
                                          const TensorView& approximation, Stream stream) {
  if (!std::ranges::equal(reference.sizes(), approximation.sizes())) {
    return internal::Invalid("approximation: got ", approximation, ", needs shape ",
                             reference.sizes());
  }
  KVCACHE_ASSIGN_OR_RETURN(const HostValues x, HostValues::Of("reference", reference, stream));
  KVCACHE_ASSIGN_OR_RETURN(const HostValues y,
                           HostValues::Of("approximation", approximation, stream));
  const int64_t count = reference.elements();
  if (count == 0) {
    return internal::Invalid("reference: got ", reference, ", needs at least one value");
  }

  double squared = 0;
  double absolute = 0;
  double peak = 0;
  double xx = 0;
  double yy = 0;
  double xy = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double a = x[i];
    const double b = y[i];
    squared += (a - b) * (a - b);
    absolute += std::abs(a - b);
    peak = std::max(peak, std::abs(a));
    xx += a * a;
    yy += b * b;
    xy += a * b;
  }
  const double mse = squared / static_cast<double>(count);
  if (squared == 0) return ErrorMetrics{0, 0, std::numeric_limits<double>::infinity(), 0, 1};
  return ErrorMetrics{mse, absolute / static_cast<double>(count),
                      10 * std::log10(peak * peak / mse), std::sqrt(squared / xx),
                      xx == 0 || yy == 0 ? 0 : xy / std::sqrt(xx * yy)};
}

}  // namespace kvcache
