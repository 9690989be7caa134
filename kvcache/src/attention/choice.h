#pragma once

// Which attend kernel a source gets, and in what shape. Plain host code, so that it is tested with
// no GPU.

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#include "attention/kernels.h"
#include "rounding.h"

namespace kvcache::internal::attention {

// Of a source's workspace, so much is for the partials of blocks, and the rest for those of tokens.
inline constexpr int64_t kWorkspaceBytesPerSource = int64_t{32} << 20;
inline constexpr int64_t kBlockPartialBytes = int64_t{12} << 20;

struct AttendChoice {
  Tiling tiling;
  std::optional<Stage> stage;  // For the tuned kernel.
  uint32_t round_tokens = 0;   // The most that fit in the workspace.
};

// The first format of the line of KVCACHE_TUNED_ATTENTION that lists this one.
inline std::optional<Format> TunedAs(Format format) {
#define KVCACHE_LINE(codec_type, ...)                                           \
  if (const auto line = {__VA_ARGS__}; std::ranges::count(line, format) != 0) { \
    return *line.begin();                                                       \
  }
  KVCACHE_TUNED_ATTENTION(KVCACHE_LINE)
#undef KVCACHE_LINE
  return std::nullopt;
}

inline bool HasTunedKernel(const SourceJob& source) {
  const Coding& keys = source.keys.coding;
  const Coding& values = source.values.coding;
  return !source.sparse && TunedAs(keys.format).has_value() &&
         TunedAs(keys.format) == TunedAs(values.format) && keys.dim == values.dim &&
         (keys.dim == 64 || keys.dim == 128 || keys.dim == 256) &&
         source.table.rows_per_page.divisor() % kTileRows == 0;
}

// Fills a warp's `columns` with queries. A longer chunk takes several spans.
inline void TileQueries(const QueryJob& queries, const SourceJob& source, uint32_t columns,
                        Tiling& tiling) {
  tiling.group = queries.heads / source.heads;
  tiling.head_blocks = source.heads / tiling.block_heads;
  // Where every sequence seems to have the same few drafts, a tile takes all of them and fewer
  // heads. The other heads are then slices, which read the same pages at the same time.
  const uint32_t each = queries.tokens_each;
  const bool drafts =
      !source.sparse && each * queries.sequences == queries.tokens && each <= kTileColumns;
  const uint32_t most_heads = std::max(drafts ? columns / each : columns, 1U);
  const uint32_t head_tiles = cuda::CeilDiv(tiling.group, most_heads);
  tiling.tile_heads = cuda::CeilDiv(tiling.group, head_tiles);
  tiling.tile_tokens = source.sparse ? 1 : columns / tiling.tile_heads;
  tiling.slices = head_tiles * tiling.head_blocks;
  tiling.by_block_heads = codec::Divider(tiling.block_heads);
  tiling.by_head_blocks = codec::Divider(tiling.head_blocks);
  tiling.by_group = codec::Divider(tiling.group);
  tiling.by_tile_heads = codec::Divider(tiling.tile_heads);
  tiling.by_query_heads = codec::Divider(queries.heads);
  tiling.by_tokens_each = codec::Divider(std::max(each, 1U));
  tiling.by_tile_tokens = codec::Divider(tiling.tile_tokens);
}

// One plane's place in a stage, or none if bulk copies cannot move it.
inline std::optional<StagedPlane> StagePlane(const PlanePlace& place, uint32_t row_bytes,
                                             uint32_t heads, const Tiling& tiling) {
  const uint32_t chunk_rows = tiling.row_alignment;
  StagedPlane plane{.row_stride = row_bytes, .row_runs = 1, .head_runs = tiling.block_heads};
  if (place.row_stride == row_bytes) {  // A head's rows are contiguous.
    plane.tile_stride = kTileRows * row_bytes;
    plane.head_stride = tiling.step_rows * row_bytes;
    plane.run_bytes = chunk_rows * row_bytes;
    // So are the heads of a whole page. That is one run, if the tiles still lie evenly.
    if (place.head_stride == plane.run_bytes &&
        (chunk_rows == kTileRows || chunk_rows == tiling.step_rows)) {
      plane.head_stride = plane.run_bytes;
      plane.run_bytes *= std::exchange(plane.head_runs, 1);
      if (chunk_rows == kTileRows) plane.tile_stride = plane.run_bytes;
    }
    return plane;
  }
  plane.all_heads =
      tiling.block_heads * row_bytes % 16 != 0 ||
      (place.head_stride == row_bytes && row_bytes <= 16 && heads <= 4 * tiling.block_heads);
  plane.head_stride = row_bytes;
  plane.row_stride = (plane.all_heads ? heads : tiling.block_heads) * row_bytes;
  plane.tile_stride = kTileRows * plane.row_stride;
  const bool heads_adjoin = place.head_stride == row_bytes;
  const bool rows_adjoin = heads_adjoin && place.row_stride == plane.row_stride;
  plane.head_runs = heads_adjoin ? 1 : tiling.block_heads;
  plane.row_runs = rows_adjoin ? 1 : chunk_rows;
  plane.run_bytes = chunk_rows * plane.row_stride / (plane.row_runs * plane.head_runs);
  if (plane.run_bytes % 16 != 0) return std::nullopt;
  return plane;
}

// None if the card's shared memory does not hold two.
inline std::optional<Stage> StageFor(const SourceJob& source, const Tiling& tiling,
                                     uint32_t shared_bytes) {
  Stage stage{.chunks = tiling.step_rows / tiling.row_alignment,
              .chunk_shift = codec::Log2(tiling.row_alignment)};
  for (int part = 0; part < 2; ++part) {
    const StoredRows& rows = part == 0 ? source.keys : source.values;
    for (int i = 0; i < kPlaneKinds; ++i) {
      if (rows.row_bytes.items[i] == 0) continue;
      const std::optional<StagedPlane> plane =
          StagePlane(rows.pages.planes.items[i], rows.row_bytes.items[i], source.heads, tiling);
      if (!plane.has_value()) return std::nullopt;
      const uint32_t runs = plane->row_runs * plane->head_runs;
      stage.planes[part].items[i] = *plane;
      stage.planes[part].items[i].offset = stage.bytes;
      stage.runs += stage.chunks * runs;
      stage.copied_bytes_per_chunk += runs * plane->run_bytes;
      stage.bytes += cuda::RoundUp(stage.chunks * runs * plane->run_bytes, 128);
    }
  }
  if (stage.runs > kMostRuns || stage.chunks > kMostChunks) return std::nullopt;
  stage.offset = cuda::RoundUp(PipelineBytes(stage.runs), 128);
  // The kernels before and after need this much, to overlap the tuned one.
  constexpr uint32_t kNeighbourBytes = 16 << 10;
  stage.count =
      std::min((shared_bytes - kNeighbourBytes - stage.offset) / stage.bytes, kMostStages);
  if (stage.count < 2) return std::nullopt;
  // Enough to fill the bus. More would only queue, ahead of the first stage and of every small
  // load.
  constexpr uint32_t kBytesInFlight = 56 << 10;
  stage.in_flight = std::clamp(cuda::CeilDiv(kBytesInFlight, stage.bytes), 2U, stage.count);
  // A warp takes about 35 ns to start a bulk copy.
  stage.copying_warps = std::min(cuda::CeilDiv(stage.runs, 12), kCopyingWarps);
  stage.paced = stage.copying_warps == 1 && stage.in_flight < stage.count;
  return stage;
}

// For PrefetchFirstRows: none unless a block's rows are contiguous in each plane, and each sequence
// seems to have one span with no gap.
inline uint32_t GuessedRows(const QueryJob& queries, const SourceJob& source,
                            const Tiling& tiling) {
  constexpr uint32_t kBytes = 80 << 10;  // What the bus brings a block while prepare runs.
  if (source.filter.only_ends || source.filter.may_leave_gap() || source.ratio.divisor() != 1)
    return 0;
  uint32_t token_bytes = 0;
  for (const StoredRows* rows : {&source.keys, &source.values}) {
    for (int i = 0; i < kPlaneKinds; ++i) {
      const uint32_t row_bytes = source.heads * rows->row_bytes.items[i];
      if (rows->pages.planes.items[i].row_stride != row_bytes) return 0;
      token_bytes += row_bytes;
    }
  }
  const bool one_span_each = queries.tokens_each * queries.sequences == queries.tokens &&
                             queries.tokens_each <= tiling.tile_tokens;
  if (!one_span_each || tiling.slices != 1 || queries.tokens > kMostRoundTokens) return 0;
  return kBytes / token_bytes / kTileRows * kTileRows;
}

// That a query can see, whatever the lengths.
inline uint32_t MostRowsSeen(const SourceJob& source) {
  const RowFilter& filter = source.filter;
  const uint32_t all = source.table.tokens;
  if (filter.only_ends) return std::min(filter.first + filter.recent, all);
  return filter.window != 0 ? std::min(filter.keep_first + filter.window, all) : all;
}

// The most warps that the heads and the shared memory allow, each with as many tiles a step as make
// a stage of about kStageBytes.
inline std::optional<AttendChoice> ChooseTuned(const QueryJob& queries, const SourceJob& source,
                                               const cuda::Card& card) {
  constexpr uint32_t kSpanTiles = 4;
  constexpr uint32_t kStageBytes = 40 << 10;
  constexpr uint32_t kMostChunkRows = 64;
  if (!HasTunedKernel(source)) return std::nullopt;
  uint32_t head_bytes = 0;
  for (const uint32_t bytes : source.keys.row_bytes.items) head_bytes += 2 * bytes;

  for (uint32_t warps = kTunedWarps; warps >= 1; warps /= 2) {
    Tiling tiling{.blocks = card.multiprocessors};
    tiling.block_heads = source.heads <= warps ? source.heads : std::gcd(source.heads, warps);
    tiling.head_warps = warps / tiling.block_heads;
    // The kernel that jumps over gaps is built for one tile of columns alone.
    const bool one_tile = source.filter.may_leave_gap() ||
                          int64_t{queries.tokens} * queries.heads <=
                              int64_t{kTileColumns} * queries.sequences * source.heads;
    TileQueries(queries, source,
                kTileColumns * (one_tile ? 1 : MostColumnTiles(source.keys.coding.dim)), tiling);
    // Four-bit codes go faster two tiles at a time.
    const uint32_t least = InfoOf(source.keys.coding.format).traits.code_bits == 4 ? 2 : 1;
    const uint32_t usual = std::max(kStageBytes / (tiling.warps() * kTileRows * head_bytes), least);
    // Where there are too few rows for a long launch, less in flight starts and ends it sooner.
    const double most_rows = 1.0 * queries.sequences * tiling.slices * MostRowsSeen(source);
    const bool brief =
        most_rows <= kShortSteps * usual * tiling.head_warps * kTileRows * tiling.blocks;
    for (uint32_t tiles = std::bit_floor(brief ? (usual + 1) / 2 : usual); tiles >= 1; tiles /= 2) {
      tiling.step_rows = tiles * tiling.head_warps * kTileRows;
      tiling.span_steps = cuda::CeilDiv(kSpanTiles, tiles);
      tiling.row_alignment = std::gcd(source.table.rows_per_page.divisor(),
                                      std::min(tiling.step_rows, kMostChunkRows));
      if (std::optional<Stage> stage = StageFor(source, tiling, card.shared_bytes)) {
        if (brief) {
          stage->paced = false;
          stage->in_flight = 2;
        } else {
          stage->guessed_rows = GuessedRows(queries, source, tiling);
        }
        return AttendChoice{tiling, stage};
      }
    }
  }
  return std::nullopt;
}

inline AttendChoice ChooseGeneral(const QueryJob& queries, const SourceJob& source,
                                  const cuda::Card& card) {
  Tiling tiling{.blocks = card.multiprocessors * kGeneralBlocksPerMultiprocessor,
                .step_rows = kGeneralRows};
  TileQueries(queries, source, kGeneralColumns, tiling);
  return {tiling};
}

// Calls place(pointer, count) for each array of a round, in the order that they lie in the
// workspace. Each starts at a multiple of 16 bytes.
template <class Place>
void VisitArrays(const SourceJob& source, Round& round, const Place& place) {
  const int64_t queries = int64_t{round.tokens} * round.query_heads;
  const int64_t partials = round.BlockPartial(round.tiling.blocks, 0, 0);
  place(round.partials, partials * source.values.coding.dim);
  place(round.queries, queries * source.keys.coding.dim * (round.tiling.fp16_queries ? 2 : 4));
  place(round.line, 1);
  place(round.block_starts, round.tiling.blocks);
  place(round.spans, round.tokens);
  place(round.visible, round.tokens);
  place(round.score_maps, queries);
  place(round.denominators, partials);
}

inline int64_t WorkspaceBytesOf(const SourceJob& source, Round round) {
  int64_t bytes = 0;
  VisitArrays(source, round, [&]<class T>(T*, int64_t count) {
    bytes += RoundUp(count * int64_t{sizeof(T)}, 16);
  });
  return bytes;
}

inline AttendChoice ChooseAttend(const QueryJob& queries, const SourceJob& source,
                                 const cuda::Card& card) {
  const std::optional<AttendChoice> tuned = ChooseTuned(queries, source, card);
  AttendChoice choice = tuned.has_value() ? *tuned : ChooseGeneral(queries, source, card);
  Tiling& tiling = choice.tiling;
  const int64_t block_bytes =
      tiling.warps() * tiling.columns() * (source.values.coding.dim * 4 + sizeof(Denominator));
  tiling.blocks = std::min<int64_t>(tiling.blocks, kBlockPartialBytes / block_bytes);
  if (queries.max_splits != 0) tiling.blocks = std::min(tiling.blocks, queries.max_splits);
  // Slices that have blocks of their own pass over the same pages together, and share them in L2.
  if (32 * (tiling.blocks % tiling.slices) <= tiling.blocks) {
    tiling.slice_blocks = tiling.blocks / tiling.slices;
  }
  tiling.tuned = tuned.has_value();
  tiling.fp16_queries = tiling.tuned && source.keys.coding.format != Format::kBf16;

  // No token adds more than the first, which also pays for each array's alignment.
  const int64_t fixed = WorkspaceBytesOf(source, {tiling, 0, 0, queries.heads});
  const int64_t each = WorkspaceBytesOf(source, {tiling, 0, 1, queries.heads}) - fixed;
  choice.round_tokens =
      std::min<int64_t>((kWorkspaceBytesPerSource - fixed) / (each + 16), kMostRoundTokens);
  return choice;
}

// Enough teams that each merges about 3 of a query's partials, if the sequences are equally long.
// Where a block has too few, they get narrower, but never narrower than a rotation.
inline FinishShape ChooseFinish(const FinishRound& finish) {
  uint32_t teams = 1;
  uint32_t least_columns = 32;
  for (const FinishRound::Source& source : std::span(finish.sources, finish.source_count)) {
    const Tiling& tiling = source.round.tiling;
    const uint32_t partials =
        (tiling.blocks / (tiling.slices * source.round.tokens) + 1) * tiling.head_warps;
    teams = std::max(teams, std::bit_ceil(partials / 3));
    least_columns = std::max(least_columns, source.rotator.size);
  }
  uint32_t lanes = 1U << LaneShiftFor(finish.out.dim);
  while (teams * lanes > kFinishThreads && lanes / 2 * codec::kPieceValues >= least_columns)
    lanes /= 2;
  return {codec::Log2(lanes), codec::Log2(std::min(teams, kFinishThreads / lanes))};
}

}  // namespace kvcache::internal::attention
