#pragma once

// The checked arguments of the indexer, for both back ends.

#include <algorithm>

#include "attention/schedule.h"
#include "cuda/launch.h"

namespace kvcache::internal::attention::indexer {

inline constexpr uint32_t kMostChosen = 2048;

// Which entries the queries see. The source's table reaches no further than a row of scores.
struct Entries {
  QueryJob queries;
  SourceJob source;

  KVCACHE_HD uint32_t SeenBy(const SequenceQueries& sequence, uint32_t token) const {
    if (sequence.end == 0) return 0;
    const auto end = static_cast<uint32_t>(
        queries
            .RowsSeen(source, source.LengthOf(sequence.index), sequence.first, sequence.end, token)
            .end);
    return end < source.table.tokens ? end : source.table.tokens;
  }

  // A GPU's report, which one thread of a sequence's first token makes.
  KVCACHE_HD void ReportLength(const SequenceQueries& sequence, uint32_t token) const {
    if (sequence.end == 0 || token != sequence.first) return;
    const int64_t length = source.LengthOf(sequence.index);
    if (source.IsPastTable(length)) queries.faults.BadIndex(length);
  }
};

// A contiguous row for each token.
template <class T>
struct TokenRows {
  StridedRows rows;

  KVCACHE_HD T* Of(uint32_t token) const { return reinterpret_cast<T*>(rows.At({0, token, 0})); }
};

struct ScoresJob {
  Entries entries;
  ValueRows weights;
  TokenRows<float> scores;

  KVCACHE_HD float WeightOf(uint32_t token, uint32_t head) const {
    return LoadValue(weights.rows.At({0, token, 0}) + head * weights.value_stride, weights.dtype);
  }
};

// Where chosen positions go, as they are or as slots.
struct Choices {
  TokenRows<int32_t> rows;
  uint32_t count = 0;  // For each token.
  bool as_slots = false;
  PageTable table;

  KVCACHE_HD Found Translate(uint32_t sequence, int64_t position) const {
    if (position < 0) return {-1};
    return as_slots ? table.Translate(sequence, position) : Found{position, true};
  }
  KVCACHE_HD void Write(const QueryJob& queries, uint32_t sequence, uint32_t token, uint32_t i,
                        int64_t position) const {
    const Found found = Translate(sequence, position);
    if (found.is_bad()) queries.faults.BadIndex(found.index);
    rows.Of(token)[i] = found.is_row ? static_cast<int32_t>(found.index) : -1;
  }
};

struct TopJob {
  Entries entries;
  TokenRows<float> scores;
  Choices choices;
};

struct SlotsJob {
  QueryJob queries;
  Indices positions;
  Choices choices;
};

// Ranks as the score does, with -0 as 0 and NaN as -infinity. No score has a rank of 0.
KVCACHE_HD uint32_t RankOf(float score) {
  const uint32_t bits = codec::BitsOf((score >= -FLT_MAX ? score : -INFINITY) + 0.0F);
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | codec::kSignBit);
}

inline constexpr uint32_t kTunedDim = 128;
inline constexpr uint32_t kTunedHeads = 64;

// Whether the tuned scores kernel takes the job, on a card that has wgmma.
inline bool IsTuned(const ScoresJob& job) {
  const auto& [queries, source] = job.entries;
  const Format format = source.keys.coding.format;
  return (format == Format::kFp8 || format == Format::kFp8Pow2 || format == Format::kMxfp4) &&
         source.keys.coding.dim == kTunedDim && source.table.rows_per_page.divisor() % 16 == 0 &&
         queries.heads <= kTunedHeads && queries.rows.dtype != DType::kFp32 &&
         queries.rows.vectorized;
}

// Whether the current card has loaded code with wgmma.
bool CanRunTuned();
// Each returns a cudaError_t.
int LaunchTunedScores(const ScoresJob& job, const cuda::Card& card, cuda::Queue queue);
int LaunchGeneralScores(const ScoresJob& job, const cuda::Card& card, cuda::Queue queue);
int LaunchTop(const TopJob& job, cuda::Queue queue);
int LaunchSlots(const SlotsJob& job, cuda::Queue queue);

}  // namespace kvcache::internal::attention::indexer
