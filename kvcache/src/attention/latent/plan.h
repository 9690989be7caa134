#pragma once

// Attention for DeepSeek's latent rows, where many query heads share one row that is both key and
// value. That is bound by arithmetic, so a block takes 64 heads of one token and uses wgmma:
//
//   attend   one launch for all sources. A block that has all of a token's steps writes its result.
//   finish   merges the parts of the other tokens, and writes those that saw no row.
//
// Plain host code, so that the choice is tested with no GPU.

#include <algorithm>
#include <optional>

#include "attention/schedule.h"
#include "cuda/launch.h"

namespace kvcache::internal::attention::latent {

inline constexpr uint32_t kValueDim = 512;
inline constexpr uint32_t kWideKeyDim = 576;  // MLA's keys end with 64 values that carry RoPE.
inline constexpr uint32_t kBlockHeads = 64;
inline constexpr uint32_t kStepRows = 64;
inline constexpr uint32_t kMostBlocks = 240;  // Their partials fill one source's workspace.

enum class Decoder : uint8_t { kBf16, kE4m3, kE2m1, kRefined };

// What the kernel needs of a format, which it takes at run time.
struct alignas(8) RowCoding {
  uint16_t to_tail;  // From the codes, or 0 for none.
  Decoder decoder;
  // Of a block scale. Under E4M3 codes, 1 is E8M0 and 4 is a float.
  uint8_t scale_bytes;
  uint8_t block_shift;
};

// Half a query's values, over some of its rows: their mean is `scale` times the fp16 that is kept.
struct alignas(16) PartialHalf {
  Denominator denominator;
  float scale;
};

// The blocks that share a token's steps.
struct alignas(4) TokenParts {
  uint8_t first_block = 0;
  uint8_t count = 0;
  bool has_sequence = false;
};
static_assert(kMostBlocks <= UINT8_MAX);

struct Workspace {
  TokenParts tokens[kMostRoundTokens];
  // A block has two: for the token that it continues, and for the one that it starts.
  PartialHalf halves[2 * kMostBlocks][kBlockHeads][2];
  codec::Words<4> means[2 * kMostBlocks][kBlockHeads][kValueDim / 8];
};

struct LatentRound {
  AttentionJob job;
  RowCoding codings[kMostSources]{};
  cuda::Blocks blocks;  // Along x they share the tokens, and along y the heads.
  uint32_t first_token = 0;
  uint32_t tokens = 0;
  Workspace* workspace = nullptr;

  KVCACHE_HD uint32_t PartialOf(uint32_t block, uint32_t head_tile, bool starts_token) const {
    return 2 * (head_tile * blocks.x + block) + (starts_token ? 1 : 0);
  }
};

inline std::optional<RowCoding> RowCodingOf(const StoredRows& rows) {
  const FormatInfo& info = InfoOf(rows.coding.format);
  const CodecTraits& traits = info.traits;
  if (traits.microscaled || (!traits.scaled() && info.format != Format::kBf16)) return std::nullopt;
  if (rows.coding.rotator.size != 0 || rows.channels.given()) return std::nullopt;
  const PerPlane<PlanePlace>& planes = rows.pages.planes;
  if (!planes[PlaneKind::kCodes].AlignedTo(16) || !planes[PlaneKind::kTail].AlignedTo(16) ||
      !planes[PlaneKind::kRefinement].AlignedTo(8) ||
      !planes[PlaneKind::kBlockScales].AlignedTo(4)) {
    return std::nullopt;
  }
  const Decoder decoder = traits.refined          ? Decoder::kRefined
                          : traits.code_bits == 4 ? Decoder::kE2m1
                          : traits.code_bits == 8 ? Decoder::kE4m3
                                                  : Decoder::kBf16;
  const uint32_t to_tail = info.packing.tail != 0
                               ? planes[PlaneKind::kTail].offset - planes[PlaneKind::kCodes].offset
                               : 0;
  return RowCoding{
      static_cast<uint16_t>(to_tail), decoder,
      static_cast<uint8_t>(traits.block_size != 0 ? SizeOf(traits.block_scale_dtype) : 0),
      static_cast<uint8_t>(codec::Log2(traits.block_size))};
}

// None if the call is not of that kind. The round has no tokens or workspace yet.
inline std::optional<LatentRound> ChooseLatent(const AttentionJob& job, const cuda::Card& card) {
  const QueryJob& queries = job.queries;
  if (queries.rows.dtype != DType::kBf16 || !queries.rows.vectorized || queries.softcap != 0 ||
      job.out.dim != kValueDim || !job.out.rows.vectorized) {
    return std::nullopt;
  }
  LatentRound round{job};
  for (uint32_t s = 0; s < job.source_count; ++s) {
    const SourceJob& source = job.sources[s];
    const uint32_t dim = source.keys.coding.dim;
    const std::optional<RowCoding> coding = RowCodingOf(source.keys);
    if (!source.keys_are_values || source.heads != 1 || !coding.has_value() ||
        (dim != kValueDim && dim != kWideKeyDim)) {
      return std::nullopt;
    }
    round.codings[s] = *coding;
  }
  // The tiles of heads go along the same line together, and so share their rows in L2.
  round.blocks.y = cuda::CeilDiv(queries.heads, kBlockHeads);
  uint32_t blocks = std::min(card.multiprocessors, kMostBlocks);
  if (queries.max_splits != 0) blocks = std::min(blocks, queries.max_splits);
  round.blocks.x = std::max(blocks / round.blocks.y, 1U);
  return round;
}

// Whether the current card has loaded code with wgmma.
bool CanAttend();
// Each returns a cudaError_t.
int LaunchAttend(const LatentRound& round, cuda::Queue queue);
int LaunchFinish(const LatentRound& round, cuda::Queue queue);

}  // namespace kvcache::internal::attention::latent
