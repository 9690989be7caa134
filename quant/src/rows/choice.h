#pragma once

// Which row kernel a job gets, and in what shape. This is host code, which tests run with no GPU.

#include <bit>
#include <span>

#include "rows/jobs.h"
#include "rows/tiling.h"

namespace kvcache::internal {

// Each mode leaves out what would cost the one before it registers.
enum class EncodeMode : uint8_t { kPlain, kHadamard, kGeneral };

// A tuned lane writes one 16-byte run of codes, which takes two chunks of a four-bit format. Rows
// that can only be 576 wide leave lanes idle, and two chunks keep enough loads in flight.
constexpr int ChunksPerLane(const CodecTraits& traits, const Packing& packing, EncodeMode mode) {
  const bool four_bits = mode != EncodeMode::kGeneral && traits.code_bits == 4;
  return four_bits || (mode == EncodeMode::kPlain && packing.dim == 576) ? 2 : 1;
}

// For one launch, whose blockIdx.z is the job.
struct EncodeChoice {
  EncodeMode mode = EncodeMode::kGeneral;
  Tiling tilings[2];
  cuda::Shape shape;
};

template <class Locator>
EncodeMode ModeFor(const EncodeJob<Locator>& job) {
  const Coding& coding = job.coding;
  const CodecTraits& traits = InfoOf(coding.format).traits;
  const uint32_t lane_values = traits.code_bits == 4 ? 32 : 16;
  const bool tuned = job.source.vectorized && job.planes_aligned && coding.dim % lane_values == 0 &&
                     (!traits.spans_row() || coding.dim <= kMaxThreads * lane_values) &&
                     coding.rules.search == ScaleSearch::kNone && job.clip_mask.data == nullptr &&
                     coding.rotator.matrix == nullptr && !job.shaping.has_norm() &&
                     !job.shaping.has_rope() && !job.channels.given();
  if (tuned && coding.rotator.size == 0) return EncodeMode::kPlain;
  return tuned && traits.scaled() ? EncodeMode::kHadamard : EncodeMode::kGeneral;
}

// Keys and values share a launch if they need the same kernel and the same tiles.
inline bool ShareLaunch(const Coding& first, const Coding& second) {
  return first.format == second.format &&
         (first.dim == second.dim ||
          std::max(first.dim, second.dim) <= kMaxThreads * codec::kChunkValues);
}

// For one job, or two that share a launch.
template <class Locator>
EncodeChoice ChooseEncode(std::span<const EncodeJob<Locator>> jobs, uint32_t resident_threads) {
  const EncodeMode first = ModeFor(jobs.front());
  EncodeChoice choice{.mode = first == ModeFor(jobs.back()) ? first : EncodeMode::kGeneral,
                      .shape = {{1, 1, static_cast<uint32_t>(jobs.size())}, 32}};
  const FormatInfo& info = InfoOf(jobs.front().coding.format);
  const uint32_t values =
      ChunksPerLane(info.traits, info.packing, choice.mode) * codec::kChunkValues;
  Tiling* tiling = choice.tilings;
  for (const EncodeJob<Locator>& job : jobs) {
    const Coding& coding = job.coding;
    const uint32_t summed = job.shaping.has_norm() ? std::bit_ceil(coding.dim) : 0;
    const uint32_t group =
        std::max({1U << coding.block_shift, coding.rotator.size, summed, values});
    *tiling = Tiling::For(coding.dim / values, group / values, resident_threads);
    const cuda::Shape own = tiling++->ShapeFor(job.grid.rows);
    choice.shape.blocks.x = std::max(choice.shape.blocks.x, own.blocks.x);
    choice.shape.blocks.y = own.blocks.y;
    choice.shape.threads = std::max(choice.shape.threads, own.threads);
  }
  return choice;
}

// The value is how many pieces of 8 values a lane decodes. The general kernel undoes rotations and
// channel maps, and writes rows of any alignment. Only four-bit formats have kFourPieces.
enum class DecodeMode : uint8_t { kGeneral = 1, kTwoPieces = 2, kFourPieces = 4 };

struct DecodeChoice {
  DecodeMode mode = DecodeMode::kGeneral;
  Tiling tiling;
  cuda::Shape shape;
};

template <class Locator>
DecodeChoice ChooseDecode(const DecodeJob<Locator>& job, uint32_t resident_threads) {
  const Coding& coding = job.coding;
  const auto in_mode = [&](DecodeMode mode) {
    const Tiling tiling =
        Tiling::For(cuda::CeilDiv(coding.dim, static_cast<uint32_t>(mode) * codec::kPieceValues),
                    std::max(coding.rotator.size / codec::kPieceValues, 1U), resident_threads);
    return DecodeChoice{mode, tiling, tiling.ShapeFor(job.grid.rows)};
  };
  if (!job.target.vectorized || coding.rotator.size != 0 || job.channels.given()) {
    return in_mode(DecodeMode::kGeneral);
  }
  // A launch of a few waves waits on each one's chain of loads, so it gains from halving them.
  const DecodeChoice usual = in_mode(DecodeMode::kTwoPieces);
  const uint32_t waves = cuda::CeilDiv(usual.shape.blocks.x, usual.tiling.wave);
  const bool few_waves = waves > 1 && waves <= 8;
  return few_waves && InfoOf(coding.format).traits.code_bits == 4 ? in_mode(DecodeMode::kFourPieces)
                                                                  : usual;
}

// The GPU entry points, which return a cudaError_t. rows/instances.cuh instantiates them.
template <class Spec, class Locator>
int LaunchEncode(std::span<const EncodeJob<Locator>> jobs, const EncodeChoice& choice,
                 cuda::Queue queue);
template <class Spec, class Locator>
int LaunchDecode(const DecodeJob<Locator>& job, const DecodeChoice& choice, cuda::Queue queue);

}  // namespace kvcache::internal
