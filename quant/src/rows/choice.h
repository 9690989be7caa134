#pragma once

// Which row kernel a job gets, and in what shape. This is host code, which tests run with no GPU.

#include <bit>
#include <initializer_list>
#include <span>

#include "rows/jobs.h"
#include "rows/tiling.h"
#include "rows/walk.h"

namespace kvcache::internal {

// Each mode but the last leaves out the options that would cost it registers.
enum class EncodeMode : uint8_t {
  kPlain,
  kHadamard,
  kOddChunks,  // Plain, for four-bit rows of an odd number of chunks, which stay inside a warp.
  kShaped,     // RMSNorm and RoPE.
  kWalking,    // Channel tables and scale searches, with any Hadamard rotation.
  kMatrix,     // The caller's own rotation of 128.
  kAnyWidth,   // The only one for widths that are no multiple of 16.
  kGeneral,
};

// The formats that a mode is compiled for. Others take the general kernel.
constexpr bool HasMode(Format format, EncodeMode mode) {
  using enum Format;
  const auto among = [format](std::initializer_list<Format> formats) {
    return std::ranges::find(formats, format) != formats.end();
  };
  switch (mode) {
    case EncodeMode::kHadamard:
      return InfoOf(format).traits.scaled();
    case EncodeMode::kOddChunks:
      return among({kNvfp4, kNvfp4Static});
    case EncodeMode::kShaped:
      return among({kFp8, kFp8Static, kNvfp4, kNvfp4Static, kDsv4Fp8});
    case EncodeMode::kWalking:
      return among({kFp8, kFp8Static, kNvfp4, kNvfp4Static});
    case EncodeMode::kMatrix:
      return among({kNvfp4Static, kMxfp4});
    case EncodeMode::kAnyWidth:
      return InfoOf(format).traits.block_size == 0;
    default:
      return true;
  }
}

// A tuned lane writes one 16-byte run of codes, which takes two chunks of a four-bit format. Two
// also keep enough loads in flight where rows of 576 leave lanes idle, or lanes wait for tables.
constexpr int ChunksPerLane(const CodecTraits& traits, const Packing& packing, EncodeMode mode) {
  if (mode == EncodeMode::kGeneral || mode == EncodeMode::kOddChunks) return 1;
  const bool short_of_loads =
      mode == EncodeMode::kShaped || (mode == EncodeMode::kPlain && packing.dim == 576);
  return traits.code_bits == 4 || short_of_loads ? 2 : 1;
}

// The walking kernel's lanes find their tokens in groups, each of which lies inside a row.
KVCACHE_HD constexpr uint32_t EncodeGroupLanes(uint32_t dim) {
  if (dim % 128 == 0) return 8;
  return dim % 64 == 0 ? 4 : 2;
}

// As many as there is shared memory for the addresses of.
constexpr uint32_t FindsPerLane(const CodecTraits& traits) {
  return traits.block_size != 0 && traits.outer_scale == OuterScale::kPerRow ? 4 : 8;
}

// For one launch, whose blockIdx.z is the job. The mode says which geometry is filled.
struct EncodeChoice {
  EncodeMode mode = EncodeMode::kGeneral;
  Tiling tilings[2];
  Walk walks[2];
  MatrixTiling matrix_tilings[2];
  cuda::Shape shape;
};

// Whether the mode has a kernel for the job.
template <class Locator>
bool Serves(EncodeMode mode, const EncodeJob<Locator>& job) {
  const Coding& coding = job.coding;
  const Rotator& rotator = coding.rotator;
  const FormatInfo& info = InfoOf(coding.format);
  if (!HasMode(coding.format, mode) || !job.source.vectorized || job.clip_mask.data != nullptr) {
    return false;
  }
  const bool shaped = job.shaping.has_norm() || job.shaping.has_rope();
  const bool tables_or_search = job.channels.given() || coding.rules.search != ScaleSearch::kNone;
  const bool bare = !shaped && !tables_or_search;
  const bool spans_row = info.traits.spans_row();
  const uint32_t chunks = coding.dim / codec::kChunkValues;
  const uint32_t lane_chunks = ChunksPerLane(info.traits, info.packing, mode);
  const bool whole_lanes = job.planes_aligned && chunks % lane_chunks == 0 &&
                           (!spans_row || chunks <= kMaxThreads * lane_chunks);
  const bool packed_rows = SizeOf(job.source.dtype) == 2 && Walk::Fits(job.grid, coding.dim);
  switch (mode) {
    case EncodeMode::kPlain:
      return whole_lanes && bare && rotator.size == 0;
    case EncodeMode::kHadamard:
      return whole_lanes && bare && rotator.size != 0 && rotator.matrix == nullptr &&
             !job.exact_hadamard;
    case EncodeMode::kOddChunks:
      return chunks % 2 == 1 && chunks < 32 && bare && rotator.size == 0;
    case EncodeMode::kShaped:
      return whole_lanes && !tables_or_search && rotator.size == 0;
    case EncodeMode::kWalking:
      return job.planes_aligned && chunks % 2 == 0 && packed_rows && !shaped &&
             rotator.matrix == nullptr &&
             (!spans_row || (std::has_single_bit(chunks) && chunks <= 32));
    case EncodeMode::kMatrix:
      return packed_rows && bare && coding.block_shift <= 6 && rotator.matrix != nullptr &&
             rotator.size == kMatrixSize && rotator.dtype == job.source.dtype;
    default:
      return true;
  }
}

// The first mode that serves every job.
template <class Locator>
EncodeMode ModeFor(std::span<const EncodeJob<Locator>> jobs) {
  using enum EncodeMode;
  if (!IsWholeChunks(jobs.front().coding.dim)) return kAnyWidth;
  for (const EncodeMode mode : {kPlain, kHadamard, kOddChunks, kShaped, kWalking, kMatrix}) {
    if (Serves(mode, jobs.front()) && Serves(mode, jobs.back())) return mode;
  }
  return kGeneral;
}

// Keys and values share a launch if one kernel can serve both, with the same tiles.
inline bool ShareLaunch(const Coding& first, const Coding& second) {
  return first.format == second.format && first.rules.search == second.rules.search &&
         IsWholeChunks(first.dim) == IsWholeChunks(second.dim) &&
         (first.dim == second.dim ||
          std::max(first.dim, second.dim) <= kMaxThreads * codec::kChunkValues);
}

// A lane for each chunk, or for several of a row that is wider than a block.
inline Tiling AnyWidthTiling(uint32_t dim) {
  return Tiling::For(std::min(cuda::CeilDiv(dim, codec::kChunkValues), kMaxThreads));
}

template <class Locator>
Tiling TilingFor(const EncodeJob<Locator>& job, EncodeMode mode, uint32_t resident_threads) {
  const Coding& coding = job.coding;
  if (mode == EncodeMode::kAnyWidth) return AnyWidthTiling(coding.dim);
  const FormatInfo& info = InfoOf(coding.format);
  const uint32_t values = ChunksPerLane(info.traits, info.packing, mode) * codec::kChunkValues;
  const uint32_t summed = job.shaping.has_norm() ? std::bit_ceil(coding.dim) : 0;
  const uint32_t group = std::max({1U << coding.block_shift, coding.rotator.size, summed, values});
  Tiling tiling = mode == EncodeMode::kOddChunks
                      ? Tiling::InWarps(coding.dim / values, resident_threads)
                      : Tiling::For(coding.dim / values, group / values, resident_threads);
  // About 4 MB on an H100, which it reads in a little over one latency of its DRAM.
  const uint32_t bytes_ahead = 16 * resident_threads;
  tiling.tokens_ahead =
      bytes_ahead / (coding.dim * SizeOf(job.source.dtype)) / job.grid.heads.divisor();
  return tiling;
}

// For one job, or two that share a launch.
template <class Locator>
EncodeChoice ChooseEncode(std::span<const EncodeJob<Locator>> jobs, uint32_t resident_threads) {
  EncodeChoice choice{.mode = ModeFor(jobs),
                      .shape = {{1, 1, static_cast<uint32_t>(jobs.size())}, 32}};
  for (size_t i = 0; i < jobs.size(); ++i) {
    const RowGrid& grid = jobs[i].grid;
    const uint32_t dim = jobs[i].coding.dim;
    cuda::Shape own;
    if (choice.mode == EncodeMode::kWalking) {
      const uint32_t longest =
          FindsPerLane(InfoOf(jobs[i].coding.format).traits) * EncodeGroupLanes(dim);
      choice.walks[i] = Walk::For(grid, dim, 2, longest, resident_threads);
      own = choice.walks[i].Shape();
    } else if (choice.mode == EncodeMode::kMatrix) {
      choice.matrix_tilings[i] = MatrixTiling::For(grid.rows, dim, resident_threads);
      own = choice.matrix_tilings[i].Shape();
    } else {
      choice.tilings[i] = TilingFor(jobs[i], choice.mode, resident_threads);
      own = choice.tilings[i].ShapeFor(grid.rows);
    }
    choice.shape.blocks.x = std::max(choice.shape.blocks.x, own.blocks.x);
    choice.shape.blocks.y = own.blocks.y;
    choice.shape.threads = std::max(choice.shape.threads, own.threads);
  }
  return choice;
}

// The general kernel undoes any rotation and channel tables, and writes rows of any alignment. The
// next two undo neither, and are named for the pieces of 8 values that a lane decodes.
enum class DecodeMode : uint8_t { kGeneral, kTwoPieces, kFourPieces, kWalking, kAnyWidth };

constexpr bool HasMode(Format format, DecodeMode mode) {
  if (mode == DecodeMode::kWalking) return HasMode(format, EncodeMode::kWalking);
  if (mode == DecodeMode::kAnyWidth) return HasMode(format, EncodeMode::kAnyWidth);
  return mode != DecodeMode::kFourPieces || InfoOf(format).traits.code_bits == 4;
}

constexpr int PiecesPerLane(DecodeMode mode) {
  if (mode == DecodeMode::kGeneral) return 1;
  return mode == DecodeMode::kFourPieces ? 4 : 2;
}

// The lanes of the walking kernel that work together. The width is a multiple of 64.
KVCACHE_HD constexpr uint32_t DecodeGroupLanes(uint32_t dim) { return dim % 128 == 0 ? 8 : 4; }

struct DecodeChoice {
  DecodeMode mode = DecodeMode::kGeneral;
  Tiling tiling;
  Walk walk;  // In the tiling's place, for kWalking.
  cuda::Shape shape;
};

template <class Locator>
DecodeChoice ChooseDecode(const DecodeJob<Locator>& job, uint32_t resident_threads) {
  using enum DecodeMode;
  const Coding& coding = job.coding;
  const auto in_mode = [&](DecodeMode mode) {
    const Tiling tiling =
        Tiling::For(cuda::CeilDiv(coding.dim, PiecesPerLane(mode) * codec::kPieceValues),
                    std::max(coding.rotator.size / codec::kPieceValues, 1U), resident_threads);
    return DecodeChoice{.mode = mode, .tiling = tiling, .shape = tiling.ShapeFor(job.grid.rows)};
  };
  if (!IsWholeChunks(coding.dim)) {
    const Tiling tiling = AnyWidthTiling(coding.dim);
    return {.mode = kAnyWidth, .tiling = tiling, .shape = tiling.ShapeFor(job.grid.rows)};
  }
  if (!job.target.vectorized) return in_mode(kGeneral);
  if (coding.rotator.size != 0 || job.channels.given()) {
    if (!HasMode(coding.format, kWalking) || coding.rotator.matrix != nullptr ||
        coding.dim % 64 != 0 || !Walk::Fits(job.grid, coding.dim)) {
      return in_mode(kGeneral);
    }
    const Walk walk =
        Walk::For(job.grid, coding.dim, 1, DecodeGroupLanes(coding.dim), resident_threads);
    return {.mode = kWalking, .walk = walk, .shape = walk.Shape()};
  }
  // A launch of a few waves waits on each one's chain of loads, so it gains from halving them.
  const DecodeChoice usual = in_mode(kTwoPieces);
  const uint32_t waves = cuda::CeilDiv(usual.shape.blocks.x, usual.tiling.wave);
  const bool few_waves = waves > 1 && waves <= 8;
  return few_waves && HasMode(coding.format, kFourPieces) ? in_mode(kFourPieces) : usual;
}

// The GPU entry points, which return a cudaError_t. rows/instances.cuh instantiates them.
template <Format kFormat, class Locator>
int LaunchEncode(FormatSpec<kFormat> spec, std::span<const EncodeJob<Locator>> jobs,
                 const EncodeChoice& choice, cuda::Queue queue);
template <Format kFormat, class Locator>
int LaunchDecode(FormatSpec<kFormat> spec, const DecodeJob<Locator>& job,
                 const DecodeChoice& choice, cuda::Queue queue);

}  // namespace kvcache::internal
