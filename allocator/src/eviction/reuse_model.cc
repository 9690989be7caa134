// Nothing here calls libm, whose results can differ between machines. All ranks must choose the
// same victims.

#include "eviction/reuse_model.h"

#include <cstddef>
#include <numeric>

namespace kvcache::internal {
namespace {

// The weights of the priors, in reuses. It takes about this many to show that a kind differs from
// the rest in the level of its hazard curve, and in the shape. They are large because a prefix's
// entries are reused together, so reuses are not independent samples.
constexpr double kLevelEvidence = 300;
constexpr double kShapeEvidence = 3000;
constexpr int kRounds = 4;
constexpr double kFade = 0.99;

template <size_t kSize>
double Smoothed(const std::array<double, kSize>& curve, size_t band) {
  return curve[band] +
         ((band > 0 ? curve[band - 1] : 0) + (band + 1 < kSize ? curve[band + 1] : 0)) / 2;
}

}  // namespace

void ReuseModel::Fit() {
  // First fit a proportional-hazards model: one curve over age for all kinds, times a level for
  // each kind. The loop after this one then corrects each kind's curve by its own counts.
  Curve shape{};
  std::array<double, kKinds> levels{};
  levels.fill(1);
  for (int round = 0; round < kRounds; ++round) {
    for (int band = 0; band < kBands; ++band) {
      double reuses = 0;
      double waits = 1;
      for (int kind = 0; kind < kKinds; ++kind) {
        reuses += Smoothed(reuses_[kind], band);
        waits += levels[kind] * Smoothed(waits_[kind], band);
      }
      shape[band] = reuses / waits;
    }
    for (int kind = 0; kind < kKinds; ++kind) {
      levels[kind] =
          std::accumulate(reuses_[kind].begin(), reuses_[kind].end(), kLevelEvidence) /
          std::inner_product(shape.begin(), shape.end(), waits_[kind].begin(), kLevelEvidence);
    }
  }
  for (int kind = 0; kind < kKinds; ++kind) {
    Curve rates{};
    for (int band = 0; band < kBands; ++band) {
      const double guess = levels[kind] * shape[band];
      rates[band] = guess * (Smoothed(reuses_[kind], band) + kShapeEvidence) /
                    (guess * Smoothed(waits_[kind], band) + kShapeEvidence);
    }
    worth_[kind] = WorthOf(rates);
    for (double& count : reuses_[kind]) count *= kFade;
    for (double& time : waits_[kind]) time *= kFade;
  }
}

ReuseModel::Curve ReuseModel::WorthOf(const Curve& rates) {
  Curve worth{};
  for (int from = 0; from < kBands; ++from) {
    double hits = 0;
    double held = 0;
    for (int band = from; band < kBands; ++band) {
      const auto width = static_cast<double>(uint64_t{1} << (band / 2));
      const double x = rates[band] * width;
      // The expected time spent in this band. The divisor approximates x / (1 - exp(-x)) without
      // libm.
      const double time = std::max(0.0, 1 - hits) * width / (1 + x / 2 + x * x / (12 + 2 * x));
      held += time;
      hits += time * rates[band];
      worth[from] = std::max(worth[from], hits / held);
    }
  }
  return worth;
}

}  // namespace kvcache::internal
