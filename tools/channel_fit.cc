#include "channel_fit.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "arrays/stored_array.h"

namespace kvcache::tools {
namespace {

// One head's scales, from its channels' variances.
void FitScales(std::span<const double> variances, std::span<float> scales) {
  const auto dim = static_cast<double>(variances.size());
  // A channel that is idle in the sample must get no extreme scale.
  const double least =
      std::max(1e-3 * std::reduce(variances.begin(), variances.end()) / dim, 1e-90);
  // Rotated channels share one noise level, so the error grows by
  // sum(variance / scale^2) * sum(scale^2). A fourth root makes that least.
  const auto root_of = [&](double variance) { return std::pow(std::max(variance, least), 0.25); };
  double power = 0;
  for (const double variance : variances) power += variance / std::pow(root_of(variance), 2) / dim;
  // Unit power suits the static formats, whose scale is 1.
  std::ranges::transform(variances, scales.begin(), [&](double variance) {
    return std::clamp(static_cast<float>(root_of(variance) * std::sqrt(power)), 1e-30F, 1e30F);
  });
}

}  // namespace

absl::StatusOr<ChannelTables> FitChannels(const TensorView& rows, Device device) {
  const int64_t heads = rows.shape[1];
  const int64_t dim = rows.shape[2];
  const auto mean_by_channel = [&](const auto& term) {
    std::vector<double> means(heads * dim);
    for (int64_t token = 0, i = 0; token < rows.shape[0]; ++token) {
      for (size_t channel = 0; channel < means.size(); ++channel) {
        means[channel] += term(double{input::FloatAt(rows, i++)}, channel);
      }
    }
    for (double& mean : means) mean /= static_cast<double>(rows.shape[0]);
    return means;
  };
  const std::vector means = mean_by_channel([](double value, size_t /*channel*/) { return value; });
  const std::vector variances = mean_by_channel([&](double value, size_t channel) {
    return (value - means[channel]) * (value - means[channel]);
  });

  const std::vector<float> offsets(means.begin(), means.end());
  std::vector<float> scales(offsets.size());
  for (int64_t head = 0; head < heads; ++head) {
    FitScales(std::span(variances).subspan(head * dim, dim),
              std::span(scales).subspan(head * dim, dim));
  }
  ChannelTables tables;
  KVCACHE_ASSIGN_OR_RETURN(tables.offset,
                           Tensor::CopyOf({offsets.data(), DType::kFp32, {heads, dim}}, device));
  KVCACHE_ASSIGN_OR_RETURN(tables.scale,
                           Tensor::CopyOf({scales.data(), DType::kFp32, {heads, dim}}, device));
  return tables;
}

}  // namespace kvcache::tools
