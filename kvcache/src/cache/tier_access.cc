#include "cache/tier_access.h"

#include "cache/state.h"

namespace kvcache::internal {

int64_t TierAccess::LongestHit(const Cache& cache) {
  const Cache::State& state = *cache.state_;
  int64_t blocks = state.batch.max_length() / state.allocator.block_tokens();
  for (int group = 0; group < std::ssize(state.pools); ++group) {
    const PoolSpec& pool = state.pools[group];
    if (EntryKindOf(pool.retention()) != EntryKind::kBlock) continue;
    blocks = std::min(blocks, pool.num_pages / state.allocator.PagesInEntry(group).value_or(1));
  }
  return blocks;
}

absl::Status TierAccess::Export(Cache& cache, Tier tier, std::span<const Entry> entries,
                                const TensorView& payloads, Stream stream) {
  Cache::State& state = *cache.state_;
  return state.MovePayloads("Export", entries, {.rows = payloads, .stream = stream, .source = tier},
                            [&] { return ExportFrom(state.allocator, tier, entries); });
}

absl::Status TierAccess::ImportPart(Cache& cache, std::span<const Entry> entries, int64_t first,
                                    const TensorView& payloads, Stream stream) {
  Cache::State& state = *cache.state_;
  return state.MovePayloads("Import", entries.subspan(first, payloads.shape[0]),
                            {.rows = payloads, .stream = stream, .first_entry = first},
                            [&] { return state.allocator.Import(entries); });
}

}  // namespace kvcache::internal
