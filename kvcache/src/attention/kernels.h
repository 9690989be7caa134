#pragma once

// The launches of attention's kernels. Each returns a cudaError_t.

#include "attention/schedule.h"
#include "attention/stage.h"
#include "cuda/launch.h"

namespace kvcache::internal::attention {

// The codecs whose Fragments have tuned kernels, and the formats that store their bits.
// kvcache_add_attention_kernels reads this list.
// clang-format off
#define KVCACHE_TUNED_ATTENTION(X)                           \
  X(Nvfp4,        Format::kNvfp4, Format::kNvfp4Static)      \
  X(Nvfp4Refined, Format::kNvfp4Refined)                     \
  X(Mxfp4,        Format::kMxfp4)                            \
  X(Fp8,          Format::kFp8, Format::kFp8Pow2, Format::kFp8Static) \
  X(Bf16,         Format::kBf16)                             \
  X(Fp16,         Format::kFp16)
// clang-format on

inline constexpr uint32_t kTunedWarps = 8;  // That compute.
// For a segment of so few steps, latency counts for more than throughput.
inline constexpr uint32_t kShortSteps = 8;
inline constexpr uint32_t kTileRows = 16;     // The m of the tensor cores' m16n8k16,
inline constexpr uint32_t kTileColumns = 8;   // and its n.
inline constexpr uint32_t kGeneralRows = 32;  // A lane for each.
inline constexpr uint32_t kGeneralColumns = 4;
inline constexpr uint32_t kGeneralBlocksPerMultiprocessor = 16;
inline constexpr uint32_t kFinishThreads = 256;

// How many tiles of columns fit in a warp's registers.
KVCACHE_HD constexpr uint32_t MostColumnTiles(uint32_t dim) { return dim <= 128 ? 2 : 1; }

// Log2 of a team's lanes. A team takes a run of one query's row, 8 values for each lane.
KVCACHE_HD constexpr uint32_t LaneShiftFor(uint32_t dim) {
  return dim <= 64 ? 3 : dim <= 128 ? 4 : 5;
}

struct SourceRound {
  QueryJob queries;
  SourceJob source;
  Round round;
};

struct TunedRound {
  SourceRound work;
  Stage stage;
};

struct FinishShape {
  uint32_t lane_shift;  // Log2 of a team's lanes,
  uint32_t team_shift;  // and of the teams that share a query's partials.
};

struct FinishRound {
  struct Source {
    Round round;
    Rotator rotator;
    ChannelMap channels;
  };

  Source sources[kMostSources];
  uint32_t source_count = 0;
  FinishShape shape{};
  codec::Divider by_tokens{};
  SinkLogits sinks;
  AttentionOutput out;
  FaultSink faults;
};

int LaunchPrepare(const SourceRound* works, uint32_t count, cuda::Queue queue);
int LaunchGeneralAttend(const SourceRound& work, cuda::Queue queue);
template <class Codec>
int LaunchTunedAttend(const TunedRound& tuned, cuda::Queue queue);
int LaunchFinish(const FinishRound& finish, cuda::Queue queue);

}  // namespace kvcache::internal::attention
