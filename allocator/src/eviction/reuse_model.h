#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace kvcache::internal {

// Estimates what an idle entry is worth keeping, from its kind and its age.
//
// For each kind and each band of ages it counts reuses, and the time that entries spent idle in
// that band. Their ratio is the hazard rate of reuse. An entry that is forgotten early just stops
// adding time, so it does not bias the rate.
class ReuseModel {
 public:
  static constexpr int kKinds = 16;

  void AddReuse(int kind, uint32_t age) { reuses_[kind][BandOf(age)] += 1; }
  void AddWait(int kind, uint32_t age, double time) { waits_[kind][BandOf(age)] += time; }

  // Recomputes every Worth from the counts so far, and then decays the counts slightly.
  void Fit();

  // The expected hits for each unit of time in the cache, if the entry is kept for the best length
  // of time. It is 0 before the first Fit.
  double Worth(int kind, uint32_t age) const { return worth_[kind][BandOf(age)]; }

 private:
  static constexpr int kBands = 62;
  using Curve = std::array<double, kBands>;

  // Bands are logarithmic, with two for each doubling of the age.
  static int BandOf(uint32_t age) {
    const uint64_t shifted = uint64_t{age} + 2;
    const int log = static_cast<int>(std::bit_width(shifted)) - 1;
    return std::min(2 * (log - 1) + static_cast<int>((shifted >> (log - 1)) & 1), kBands - 1);
  }

  // Turns one kind's hazard rates into its Worth in each band.
  static Curve WorthOf(const Curve& rates);

  std::array<Curve, kKinds> reuses_{};
  std::array<Curve, kKinds> waits_{};
  std::array<Curve, kKinds> worth_{};
};

}  // namespace kvcache::internal
