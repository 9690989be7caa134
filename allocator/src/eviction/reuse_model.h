#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace kvcache::internal {

// Estimates what an idle entry is worth, from its kind and its age.
//
// For each kind and band of ages it counts reuses, and the time that entries spent waiting there.
// Their ratio is the rate of reuse, which an entry that is forgotten early does not bias.
class ReuseModel {
 public:
  static constexpr int kKinds = 16;

  void AddReuse(int kind, uint32_t age) { reuses_[kind][BandOf(age)] += 1; }
  void AddWait(int kind, uint32_t age, double time) { waits_[kind][BandOf(age)] += time; }

  // Fits the counts so far, and then lets them fade a little.
  void Fit();

  // Hits for each unit of time held, if kept for as long as is best. 0 before the first Fit.
  double Worth(int kind, uint32_t age) const { return worth_[kind][BandOf(age)]; }

 private:
  static constexpr int kBands = 62;
  using Curve = std::array<double, kBands>;

  // Two bands to each doubling.
  static int BandOf(uint32_t age) {
    const uint64_t shifted = uint64_t{age} + 2;
    const int log = static_cast<int>(std::bit_width(shifted)) - 1;
    return std::min(2 * (log - 1) + static_cast<int>((shifted >> (log - 1)) & 1), kBands - 1);
  }

  static Curve WorthOf(const Curve& rates);

  std::array<Curve, kKinds> reuses_{};
  std::array<Curve, kKinds> waits_{};
  std::array<Curve, kKinds> worth_{};
};

}  // namespace kvcache::internal
